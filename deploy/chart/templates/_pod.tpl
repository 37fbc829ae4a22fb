{{/* What the pods of the plugin and of the MPS supervisor have in common. */}}

{{- define "gpu-dra.pluginFolder" -}}
{{- printf "%s/gpu.nvidia.com" .Values.kubeletPlugin.kubeletPluginsDirectoryPath | clean }}
{{- end }}

{{/* Other GPUs are another node, so they get another folder. */}}
{{- define "gpu-dra.mockFolder" -}}
{{- printf "%s/mock/%s" (include "gpu-dra.pluginFolder" .) (regexReplaceAll "[^a-z0-9]+" .Values.mockGPUs "-") }}
{{- end }}

{{- define "gpu-dra.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes a map. In a variable's value, Kubernetes would expand $(NAME). */}}
{{- define "gpu-dra.variables" -}}
{{- range $name, $value := . }}
- name: {{ $name }}
  value: {{ $value | toString | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{- define "gpu-dra.env" -}}
{{- /* Below /host, the absolute link /var/run would lead out of it. */}}
{{- $driverRoot := regexReplaceAll "^/var/run/" (clean .Values.nvidiaDriverRoot) "/run/" }}
{{- include "gpu-dra.variables" (dict
  "HOST_ROOT" "/host"
  "NVIDIA_DRIVER_ROOT" $driverRoot
  "DRIVER_ROOT_CTR_PATH" (printf "/host%s" $driverRoot | clean)
  "KUBELET_PLUGINS_DIRECTORY_PATH" .Values.kubeletPlugin.kubeletPluginsDirectoryPath
  "GPU_DRA_MOCK" (empty .Values.mockGPUs | ternary "" (include "gpu-dra.mockFolder" .))
  "LOGGING_FORMAT" .Values.loggingFormat) }}
{{- end }}

{{- define "gpu-dra.mounts" -}}
# At the host's path, which goes into CDI specs. MPS daemons mount a tmpfs there.
- name: plugin-folder
  mountPath: {{ include "gpu-dra.pluginFolder" . | quote }}
  mountPropagation: Bidirectional
# The whole root, since a driver container mounts its own later, and anew at each upgrade.
- name: host
  mountPath: /host
  readOnly: true
  mountPropagation: HostToContainer
{{- end }}

{{- define "gpu-dra.volumes" -}}
- name: plugin-folder
  hostPath: {path: {{ include "gpu-dra.pluginFolder" . | quote }}, type: DirectoryOrCreate}
- name: host
  hostPath: {path: /, type: Directory}
{{- end }}

{{- define "gpu-dra.podSpec" -}}
{{- $plugin := .Values.kubeletPlugin -}}
# NVML and MPS know processes by the host's ids.
hostPID: true
enableServiceLinks: false
{{- range $field, $value := dict
  "priorityClassName" $plugin.priorityClassName
  "imagePullSecrets" .Values.imagePullSecrets
  "securityContext" $plugin.podSecurityContext
  "nodeSelector" $plugin.nodeSelector
  "tolerations" $plugin.tolerations
  "affinity" (empty .Values.mockGPUs | ternary $plugin.affinity nil) }}
{{- with $value }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- with .Values.mockGPUs }}
initContainers:
  - name: mock
    {{- include "gpu-dra.image" $ | nindent 4 }}
    command:
      - sh
      - -ec
      - |
        if [ -e /proc/driver/nvidia/version ]; then
          echo "This node has a real driver, whose GPUs the mock's pods would get." \
            "Leave it out with kubeletPlugin.nodeSelector." >&2
          exit 1
        fi
        exec gpu-dra mock create --exist-ok "$0" --{{ contains "=" . | ternary "gpus" "board" }} "$1"
      - {{ include "gpu-dra.mockFolder" $ | replace "$" "$$" | quote }}
      - {{ quote . }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext: {{ toJson $plugin.containers.gpus.securityContext }}
    volumeMounts:
      - name: plugin-folder
        mountPath: {{ include "gpu-dra.pluginFolder" $ | quote }}
{{- end }}
{{- end }}
