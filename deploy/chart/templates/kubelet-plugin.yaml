{{- $plugin := .Values.kubeletPlugin }}
{{- $container := $plugin.containers.gpus }}
{{- $hasProbes := gt (int $container.healthcheckPort) 0 }}
{{- $gates := list }}
{{- range $name, $isOn := .Values.featureGates }}
{{- $gates = append $gates (printf "%s=%v" $name $isOn) }}
{{- end }}
{{- range list "DRAListTypeAttributes" "FabricManagerPartitioning" }}
{{- if has (printf "%s=true" .) $gates }}
{{- fail (printf "this version has no %s; set featureGates.%s to false" . .) }}
{{- end }}
{{- end }}
{{- if not (or (has (toString .Values.consumableShares) (list "" "disabled")) (has "ConsumableShares=true" $gates)) }}
{{- fail "consumableShares needs featureGates.ConsumableShares=true" }}
{{- end }}
{{- $strategy := deepCopy ($plugin.updateStrategy | default dict) }}
{{- if eq (toString $strategy.type) "OnDelete" }}
{{- $_ := unset $strategy "rollingUpdate" }}
{{- else if not (has (toString (dig "rollingUpdate" "maxUnavailable" 0 $strategy)) (list "0" "0%")) }}
{{- /* Kubernetes allows only one of the two, and values for NVIDIA's chart set this one. */}}
{{- $_ := set $strategy.rollingUpdate "maxSurge" 0 }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpu-dra.fullname" . }}-kubelet-plugin
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu-dra.selector" . | nindent 6 }}
      app.kubernetes.io/component: kubelet-plugin
  updateStrategy: {{- toYaml $strategy | nindent 4 }}
  {{- if not $hasProbes }}
  # So that in an upgrade the new pod serves before the old one stops.
  minReadySeconds: 15
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "gpu-dra.labels" . | nindent 8 }}
        app.kubernetes.io/component: kubelet-plugin
      annotations: {{- merge (dict "kubectl.kubernetes.io/default-container" "gpus") ($plugin.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gpu-dra.account" . | quote }}
      # Beside its successor, it finishes its calls, which take up to 45 s.
      terminationGracePeriodSeconds: 60
      {{- include "gpu-dra.podSpec" . | nindent 6 }}
      containers:
        - name: gpus
          {{- include "gpu-dra.image" . | nindent 10 }}
          command: [gpu-dra, run]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- $variables := dict
              "LOG_VERBOSITY" .Values.logVerbosity
              "CDI_ROOT" .Values.cdiRoot
              "KUBELET_REGISTRAR_DIRECTORY_PATH" $plugin.kubeletRegistrarDirectoryPath
              "NVIDIA_CDI_HOOK_PATH" .Values.nvidiaCDIHookPath
              "FEATURE_GATES" (join "," $gates)
              "CONSUMABLE_SHARES" .Values.consumableShares
              "EXCLUDE_GPUS" (join "," .Values.excludeGPUs)
              "ADDITIONAL_XIDS_TO_IGNORE" (join "," .Values.additionalXidsToIgnore)
              "EVICT_ON_FAULT" .Values.evictOnFault
              "NAMESPACE" (include "gpu-dra.takeoverNamespace" .)
              "INHERIT_DYNAMIC_MIG" .Values.takeover.dynamicMIG
              "HEALTHCHECK_PORT" $container.healthcheckPort
              "HTTP_ENDPOINT" ($plugin.metrics.enabled | ternary $plugin.metrics.gpuHttpEndpoint "")
              "METRICS_PATH" $plugin.metrics.metricsPath }}
            {{- if .Values.mockGPUs }}
            {{- /* The mock's libraries are text files, which the hook cannot work on. */}}
            {{- $_ := set $variables "NVIDIA_CDI_HOOK_SOURCE" "" }}
            {{- end }}
            {{- $own := printf "%s%s" (include "gpu-dra.env" .) (include "gpu-dra.variables" $variables) | fromYamlArray }}
            {{- $overridden := list }}
            {{- range $container.env }}
            {{- $overridden = append $overridden .name }}
            {{- end }}
            {{- range $own }}
            {{- if not (has .name $overridden) }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
            {{- range $container.env }}
            - {{ toJson . }}
            {{- end }}
          {{- if $plugin.metrics.enabled }}
          ports:
            - name: metrics
              containerPort: {{ splitList ":" $plugin.metrics.gpuHttpEndpoint | last }}
          {{- end }}
          {{- if $hasProbes }}
          startupProbe:
            grpc: {port: {{ $container.healthcheckPort }}, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            grpc: {port: {{ $container.healthcheckPort }}, service: liveness}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            grpc: {port: {{ $container.healthcheckPort }}, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 10
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ toJson $container.securityContext }}
          resources: {{ toJson $container.resources }}
          volumeMounts:
            {{- include "gpu-dra.mounts" . | nindent 12 }}
            - name: registry
              mountPath: {{ quote $plugin.kubeletRegistrarDirectoryPath }}
            - name: cdi
              mountPath: {{ quote .Values.cdiRoot }}
      volumes:
        {{- include "gpu-dra.volumes" . | nindent 8 }}
        - name: registry
          hostPath: {path: {{ quote $plugin.kubeletRegistrarDirectoryPath }}, type: Directory}
        - name: cdi
          hostPath: {path: {{ quote .Values.cdiRoot }}, type: DirectoryOrCreate}
