"""Mapping of signed weights onto cells: sign, tiles, copies and drift compensation."""
