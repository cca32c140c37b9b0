"""Each noise term's declaration and formula, for any operand type. Depends on `hwnoise.core` and NumPy."""
