"""Fits of the transfer curve and of each noise term."""
