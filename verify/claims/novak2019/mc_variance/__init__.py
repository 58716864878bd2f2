"""The evidence for the claim mc-variance-rate: the law in the draws M, and in the width n."""
