# Dialect intel: a healthy Arc A380.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: intel
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.intel.com
            selectors:
              - cel:
                  expression: >-
                    device.attributes["gpu.intel.com"].model == "A380" &&
                    device.attributes["gpu.intel.com"].health == "Healthy" &&
                    device.capacity["gpu.intel.com"].memory.compareTo(quantity("4Gi")) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: intel
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: intel}
  containers:
    - name: main
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
