"""Kernels on feature maps [image, y, x, channel], whose vector lanes are channels."""
