"""The twin of a matrix multiplier, from its recorded inputs and outputs."""
