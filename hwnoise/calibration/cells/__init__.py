"""The characterisation of cells: I-V loops, pulse ramps, retention and endurance."""
