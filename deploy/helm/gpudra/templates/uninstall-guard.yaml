# Stops an uninstall while pods have claims, which could then never finish terminating.
apiVersion: v1
kind: Pod
metadata:
  name: gpudra-uninstall-guard
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  serviceAccountName: gpudra
  restartPolicy: Never
  imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 4 }}
  nodeSelector: {{- toYaml .Values.nodeSelector | nindent 4 }}
  tolerations:
    # Nodes are drained before an uninstall.
    - {key: node.kubernetes.io/unschedulable, operator: Exists}
    {{- with .Values.tolerations }}{{ toYaml . | nindent 4 }}{{ end }}
  containers:
    - name: guard
      image: {{ include "gpudra.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [check-uninstall]
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        runAsUser: 65534
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
