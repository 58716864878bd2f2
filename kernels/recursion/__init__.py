"""The covariance recursion of a network, its NTK, and the plain executor that runs it."""
