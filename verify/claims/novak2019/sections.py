"""The report's subheadings. A claim's `order` has its section in the hundreds."""

LIMIT = "Sections 1 and 2: many-channel CNNs are Gaussian processes"
READOUTS = "Section 3: readouts"
MONTE_CARLO = "Section 4: Monte Carlo kernels"
EQUIVARIANCE = "Section 5: equivariance"
EXTENSIONS = "Appendices C to E: depth, strides and regression"
PROOFS = "Appendix F: the proofs"
EXPERIMENTS = "Appendix G: the experiments' set-up"
