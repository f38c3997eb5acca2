{{/* A cluster has one gpudra, since the driver's name is fixed. So are the names of its objects. */}}
{{- define "gpudra.selector" -}}
app.kubernetes.io/name: gpudra
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "gpudra.labels" -}}
{{ include "gpudra.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpudra.image" -}}
{{ .Values.image.repository }}
{{- with .Values.image.digest }}@{{ . }}{{ else }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ end }}
{{- end }}

{{/* The value may be a list or a string. This is the string, with commas. */}}
{{- define "gpudra.dialects" -}}
{{ .Values.dialect | default list | join "," }}
{{- end }}

{{/* What the pods of both DaemonSets share. */}}
{{- define "gpudra.nodePod" -}}
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 2 }}
nodeSelector: {{- toYaml .Values.nodeSelector | nindent 2 }}
affinity: {{- toYaml .Values.affinity | nindent 2 }}
tolerations: {{- toYaml .Values.tolerations | nindent 2 }}
enableServiceLinks: false
{{- end }}

{{- define "gpudra.nodeContainer" -}}
image: {{ include "gpudra.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  # It needs every GPU's device nodes, also those of GPUs and partitions that appear later.
  privileged: true
  readOnlyRootFilesystem: true
{{- end }}

{{/* Variables, not flags, so that `kubectl exec … -- gpudra doctor` sees the same machine. */}}
{{- define "gpudra.machineEnv" -}}
- {name: GPUDRA_HOST_MOUNT, value: /host}
- {name: GPUDRA_HOST_ROOT, value: {{ clean .Values.hostRoot | quote }}}
{{- with .Values.driverRoot }}
- {name: GPUDRA_DRIVER_ROOT, value: {{ quote . }}}
{{- end }}
# Where NVIDIA's runtime is the default, it must add nothing to this container.
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}

{{/* A real host is read-only but for these. A simulated one is a folder, with its state in it. */}}
{{- define "gpudra.writable" -}}
{{ eq (clean .Values.hostRoot) "/" | ternary "/dev,/sys,/run/gpudra" (clean .Values.hostRoot) }}
{{- end }}

{{- define "gpudra.hostMounts" -}}
# A driver container may mount its files after this pod has started.
- {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
{{- range $index, $path := include "gpudra.writable" . | splitList "," }}
{{- $bothWays := and $.mountsOnNode (not (has $path (list "/dev" "/sys"))) }}
- name: writable-{{ $index }}
  mountPath: {{ print "/host" $path | quote }}
  mountPropagation: {{ if $bothWays }}Bidirectional{{ else }}HostToContainer{{ end }}
{{- end }}
{{- end }}

{{- define "gpudra.hostVolumes" -}}
- name: host
  hostPath: {path: /, type: Directory}
{{- range $index, $path := include "gpudra.writable" . | splitList "," }}
- name: writable-{{ $index }}
  hostPath: {path: {{ quote $path }}, type: {{ eq $path "/run/gpudra" | ternary "DirectoryOrCreate" "Directory" }}}
{{- end }}
{{- end }}
