# Dialect amd: an MI210.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: amd
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.amd.com
            selectors:
              - cel:
                  expression: >-
                    device.attributes["gpu.amd.com"].type == "amdgpu" &&
                    device.attributes["gpu.amd.com"].productName == "AMD_Instinct_MI210" &&
                    device.capacity["gpu.amd.com"].simdUnits.compareTo(quantity("400")) >= 0
      config:
        - opaque:
            driver: gpu.amd.com
            parameters:
              apiVersion: gpu.resource.amd.com/v1alpha1
              kind: GpuConfig
---
apiVersion: v1
kind: Pod
metadata:
  name: amd
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: amd}
  containers:
    - name: main
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
