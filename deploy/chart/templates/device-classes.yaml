{{- if .Values.deviceClasses.enabled }}
{{- range $name, $type := dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "vfio.gpu.nvidia.com" "vfio" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if eq $type "gpu" }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
