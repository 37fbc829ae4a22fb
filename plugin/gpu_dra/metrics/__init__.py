"""Prometheus metrics. Those that start with `nvidia_dra_` are the Go plugin's."""
