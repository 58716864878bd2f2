"""Novak et al., "Bayesian Deep Convolutional Networks with Many Channels are Gaussian
Processes", ICLR 2019.
"""

ORDER, TITLE = 1, "Novak et al. 2019"
