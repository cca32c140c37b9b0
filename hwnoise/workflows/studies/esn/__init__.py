"""Reproduction of the noisy echo state network paper."""
