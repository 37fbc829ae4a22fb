"""Passthrough: a whole PCI device for a virtual machine, with no NVIDIA driver on it."""
