"""Physical arrays behind the `Crossbar` contract, and the log of their writes and readings."""
