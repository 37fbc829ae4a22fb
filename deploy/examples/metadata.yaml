# A pod that reads its GPU's attributes from a file.
# The chart needs featureGates.DeviceMetadata=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: metadata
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
  name: metadata
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: metadata
  containers:
    - name: main
      image: ubuntu:24.04
      command:
        - cat
        - /var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpu/gpu/gpu.nvidia.com-metadata.json
      resources:
        claims:
          - name: gpu
