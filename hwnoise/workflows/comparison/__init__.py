"""Comparison of a device with its twin."""
