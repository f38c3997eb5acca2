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
    - {effect: NoSchedule, operator: Exists}
    # These match no taint. They take the place of the two that Kubernetes would add, and so keep the pod off dead nodes.
    - {key: node.kubernetes.io/not-ready, effect: NoExecute, value: never}
    - {key: node.kubernetes.io/unreachable, effect: NoExecute, value: never}
    {{- range .Values.tolerations }}
    {{- if .key }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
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
