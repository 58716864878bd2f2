"""E[phi(u) phi(v)] from the expression of phi: in closed form, or to a known error."""
