# No archive is published. scripts/package-kubectl-plugin builds one, and fills in its checksum and architecture.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: gpu
spec:
  version: v0.1.0
  shortDescription: Show who holds each GPU, and why a pod has none
  description: |
    For clusters that run the DRA driver gpudra. `status` shows each node's GPUs and the pods that hold them, `why`
    explains why a pod has no GPU, and `cordon` and `uncordon` take one GPU out of scheduling and put it back.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: kubectl-gpu.tar.gz
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
      bin: kubectl-gpu
