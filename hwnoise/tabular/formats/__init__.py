"""One reader for each binary format, and the detection of a file's format."""
