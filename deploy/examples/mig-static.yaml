# Four containers, each with its own partition of one H100. An administrator makes them with
#   nvidia-smi -i 0 -mig 1 && nvidia-smi mig -i 0 -C -cgi 3g.40gb,2g.20gb,1g.10gb,1g.10gb
# With DynamicMIG, the same manifest needs no such step.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-static
spec:
  spec:
    devices:
      requests:
        - name: small-a
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
        - name: small-b
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
        - name: medium
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '2g.20gb'
        - name: large
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-static
spec:
  restartPolicy: Never
  resourceClaims:
    - name: mig
      resourceClaimTemplateName: mig-static
  containers:
    - name: small-a
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: mig
            request: small-a
    - name: small-b
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: mig
            request: small-b
    - name: medium
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: mig
            request: medium
    - name: large
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: mig
            request: large
