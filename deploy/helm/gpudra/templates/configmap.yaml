{{- include "gpudra.checkPolicy" . -}}
# Always there, even when empty, so that a first policy needs no restart either.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpudra
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpudra.labels" . | nindent 4 }}
data:
  {{- if kindIs "string" .Values.config }}
  policy.yaml: {{ toJson .Values.config }}
  {{- else }}
  policy.yaml: | {{- .Values.config | default dict | toYaml | nindent 4 }}
  {{- end }}
