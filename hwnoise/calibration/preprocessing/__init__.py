"""Conversion of raw readings into stationary readings grouped by drive level."""
