"""Reads the GPUs through NVML, and keeps the inventory and their health up to date."""
