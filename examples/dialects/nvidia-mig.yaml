# Dialect nvidia: two MIG devices of one GPU, a container for each.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig
spec:
  spec:
    devices:
      requests:
        - name: small
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: >-
                    device.attributes["gpu.nvidia.com"].profile == "1g.10gb"
        - name: large
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: >-
                    device.attributes["gpu.nvidia.com"].profile == "3g.40gb"
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: MigDeviceConfig
              sharing: {strategy: TimeSlicing}
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: mig}
  containers:
    - name: first
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu, request: small}]
    - name: second
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu, request: large}]
