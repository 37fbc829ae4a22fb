{{- /* Takes the chart and one section of its monitoring values. */}}
{{- define "gpu-dra.monitoringMetadata" -}}
name: {{ include "gpu-dra.fullname" .chart | quote }}
namespace: {{ include "gpu-dra.namespace" .chart | quote }}
labels: {{- merge (dict) (.section.labels | default dict) (include "gpu-dra.labels" .chart | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.podMonitor.enabled }}
{{- if not .Values.kubeletPlugin.metrics.enabled }}
{{- fail "monitoring.podMonitor needs kubeletPlugin.metrics.enabled=true" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "gpu-dra.monitoringMetadata" (dict "chart" . "section" .Values.monitoring.podMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu-dra.selector" . | nindent 6 }}
      app.kubernetes.io/component: kubelet-plugin
  podMetricsEndpoints:
    - port: metrics
      path: {{ quote .Values.kubeletPlugin.metrics.metricsPath }}
      interval: {{ .Values.monitoring.podMonitor.interval }}
      # One metric has a node label of its own, which would become exported_node.
      honorLabels: true
      # The alerts and the dashboard go by these.
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: job, replacement: gpu-dra}
{{- end }}

{{- if .Values.monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpu-dra.monitoringMetadata" (dict "chart" . "section" .Values.monitoring.alerts) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpu-dra.monitoringMetadata" (dict "chart" . "section" .Values.monitoring.dashboard) | nindent 2 }}
data:
  gpu-dra.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
