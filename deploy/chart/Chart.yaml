apiVersion: v2
name: gpu-dra
description: A Kubernetes DRA kubelet plugin for NVIDIA GPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
annotations:
  licenses: Apache-2.0
