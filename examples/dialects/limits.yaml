# A pod written for a device plugin. It needs the feature gate DRAExtendedResource, and works with or without a dialect.
apiVersion: v1
kind: Pod
metadata:
  name: limits
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        limits: {nvidia.com/gpu: 1}
