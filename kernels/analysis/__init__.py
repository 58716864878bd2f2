"""Kernels as mathematics: closed forms, symbolic kernels and signal propagation."""
