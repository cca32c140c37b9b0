"""Benches whose recurrence is physical: delay loops, electrode networks, and a reservoir from a callable."""
