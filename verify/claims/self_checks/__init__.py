"""The statistics behind the verdicts, on cases whose truth is known."""

ORDER, TITLE = 7, "Checks of the statistics"
