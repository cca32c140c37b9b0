"""Kernels for the layers of a classifier. They operate on panels, which `rows.py` defines."""
