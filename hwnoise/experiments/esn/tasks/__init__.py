"""Benchmark tasks, and the studies that score a task on variants of a device."""
