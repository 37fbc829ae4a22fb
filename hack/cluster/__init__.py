"""A real one-node Kubernetes cluster in private namespaces. See docs/test-cluster.md."""
