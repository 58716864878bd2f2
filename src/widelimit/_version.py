"""The version, which the build reads from here. A test holds CITATION.cff to it."""

__version__ = "0.1.0"
