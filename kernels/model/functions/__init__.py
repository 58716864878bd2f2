"""Functions of x, as activations: the catalogue, their text, and their kinks and growth."""
