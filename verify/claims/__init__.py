"""One file for each claim, in a folder for each paper. Each defines `CLAIM`."""
