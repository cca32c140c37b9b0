"""Simulated instruments on loopback sockets, connected to emulated physics."""
