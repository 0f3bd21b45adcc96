"""What the ops share: their rules, operands, results and lookup tables."""
