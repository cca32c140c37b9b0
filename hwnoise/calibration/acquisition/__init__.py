"""Calibration readings, acquired from a device or from capture files."""
