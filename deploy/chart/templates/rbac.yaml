{{- /* Takes the chart, a name, a namespace or "" for the whole cluster, and the rules. */}}
{{- define "gpu-dra.grant" }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $name := printf "%s%s" (include "gpu-dra.fullname" .chart) .suffix }}
{{- $metadata := dict "name" $name "labels" (include "gpu-dra.labels" .chart | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpu-dra.account" .chart | quote }}
    namespace: {{ include "gpu-dra.namespace" .chart | quote }}
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gpu-dra.account" . | quote }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}

{{- include "gpu-dra.grant" (dict "chart" . "suffix" "" "namespace" "" "rules" `
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get]}
- {apiGroups: [""], resources: [nodes], verbs: [get]}`) }}

{{- /* Kubernetes keeps the events of nodes in this namespace. */}}
{{- include "gpu-dra.grant" (dict "chart" . "suffix" "-events" "namespace" "default" "rules" `
- {apiGroups: [""], resources: [events], verbs: [create]}`) }}

{{- /* That namespace is deleted one day. Without a cluster to ask, no namespace is found. */}}
{{- $isGone := and .Values.takeover.namespace
  (ne .Values.takeover.namespace (include "gpu-dra.namespace" .))
  (lookup "v1" "Namespace" "" "default")
  (not (lookup "v1" "Namespace" "" .Values.takeover.namespace)) }}
{{- if and .Values.takeover.deleteMpsDeployments (not $isGone) }}
{{- include "gpu-dra.grant" (dict "chart" . "suffix" "-takeover" "namespace" (include "gpu-dra.takeoverNamespace" .) "rules" `
- {apiGroups: [apps], resources: [deployments], verbs: [delete]}`) }}
{{- end }}
