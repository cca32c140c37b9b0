"""Numerical limits that are compiled into kernels, and must therefore be covered by their cache stamp."""

DIVERGENCE_THRESHOLD = 1e12
"""The state magnitude at which a reservoir has diverged: float32 cannot resolve an input added to it."""
