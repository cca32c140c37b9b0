"""Errors, argument validation, settings and intervals."""
