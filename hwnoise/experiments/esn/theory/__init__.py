"""Analytic prediction of a reservoir's output noise."""
