"""The 1/n bias and variance of a finite network's kernel. See docs/finite-width.md."""
