"""Statements of Novak et al. that are false as printed, each beside its corrected form."""

ORDER, TITLE = 4, "Errata to Novak et al. 2019"
