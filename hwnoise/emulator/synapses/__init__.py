"""Emulated synapses: uniform and Gaussian weight noise, and models of analog memory cells."""
