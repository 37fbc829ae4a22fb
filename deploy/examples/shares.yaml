# Two independent pods on one GPU, each limited to its 16 GiB. The class asks for MPS.
# The chart needs featureGates.ConsumableShares=true and consumableShares=memory.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: limited-share
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
  config:
    - opaque:
        driver: gpu.nvidia.com
        parameters:
          apiVersion: resource.nvidia.com/v1beta1
          kind: GpuConfig
          sharing:
            strategy: MPS
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: shares
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: limited-share
            capacity:
              requests:
                memory: 16Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: share-a
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: shares
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; env | grep MPS"]
      resources:
        claims:
          - name: gpu
---
apiVersion: v1
kind: Pod
metadata:
  name: share-b
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: shares
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; env | grep MPS"]
      resources:
        claims:
          - name: gpu
