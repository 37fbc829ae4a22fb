# A whole PCI device, as a virtual machine needs it. This has run only on mock GPUs.
# The chart needs featureGates.PassthroughSupport=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vfio
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vfio.gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: VfioDeviceConfig
              iommu:
                enableAPIDevice: true
---
apiVersion: v1
kind: Pod
metadata:
  name: vfio
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: vfio
  containers:
    - name: main
      image: ubuntu:24.04
      command: [find, /dev/vfio, -type, c]
      resources:
        claims:
          - name: gpu
