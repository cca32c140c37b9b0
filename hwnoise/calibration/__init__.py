"""Acquire or import readings, fit the noise law, and write a twin.

Each subpackage imports only from those before it: statistics, preprocessing, acquisition, fitting, results.
"""
