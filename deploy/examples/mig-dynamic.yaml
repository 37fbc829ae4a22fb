# The smallest partition with 15 GiB or more, made for this pod and destroyed after it.
# The chart needs featureGates.DynamicMIG=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-dynamic
spec:
  spec:
    devices:
      requests:
        - name: mig
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('15Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-dynamic
spec:
  restartPolicy: Never
  resourceClaims:
    - name: mig
      resourceClaimTemplateName: mig-dynamic
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: mig
