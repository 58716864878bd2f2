"""Generated CUDA kernels, launched through CuPy."""
