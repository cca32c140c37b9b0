"""The calibration of a delay loop: its delay, gains, phase, filters and noise, from inputs and states."""
