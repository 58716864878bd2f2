"""What claims and checks are made of: draws, statistical tests, margins and verdicts."""
