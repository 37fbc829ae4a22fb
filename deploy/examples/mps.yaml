# Two containers run on one GPU at once, each process with half of it and 10 GiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mps
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
                mpsConfig:
                  defaultActiveThreadPercentage: 50
                  defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: mps
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; env | grep MPS"]
      resources:
        claims:
          - name: gpu
    - name: second
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; env | grep MPS"]
      resources:
        claims:
          - name: gpu
