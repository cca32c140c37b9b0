"""Parameter sweeps of any registered experiment."""
