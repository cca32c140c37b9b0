"""Kernels on whole matrices and feature maps: scaling, packing and conversion to panels."""
