"""Engines that run a classifier with modified layers."""
