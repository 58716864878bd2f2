"""The limit: network descriptions and their exact kernels. No randomness."""
