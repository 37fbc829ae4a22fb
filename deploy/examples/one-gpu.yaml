# A pod with one whole GPU. Outside the test cluster, name an image such as ubuntu:24.04.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: one-gpu
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: one-gpu
  containers:
    - name: main
      image: gpu-dra.test/busybox:latest
      imagePullPolicy: IfNotPresent
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpu
