"""A GPU node without GPUs, and stand-ins for the kubelet and the API server."""

from gpu_dra.mock.node import MockNode

__all__ = ["MockNode"]
