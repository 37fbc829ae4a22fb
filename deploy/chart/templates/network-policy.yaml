{{- if .Values.kubeletPlugin.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gpu-dra.fullname" . | quote }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gpu-dra.selector" . | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - ports: [{protocol: TCP, port: 443}, {protocol: TCP, port: 6443}]
{{- end }}
