"""One virtual instrument per driver, and their base classes."""
