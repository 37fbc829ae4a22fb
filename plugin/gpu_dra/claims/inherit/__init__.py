"""The claims that NVIDIA's Go plugin prepared before this plugin took its place."""
