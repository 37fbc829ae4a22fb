# Two GPUs that are NVLink peers.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: topology
spec:
  spec:
    devices:
      requests:
        - name: pair
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
      constraints:
        - matchAttribute: gpu.nvidia.com/nvlinkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: topology
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: topology
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpus
