"""A device assembled from instruments: station, acquisition modes and safety."""
