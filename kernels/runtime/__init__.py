"""Run a kernel on inputs, to its promised accuracy and within the memory that is free."""
