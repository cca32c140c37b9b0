"""Emulated arrays: the circuit around the cells."""
