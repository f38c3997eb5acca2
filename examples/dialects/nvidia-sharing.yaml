# Dialect nvidia: two containers that time-slice one GPU, and two that share another through MPS.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: time-slicing
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig: {interval: Long}
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: time-slicing}
  containers:
    - name: first
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
    - name: second
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mps
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
                mpsConfig: {defaultActiveThreadPercentage: 50, defaultPinnedDeviceMemoryLimit: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: mps
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: mps}
  containers:
    - name: first
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
    - name: second
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
