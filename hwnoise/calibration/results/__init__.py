"""Calibration results, their tables and figures, and the twin they produce."""
