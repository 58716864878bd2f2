"""Matthews et al., "Gaussian Process Behaviour in Wide Deep Neural Networks", ICLR 2018, as the
first author's slides state it.
"""

ORDER, TITLE = 2, "Matthews et al. 2018"
