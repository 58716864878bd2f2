"""Find the claims, and run them."""
