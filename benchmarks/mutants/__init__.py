"""Mutation testing of the verification suite. See docs/development.md."""
