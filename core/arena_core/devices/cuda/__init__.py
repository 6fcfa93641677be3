"""A CUDA GPU, driven through ``cuda-bindings``."""
