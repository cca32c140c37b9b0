"""Instrument transports, instrument drivers, and the bench assembled from them."""
