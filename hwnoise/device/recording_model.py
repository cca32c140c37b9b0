"""The model in the twin of a recording: nonlinear dynamics with fading memory, plus correlated noise.

`docs/explanation/twin-models.md` gives its equations.
"""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator

from hwnoise.core.settings import NonNegative, Positive, Settings
from hwnoise.core.stored_array import StoredArray
from hwnoise.core.types import Array

HISTORY_STEPS = 256
"""The number of inputs, the current one included, on which a state depends."""
KERNEL_LAG_COUNT = 40
_AVERAGING_STEPS = np.array([16.0, 64.0])
_LINEAR_WEIGHT = 0.06
"""The prior standard deviation of the linear features relative to the kernel's."""


class InputHistory(Settings):
    """The linear features of an input history, and the kernel that measures the similarity of two."""

    lag_count: Annotated[int, Field(ge=1, le=HISTORY_STEPS)]
    kernel: Literal["matern", "gaussian"]
    decay: Annotated[float, Field(gt=0, le=1)]
    """The factor by which an input's weight in the kernel falls per step."""
    length: Positive
    """The kernel's length scale, relative to the spread of the weighted histories."""

    def embed_windows(self, windows: Array) -> Array:
        """Return the kernel's coordinates [step, coordinate] of windows[step, input, lag]."""
        weights = self.decay ** np.arange(KERNEL_LAG_COUNT)
        weights /= self.length * np.sqrt(windows.shape[1] * weights @ weights)
        return np.reshape(windows[..., :KERNEL_LAG_COUNT] * weights, (len(windows), -1))

    def evaluate_kernel(self, points: Array, centres: Array) -> Array:
        squared = (points**2).sum(1)[:, None] + (centres**2).sum(1) - 2 * points @ centres.T
        if self.kernel == "gaussian":
            return np.asarray(np.exp(-squared / 2))
        distance = np.sqrt(3 * squared.clip(0))
        return np.asarray((1 + distance) * np.exp(-distance))

    def compute_linear_features(self, windows: Array) -> Array:
        """Return the recent inputs, weighted down with age, and two moving averages of older ones."""
        lags = np.arange(HISTORY_STEPS)
        recent = windows[..., : self.lag_count] * np.exp(-3 * lags[: self.lag_count] / self.lag_count)
        averages = windows @ (np.exp(-lags[:, None] / _AVERAGING_STEPS) / _AVERAGING_STEPS)
        return np.reshape(_LINEAR_WEIGHT * np.concatenate([recent, averages], axis=2), (len(windows), -1))

    def count_linear_features(self, input_count: int) -> int:
        return input_count * (self.lag_count + len(_AVERAGING_STEPS))


def build_windows(inputs: Array, previous: Array | None = None) -> Array:
    """Return a view [step, input, lag] of inputs[step, input].

    `previous` holds the HISTORY_STEPS - 1 inputs before them; by default, the first input was held.
    """
    if previous is None:
        previous = np.broadcast_to(inputs[0], (HISTORY_STEPS - 1, inputs.shape[1]))
    return sliding_window_view(np.concatenate([previous, inputs]), HISTORY_STEPS, axis=0)[..., ::-1]


class GaussianProcess(Settings):
    """Stationary noise: independent modes of unit variance, each part white and part autoregressive."""

    loadings: StoredArray
    """[mode, component]."""
    slow_fraction: StoredArray
    correlation: StoredArray
    """The lag-1 correlation of each mode's autoregressive part."""

    @model_validator(mode="after")
    def _check_modes(self) -> Self:
        if not self.loadings.shape[:-1] == self.slow_fraction.shape == self.correlation.shape:
            shapes = self.loadings.shape, self.slow_fraction.shape, self.correlation.shape
            raise ValueError(
                "loadings, slow_fraction and correlation must have one entry per mode, "
                f"but have the shapes {shapes}"
            )
        if (np.abs(self.correlation) >= 1).any() or (np.abs(self.slow_fraction - 0.5) > 0.5).any():
            raise ValueError(
                "correlation must lie in (-1, 1), and slow_fraction in [0, 1], but they span "
                f"{self.correlation.min():g} to {self.correlation.max():g} and "
                f"{self.slow_fraction.min():g} to {self.slow_fraction.max():g}"
            )
        return self


class RecordingModel(Settings):
    """states = state_mean + (features(inputs) @ weights + noise + model_error) @ basis."""

    input_names: tuple[str, ...]
    node_names: tuple[str, ...]
    input_minimum: tuple[float, ...]
    input_maximum: tuple[float, ...]
    input_mean: tuple[float, ...]
    input_deviation: tuple[Positive, ...]
    input_change: tuple[NonNegative, ...]
    """The root-mean-square difference between consecutive inputs of the recording."""
    history: InputHistory
    centres: StoredArray
    """[centre, coordinate]."""
    weights: StoredArray
    """[feature, component]; the linear features come first."""
    basis: StoredArray
    """[component, node], in the recording's units."""
    state_mean: StoredArray
    node_deviation: StoredArray
    """The standard deviation of each node's white noise outside the components."""
    noise: GaussianProcess
    model_error: GaussianProcess | None = None
    """The residual that is the same in every repeat. Without repeats, it is part of `noise`."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        input_count, node_count = len(self.input_names), len(self.node_names)
        feature_count = self.history.count_linear_features(input_count) + len(self.centres)
        component_count = len(self.basis)
        expected_shapes = {
            "centres": (len(self.centres), input_count * KERNEL_LAG_COUNT),
            "weights": (feature_count, component_count),
            "basis": (component_count, node_count),
            "state_mean": (node_count,),
            "node_deviation": (node_count,),
        }
        for name in ("minimum", "maximum", "mean", "deviation", "change"):
            expected_shapes[f"input_{name}"] = (input_count,)
        for name, expected in expected_shapes.items():
            if (shape := np.shape(getattr(self, name))) != expected:
                raise ValueError(f"{name} must have shape {expected}, not {shape}")
        if any(p and p.loadings.shape[1:] != (component_count,) for p in (self.noise, self.model_error)):
            raise ValueError(f"loadings must have {component_count} columns, one per row of basis")
        return self

    def standardise_inputs(self, inputs: Array) -> Array:
        return np.asarray((inputs - self.input_mean) / self.input_deviation)

    def predict_components(self, windows: Array) -> Array:
        """Return the noise-free components [step, component] for windows of standardised inputs."""
        linear = self.history.compute_linear_features(windows)
        similarities = self.history.evaluate_kernel(self.history.embed_windows(windows), self.centres)
        return np.asarray(np.hstack([linear, similarities]) @ self.weights)


class RecordingSettings(Settings):
    """The settings of a recording's twin. Each scale multiplies a standard deviation."""

    noise_scale: NonNegative = 1.0
    """Multiplies all noise."""
    white_noise_scale: NonNegative = 1.0
    """Multiplies the white part of the noise."""
    slow_noise_scale: NonNegative = 1.0
    """Multiplies the part of the noise that is correlated in time."""
    model_error_scale: NonNegative = 1.0
    """Multiplies the repeatable residual, which averaging does not reduce."""
    extrapolate: bool = False
    """Accept inputs that are far outside the recording's range, or change much faster."""
