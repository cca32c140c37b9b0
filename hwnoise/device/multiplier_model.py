"""The model in the twin of a recorded matrix product. See `docs/explanation/twin-models.md`."""

from typing import Self

import numpy as np
from numpy.polynomial import chebyshev
from pydantic import model_validator

from hwnoise.core.settings import NonNegative, Positive, Settings
from hwnoise.core.stored_array import StoredArray
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, generator
from hwnoise.physics.white_noise import compute_noise_variance

CURVE_DEGREE = 6
CROSSTALK_PATHS = (
    *(f"{axis} {offset:+d}" for axis in ("output", "input") for offset in (-2, -1, 1, 2)),
    "all outputs",
    "all inputs",
    "off level",
)
"""Each path adds a fraction of a neighbour's weight, of the mean along an axis, or of the maximum weight."""
_MODEL_ERROR_KEY = 0


class Curves(Settings):
    """One smooth curve per channel: a line, plus Chebyshev terms that are constant outside the recording."""

    bounds: StoredArray
    """The minimum, centre, width and maximum of each channel's argument, as [4, channel]."""
    coefficients: StoredArray
    """[channel, term]; the first term is the argument itself."""

    def compress_values(self, values: Array) -> Array:
        """Map values into (-1, 1), so that a polynomial does not oscillate across a sparse tail."""
        minimum, centre, width, maximum = self.bounds
        scaled = (values.clip(minimum, maximum) - centre) / width
        return np.asarray(scaled / np.sqrt(1 + scaled**2))

    def evaluate_curves(self, values: Array) -> Array:
        terms = chebyshev.chebval(self.compress_values(values), self.coefficients.T[1:], tensor=False)
        return np.asarray(self.coefficients[:, 0] * values + terms)


class OutputNoise(Settings):
    """Gaussian noise whose variance follows the noise law, and which is correlated between outputs."""

    d_a: NonNegative
    d_s: NonNegative
    d_m: NonNegative
    loadings: StoredArray
    """[mode, output]: a square root of the covariance, relative to the law."""

    def draw_noise(self, outputs: Array, key: Key) -> Array:
        deviates = generator(key).standard_normal((len(outputs), len(self.loadings))) @ self.loadings
        return np.asarray(deviates * np.sqrt(compute_noise_variance(outputs, self.d_a, self.d_s, self.d_m)))


def compute_crosstalk_terms(levels: Array) -> Array:
    """Return [path, output, input]: the matrix that each of `CROSSTALK_PATHS` adds at unit strength."""
    padded, (rows, columns) = np.pad(levels, 2), levels.shape
    shifts = [(0, 2), (1, 2), (3, 2), (4, 2), (2, 0), (2, 1), (2, 3), (2, 4)]
    neighbours = [padded[row : row + rows, column : column + columns] for row, column in shifts]
    means = [levels.mean(axis=axis, keepdims=True) for axis in (0, 1)]
    return np.array(np.broadcast_arrays(*neighbours, *means, 1.0))


class MultiplierModel(Settings):
    """outputs = output_curves(input_curves(inputs) @ matrix.T + offset) + noise, in the recording's units.

    matrix = gains * (levels + crosstalk + static_error) * (1 + input_gain_errors), for levels up to 1.
    """

    levels: StoredArray
    """[output, input], as programmed for the recording."""
    gains: StoredArray
    input_gain_errors: StoredArray
    """The relative error of each input's gain, which is the static error that scales with the weights."""
    offset: StoredArray
    crosstalk: tuple[float, ...]
    static_error: StoredArray
    input_scale: Positive
    """The largest recorded input magnitude."""
    has_signed_inputs: bool
    input_curves: Curves | None = None
    output_curves: Curves | None = None
    noise: OutputNoise
    model_error: OutputNoise | None = None
    """The residual that is the same in every repeat. Without repeats, it is part of `noise`."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.levels.ndim != 2:
            raise ValueError(f"levels must be a matrix, not shape {self.levels.shape}")
        output_count, input_count = self.levels.shape
        shapes = {
            "gains": (self.gains.shape, (output_count,)),
            "input_gain_errors": (self.input_gain_errors.shape, (input_count,)),
            "offset": (self.offset.shape, (output_count,)),
            "crosstalk": ((len(self.crosstalk),), (len(CROSSTALK_PATHS),)),
            "static_error": (self.static_error.shape, self.levels.shape),
        }
        for name, count in (("input_curves", input_count), ("output_curves", output_count)):
            if curves := getattr(self, name):
                shapes[f"{name}.bounds"] = curves.bounds.shape, (4, count)
                shapes[f"{name}.coefficients"] = curves.coefficients.shape, (count, CURVE_DEGREE + 2)
        for name in ("noise", "model_error"):
            if noise := getattr(self, name):
                shapes[f"a row of {name}.loadings"] = noise.loadings.shape[1:], (output_count,)
        for name, (shape, expected) in shapes.items():
            if shape != expected:
                raise ValueError(f"{name} must have shape {expected}, not {shape}")
        return self

    @property
    def _is_dead(self) -> Array:
        """[output, 1]: whether the static error cancels an output's weights, as it then does any others."""
        crosstalk = np.tensordot(self.crosstalk, compute_crosstalk_terms(self.levels), axes=1)
        remainder = np.abs(self.levels + crosstalk + self.static_error).max(axis=1, keepdims=True)
        return np.asarray(remainder < 1e-12 * np.abs(self.levels).max(axis=1, keepdims=True))

    def compute_matrix(self, levels: Array, crosstalk_scale: float = 1.0, static_scale: float = 1.0) -> Array:
        """Return the effective matrix when `levels` are programmed."""
        crosstalk = np.tensordot(self.crosstalk, compute_crosstalk_terms(levels), axes=1)
        errors = crosstalk_scale * crosstalk
        errors += static_scale * np.where(self._is_dead, -levels - errors, self.static_error)
        return np.asarray(
            self.gains[:, None] * (levels + errors) * (1 + static_scale * self.input_gain_errors)
        )

    def predict_outputs(self, inputs: Array, matrix: Array, nonlinearity_scale: float = 1.0) -> Array:
        def apply_curves(curves: Curves | None, values: Array) -> Array:
            return (
                values + nonlinearity_scale * (curves.evaluate_curves(values) - values) if curves else values
            )

        return apply_curves(
            self.output_curves, apply_curves(self.input_curves, inputs) @ matrix.T + self.offset
        )

    def add_residuals(
        self, outputs: Array, key: Key, noise_scale: float = 1.0, error_scale: float = 1.0
    ) -> Array:
        """Return noise-free `outputs` plus noise, and plus the model's error, which `key` does not change."""
        error = self.model_error.draw_noise(outputs, _MODEL_ERROR_KEY) if self.model_error else 0.0
        return outputs + noise_scale * self.noise.draw_noise(outputs, key) + error_scale * error
