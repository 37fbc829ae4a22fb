# Two containers take long turns on one GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: time-slicing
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
                strategy: TimeSlicing
                timeSlicingConfig:
                  interval: Long
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: time-slicing
  containers:
    - name: first
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpu
    - name: second
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpu
