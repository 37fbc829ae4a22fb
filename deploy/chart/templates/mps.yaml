{{- if .Values.mps.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpu-dra.fullname" . }}-mps
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu-dra.selector" . | nindent 6 }}
      app.kubernetes.io/component: mps
  # Its end is the end of its daemons' CUDA work, so no upgrade may replace it.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "gpu-dra.selector" . | nindent 8 }}
        app.kubernetes.io/component: mps
      annotations: {{- merge (dict "kubectl.kubernetes.io/default-container" "mps") (.Values.mps.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "gpu-dra.podSpec" . | nindent 6 }}
      containers:
        - name: mps
          {{- include "gpu-dra.image" . | nindent 10 }}
          command: [gpu-dra, mps]
          env:
            {{- include "gpu-dra.env" . | indent 12 }}
            {{- include "gpu-dra.variables" (dict "MPS_SHM_SIZE" .Values.mps.shmSize) | indent 12 }}
          # The default place would be in the host's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ toJson .Values.kubeletPlugin.containers.gpus.securityContext }}
          resources: {{ toJson .Values.mps.resources }}
          volumeMounts:
            {{- include "gpu-dra.mounts" . | nindent 12 }}
            # The nodes of partitions appear after this container has started.
            - name: dev
              mountPath: /dev
      volumes:
        {{- include "gpu-dra.volumes" . | nindent 8 }}
        - name: dev
          hostPath: {path: /dev, type: Directory}
{{- end }}
