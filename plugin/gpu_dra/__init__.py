"""A Kubernetes DRA kubelet plugin for NVIDIA GPUs."""

DRIVER_NAME = "gpu.nvidia.com"
