"""One driver module per instrument family."""
