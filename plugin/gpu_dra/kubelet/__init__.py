"""The gRPC servers that the kubelet calls."""
