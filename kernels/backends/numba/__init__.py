"""The default on a CPU: generated SIMD steps, fused for each pair of inputs."""
