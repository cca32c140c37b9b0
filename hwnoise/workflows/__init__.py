"""Workflows that combine devices, experiments and run files."""
