# For promtool. Each node has one trouble, and the one that waits for the Go plugin has one alert.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'gpu_dra_device_healthy{node="well", device="gpu-0"}', values: 1+0x20}
      - {series: 'gpu_dra_driver_up{node="well"}', values: 1+0x20}
      - {series: 'gpu_dra_registered{node="well"}', values: 1+0x20}
      - {series: 'gpu_dra_slices_synced{node="well"}', values: 1+0x20}
      - {series: 'gpu_dra_undos_pending{node="well"}', values: 0+0x18 1 1}
      - {series: 'nvidia_dra_node_prepare_errors_total{node="well", driver="gpu.nvidia.com"}', values: 0+0x16 1+0x3}
      - {series: 'gpu_dra_device_healthy{node="sick", device="gpu-0"}', values: 0+0x20}
      - {series: 'gpu_dra_driver_up{node="no-driver"}', values: 0+0x20}
      - {series: 'gpu_dra_registered{node="stale"}', values: 1+0x20}
      - {series: 'gpu_dra_slices_synced{node="stale"}', values: 0+0x20}
      - {series: 'up{node="down", job="gpu-dra"}', values: 0+0x20}
      - {series: 'gpu_dra_undos_pending{node="stuck"}', values: 1+0x20}
      - {series: 'nvidia_dra_node_prepare_errors_total{node="failing", driver="gpu.nvidia.com"}', values: 0+1x20}
      - {series: 'gpu_dra_rival_plugin{node="waiting", kind="dra_plugin"}', values: 1+0x20}
      - {series: 'gpu_dra_driver_up{node="waiting"}', values: 0+0x20}
      - {series: 'gpu_dra_registered{node="waiting"}', values: 0+0x20}
      - {series: 'gpu_dra_slices_synced{node="waiting"}', values: 0+0x20}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuDraDeviceUnhealthy", node="sick"}', value: 1}
          - {labels: '{alertname="GpuDraDriverDown", node="no-driver"}', value: 1}
          - {labels: '{alertname="GpuDraNotServing", node="stale"}', value: 1}
          - {labels: '{alertname="GpuDraPluginDown", node="down"}', value: 1}
          - {labels: '{alertname="GpuDraUndoStuck", node="stuck"}', value: 1}
          - {labels: '{alertname="GpuDraPreparesFailing", node="failing"}', value: 1}
          - {labels: '{alertname="GpuDraRivalPlugin", node="waiting"}', value: 1}
