"""What every other package uses: errors, the hardware, caches, progress and formulas."""
