"""The transfer curve: the simplest parametric shape that fits the levels' means, or else their table."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import least_squares
from scipy.special import chdtrc

from hwnoise.calibration.statistics.levels import Levels
from hwnoise.core.types import Array

type TransferKind = Literal["linear", "tanh", "sin2", "sinh", "table"]

_SHAPES: dict[TransferKind, Callable[[Array], Array]] = {
    "linear": lambda v: v,
    "tanh": np.tanh,
    "sin2": lambda v: np.sin(v) ** 2,
    "sinh": lambda v: np.sinh(np.clip(v, -50, 50)),
}
_SIGNIFICANCE = 1e-3
_NONLINEAR_THRESHOLD = 14.0
"""A decrease in chi-squared that two spurious parameters exceed with p = 0.001."""
_MIN_NONLINEAR_LEVELS = 6


@dataclass(frozen=True)
class Transfer:
    """response = offset + gain * shape(alpha * (drive + bias)), or linear interpolation of the levels."""

    kind: TransferKind
    levels: Levels
    offset: float = 0.0
    gain: float = 1.0
    alpha: float = 1.0
    bias: float = 0.0

    def __call__(self, drive: Array) -> Array:
        if self.kind == "table":
            return np.asarray(np.interp(drive, self.levels.drive, self.levels.mean))
        return np.asarray(self.offset + self.gain * _SHAPES[self.kind](self.alpha * (drive + self.bias)))

    def compute_slope(self, drive: Array) -> Array:
        step = 1e-5 / self.alpha
        return np.asarray((self(drive + step) - self(drive - step)) / (2 * step))

    @property
    def chi_squared(self) -> float:
        return float(np.sum(((self.levels.mean - self(self.levels.drive)) / self.levels.mean_error) ** 2))

    def compute_standard_error(self, drive: float) -> float:
        """Return the standard error of a parametric curve at `drive`, inflated by its reduced chi-squared."""
        drives = np.append(self.levels.drive, drive)
        columns, slope = [np.ones_like(drives), self(drives)], self.compute_slope(drives)
        design = np.column_stack(columns if self.kind == "linear" else [*columns, slope, slope * drives])
        design /= np.abs(design).max(axis=0).clip(1e-300)
        influence = design[-1] @ np.linalg.pinv(design[:-1] / self.levels.mean_error[:, None])
        dispersion = max(1.0, self.chi_squared / max(1, len(self.levels) - design.shape[1]))
        return math.sqrt(dispersion * float(influence @ influence))

    def align_null(self, dark: float) -> Transfer:
        """Return the form of a sin^2 curve, sin^2 or 1 - cos^2, whose offset is nearer to `dark`."""
        if self.kind != "sin2":
            return self
        offset, gain, bias, period = self.offset, self.gain, self.bias, math.pi / self.alpha
        if abs(offset + gain - dark) < abs(offset - dark):
            offset, gain, bias = offset + gain, -gain, bias + period / 2
        return replace(self, offset=offset, gain=gain, bias=bias % period)

    @property
    def parameters(self) -> dict[str, float]:
        linear = {"offset": self.offset, "gain": self.gain}
        width = {"v_pi": math.pi / 2 / self.alpha} if self.kind == "sin2" else {"alpha": self.alpha}
        return {"table": {}, "linear": linear}.get(self.kind, linear | width | {"bias": self.bias})


def fit_transfer(levels: Levels) -> Transfer:
    if len(levels) > 1:
        curve = fit_parametric_transfer(levels)
        dof = len(levels) - len(curve.parameters)
        if dof < 1 or chdtrc(dof, curve.chi_squared) > _SIGNIFICANCE:
            return curve
    return Transfer("table", levels)


def fit_parametric_transfer(levels: Levels) -> Transfer:
    """Return the best parametric curve through two or more `levels`, without a goodness-of-fit test."""
    offset, gain, _ = _fit_line(levels, levels.drive)
    line = Transfer("linear", levels, float(offset), float(gain))
    if len(levels) < _MIN_NONLINEAR_LEVELS or line.chi_squared < _NONLINEAR_THRESHOLD:
        return line
    curves = (_fit_nonlinear(levels, kind) for kind in _SHAPES if kind != "linear")
    curve = min(curves, key=lambda fit: fit.chi_squared)
    dispersion = max(1.0, curve.chi_squared / (len(levels) - 4))
    return curve if line.chi_squared - curve.chi_squared > _NONLINEAR_THRESHOLD * dispersion else line


def _fit_line(levels: Levels, abscissa: Array) -> tuple[Array, Array, Array]:
    """Return the offset, gain and weighted residuals of a line through the means, per row of `abscissa`."""
    weights = (levels.mean_error.min() / levels.mean_error) ** 2
    weights /= weights.sum()
    x_mean, y_mean = abscissa @ weights, levels.mean @ weights
    dx, dy = abscissa - x_mean[..., None], levels.mean - y_mean
    gain = (dx * dy) @ weights / np.maximum(dx**2 @ weights, 1e-300)
    return y_mean - gain * x_mean, gain, (dy - gain[..., None] * dx) / levels.mean_error


def _fit_nonlinear(levels: Levels, kind: TransferKind) -> Transfer:
    """Search the shape's slope and shift; offset and gain are solved linearly for each trial."""
    centre, half_range = (levels.drive[0] + levels.drive[-1]) / 2, float(np.ptp(levels.drive)) / 2
    position = (levels.drive - centre) / half_range

    def compute_residuals(trial: Array | list[Array], target: Levels) -> Array:
        return _fit_line(target, _SHAPES[kind](trial[0] * position + trial[1]))[2]

    if kind == "sin2":
        frequencies = np.arange(0.2, min(16, len(levels) / 3), 0.2)
        slopes, shifts = np.meshgrid(frequencies, np.linspace(0, np.pi / 2, 12, endpoint=False))
    else:
        slopes, midpoints = np.meshgrid(np.geomspace(0.2, 20, 21), np.linspace(-1.5, 1.5, 13))
        shifts = slopes * midpoints
    # With the true weights, the grid search would favour any trial that passes through the precise levels.
    unweighted = replace(levels, mean_error=np.full(len(levels), levels.mean_error.max()))
    residuals = compute_residuals([slopes.reshape(-1, 1), shifts.reshape(-1, 1)], unweighted)
    best = np.argmin((residuals**2).sum(axis=1))
    solution = slopes.flat[best], shifts.flat[best]
    for target in (unweighted, levels):
        solution = least_squares(compute_residuals, solution, args=(target,), method="lm", max_nfev=150).x
    # Every shape is odd or even, so the gain can absorb the sign of its argument.
    slope, shift = max(abs(solution[0]), 1e-6), math.copysign(1, solution[0]) * solution[1]
    offset, gain, _ = _fit_line(levels, _SHAPES[kind](slope * position + shift))
    alpha = float(slope / half_range)
    return Transfer(kind, levels, float(offset), float(gain), alpha, float(shift / alpha - centre))
