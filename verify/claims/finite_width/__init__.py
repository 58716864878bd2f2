"""What happens at finite width, for which the papers give no formula."""

ORDER, TITLE = 3, "Finite-width theory"
