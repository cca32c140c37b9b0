"""Controls: their limits and ramps, their back ends, and tracking of a working point."""
