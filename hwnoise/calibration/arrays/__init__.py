"""The calibration of an array that multiplies: random tiles, their products, and the fit."""
