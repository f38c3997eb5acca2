{{- if include "gpudra.hasMps" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpudra-mps
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpudra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpudra-mps, app.kubernetes.io/instance: {{ quote .Release.Name }}}
  # Replacing this pod ends its daemons and their clients' work, so an upgrade leaves that to you.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpudra-mps, app.kubernetes.io/instance: {{ quote .Release.Name }}}
    spec:
      {{- include "gpudra.nodePod" . | nindent 6 }}
      automountServiceAccountToken: false
      # The daemons tell their clients apart by process id.
      hostPID: true
      containers:
        - name: mps
          image: {{ include "gpudra.mpsImage" . | quote }}
          {{- include "gpudra.nodeContainer" . | nindent 10 }}
          args: [mps]
          env:
            {{- include "gpudra.machineEnv" . | nindent 12 }}
            {{- /* An upgrade with --reuse-values brings no new defaults. */}}
            - {name: GPUDRA_MPS_SHARED_MEMORY, value: {{ .Values.mps.sharedMemory | default "50%" | quote }}}
          resources: {{- toYaml .Values.mps.resources | nindent 12 }}
          volumeMounts:
            # The pod mounts the clients' shared memory in /run/gpudra, and that mount has to reach the node.
            {{- include "gpudra.hostMounts" (dict "Values" .Values "mountsOnNode" true) | nindent 12 }}
            - {name: shm, mountPath: /dev/shm, mountPropagation: HostToContainer}
      volumes:
        {{- include "gpudra.hostVolumes" . | nindent 8 }}
        - name: shm
          hostPath: {path: {{ print .Values.hostRoot "/run/gpudra/mps-shm" | clean | quote }}, type: DirectoryOrCreate}
{{- end }}
