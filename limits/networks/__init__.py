"""Finite networks with explicit weights. They share no arithmetic with the kernels."""
