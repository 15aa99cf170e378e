"""CUDA kernels, each beside its launcher and its NumPy twin."""
