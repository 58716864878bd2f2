"""The papers' experiments on data."""
