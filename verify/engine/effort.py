"""The margins and budgets of each effort. All are fixed before any network is drawn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    # Margins
    covariance: float  # of a kernel entry, relative to the diagonal
    probability: float  # of a distribution function
    exponent: float  # of a power law; well under 1/2, the distance to the nearest rival law
    constant: float  # of a predicted constant, such as that of the 1/n bias, relative to it
    # The narrowest networks: at least this wide, and with Var(s) / E(s)^2 at most this, where s
    # is an output's variance. That ratio is the small parameter of the expansion in 1/n.
    least_width: int
    fluctuation: float
    # Cost
    explicit_weights: int  # larger networks are drawn within the span of their inputs
    budget: float  # nominal core-seconds for one claim on one network


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", 0.015, 0.03, 0.3, 0.15, 4, 0.5, 50_000, 120),
        Effort("standard", 0.01, 0.02, 0.2, 0.05, 8, 0.3, 160_000, 900),
        Effort("thorough", 0.005, 0.01, 0.1, 0.025, 16, 0.15, 600_000, 15_000),
    )
}
