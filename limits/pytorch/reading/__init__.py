"""From a PyTorch `Sequential` to a network. The model takes channels first."""
