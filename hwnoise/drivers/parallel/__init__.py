"""Benches that drive and read many channels at once."""
