"""The guard process, which switches outputs off if the program dies, and ownership of instruments."""
