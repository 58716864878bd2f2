"""SymPy rules on their way to code: their symbols, lowering, printing and steps."""
