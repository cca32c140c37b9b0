"""Recorded inputs and states of a reservoir, and the measurements that need nothing else."""
