"""The CUDA context, device memory and kernel compilation."""
