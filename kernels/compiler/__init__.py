"""From the recursion to steps on planes of pixel pairs, which the back ends run."""
