"""Every public function, held to an independent route to the same number."""

ORDER, TITLE = 6, "Conformance of the functions"
