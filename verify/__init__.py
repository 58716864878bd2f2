"""What the papers say, and whether the evidence agrees."""
