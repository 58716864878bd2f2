"""Back ends: the rules, lowered to code that runs. Each is imported when first asked for."""
