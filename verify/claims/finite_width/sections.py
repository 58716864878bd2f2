"""The report's subheadings. A claim's `order` has its section in the hundreds."""

EXPANSION = "The terms in 1/n"
EXACT = "Laws that are exact at every width"
