"""Training with the forward pass on a device."""
