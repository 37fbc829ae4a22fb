# A pod that was written for NVIDIA's device plugin. The scheduler makes its claim.
# The cluster needs the DRAExtendedResource gate.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        limits:
          nvidia.com/gpu: 1
