"""The posterior of a finite Bayesian network."""
