# A monitoring pod that sees every GPU of its node, also those that are in use or sick, and takes none away.
# Only a namespace with this label may ask for that.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-monitoring
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: monitor
  namespace: gpu-monitoring
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
  namespace: gpu-monitoring
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: admin.gpudra.dev
            allocationMode: All
            adminAccess: true
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
  namespace: gpu-monitoring
spec:
  terminationGracePeriodSeconds: 1
  serviceAccountName: monitor
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: admin-access
  containers:
    - name: main
      image: debian:12-slim
      command: [sleep, infinity]
      resources:
        claims:
          - name: gpu
