"""Emulated reservoirs whose recurrence is physical."""
