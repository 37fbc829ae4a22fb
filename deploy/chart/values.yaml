# docs/values.md explains each value. Those that NVIDIA's chart also has keep its names.

# Such as "h100=8", "a100=2,t4=1" or a board's name: each node gets these mock GPUs in place of real ones.
mockGPUs: ""

image:
  repository: localhost/gpu-dra
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nvidiaDriverRoot: /
nvidiaCDIHookPath: ""
cdiRoot: /var/run/cdi
featureGates: {}
consumableShares: ""
excludeGPUs: []
additionalXidsToIgnore: []
evictOnFault: false
logVerbosity: "0"
loggingFormat: text

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
serviceAccount:
  create: true
  name: ""
  annotations: {}
deviceClasses:
  enabled: true

# For the claims that NVIDIA's Go plugin has left.
takeover:
  namespace: ""
  dynamicMIG: false
  deleteMpsDeployments: true

kubeletPlugin:
  kubeletRegistrarDirectoryPath: /var/lib/kubelet/plugins_registry
  kubeletPluginsDirectoryPath: /var/lib/kubelet/plugins
  priorityClassName: system-node-critical
  # The new pod serves before the old one stops.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  podAnnotations: {}
  podSecurityContext: {}
  nodeSelector: {}
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  # The labels of Node Feature Discovery and of the GPU Operator.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/cpu-model.vendor_id, operator: In, values: [NVIDIA]}
  metrics:
    enabled: true
    gpuHttpEndpoint: ":8080"
    metricsPath: /metrics
  networkPolicy:
    enabled: false
  containers:
    gpus:
      healthcheckPort: 51516
      env: []
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      # No limits: a throttled or killed plugin delays every pod of its node.
      resources:
        requests:
          cpu: 50m
          memory: 128Mi

mps:
  enabled: true
  shmSize: ""
  podAnnotations: {}
  resources:
    requests:
      cpu: 10m
      memory: 64Mi

monitoring:
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
