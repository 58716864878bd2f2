"""Regression with a kernel (Appendix E), at sizes that need tiles, a disk or a cluster."""
