"""CDI specs, the spec folder, and the NVIDIA driver files that a container needs."""
