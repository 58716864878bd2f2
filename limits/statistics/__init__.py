"""Estimates from samples, each with its standard error."""
