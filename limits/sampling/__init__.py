"""Many finite networks: their outputs, and Monte Carlo kernels."""
