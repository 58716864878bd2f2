"""`python -m widelimit`, which also works from a checkout with PYTHONPATH=src."""

from widelimit.cli import main

if __name__ == "__main__":
    main()
