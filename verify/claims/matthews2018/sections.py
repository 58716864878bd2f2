"""The report's subheadings. A claim's `order` has its section in the hundreds."""

ONE_LAYER = "One hidden layer, and the central limit theorem"
DEEP = "Several hidden layers"
FINITE = "How near finite networks come"
