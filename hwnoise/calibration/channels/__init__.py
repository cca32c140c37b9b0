"""Calibration of parallel channels, vectorised over the channels."""
