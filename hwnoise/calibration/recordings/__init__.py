"""The noise of a recorded reservoir, and its complete analysis."""
