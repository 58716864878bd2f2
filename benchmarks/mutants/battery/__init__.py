"""Ordinary calls, by name, whose results say whether a mutant changes anything.

They are compared with the unmutated copy's, so they need no truth, and use no claim.
"""

from . import exact, finite, statistics

CALLS = exact.CALLS | finite.CALLS | statistics.CALLS
