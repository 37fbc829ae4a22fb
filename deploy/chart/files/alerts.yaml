# Each groups by node, since two instances report during an upgrade.
groups:
  - name: gpu-dra
    rules:
      - alert: GpuDraDeviceUnhealthy
        expr: min by (node, device, gpu_uuid) (gpu_dra_device_healthy) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is unhealthy. gpu-dra status has the cause."
      - alert: GpuDraDriverDown
        expr: max by (node) (gpu_dra_driver_up) == 0 unless on (node) gpu_dra_rival_plugin{kind="dra_plugin"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "NVML does not work on {{ $labels.node }}. Run gpu-dra doctor there."
      - alert: GpuDraNotServing
        expr: max by (node) (gpu_dra_registered * gpu_dra_slices_synced) == 0 unless on (node) gpu_dra_rival_plugin{kind="dra_plugin"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The plugin on {{ $labels.node }} is not registered, or cannot publish. Run gpu-dra doctor there."
      - alert: GpuDraPluginDown
        expr: max by (node) (up{job="gpu-dra"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The plugin on {{ $labels.node }} does not answer. Read its log."
      - alert: GpuDraUndoStuck
        expr: max by (node) (gpu_dra_undos_pending) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A claim on {{ $labels.node }} cannot be undone, and keeps its GPU. The plugin's log has the cause."
      - alert: GpuDraPreparesFailing
        expr: sum by (node) (increase(nvidia_dra_node_prepare_errors_total{driver="gpu.nvidia.com"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} keep failing to get their GPUs. Their events have the cause."
      - alert: GpuDraRivalPlugin
        expr: max by (node, kind) (gpu_dra_rival_plugin) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Another plugin has GPUs of {{ $labels.node }}, so gpu-dra does not offer them."
