"""Finite random networks. Numbers with standard errors, never verdicts."""
