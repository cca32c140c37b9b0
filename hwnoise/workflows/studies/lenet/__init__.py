"""Reproduction of the LeNet weight perturbation essay."""
