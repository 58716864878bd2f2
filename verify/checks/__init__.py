"""Checks of users' own kernels, samplers and models."""
