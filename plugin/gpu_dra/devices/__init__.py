"""The GPUs of this node, and the steps that hand them to containers."""
