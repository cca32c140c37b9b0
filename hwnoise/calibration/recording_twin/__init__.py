"""The twin of a recorded reservoir: its fit, and its check on held-out steps."""
