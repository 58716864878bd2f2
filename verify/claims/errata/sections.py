"""The report's subheadings. A claim's `order` has its section in the hundreds."""

MAIN_TEXT = "Sections 2 and 5: the main text"
PROOFS = "Appendix F: the proofs"
