"""Every layer, option and named activation, held to explicit finite networks."""

ORDER, TITLE = 5, "Conformance of the layers"
