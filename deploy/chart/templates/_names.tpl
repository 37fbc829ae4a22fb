{{- define "gpu-dra.name" -}}
{{- .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* Short enough for the suffixes. */}}
{{- define "gpu-dra.fullname" -}}
{{- $name := include "gpu-dra.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "gpu-dra.namespace" -}}
{{- .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "gpu-dra.takeoverNamespace" -}}
{{- .Values.takeover.namespace | default (include "gpu-dra.namespace" .) }}
{{- end }}

{{- define "gpu-dra.account" -}}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) }}
{{- fail "with serviceAccount.create=false, set serviceAccount.name" }}
{{- end }}
{{- .Values.serviceAccount.name | default (include "gpu-dra.fullname" .) }}
{{- end }}

{{- define "gpu-dra.selector" -}}
app.kubernetes.io/name: {{ include "gpu-dra.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpu-dra.labels" -}}
{{ include "gpu-dra.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}
