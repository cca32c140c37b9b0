"""The test of a first-order prediction: the linearised and the nonlinear reservoir run on the same noise.

The pairs share their noise, so a few of them give the ratio of the two variances. Noise that switches a
multistable reservoir is rare, and no derivative reveals it. A first pass therefore uses a few pairs with
amplified noise. Only if they differ does a second pass use many pairs with the true noise.
"""

import math
from collections.abc import Callable

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import derive_key, generator
from hwnoise.device.reservoir import Reservoir
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD

_SCREENING_AMPLITUDE = 4.0
"""An event that needs 3 standard deviations, in 0.1% of the true runs, then occurs in 23% of the pairs."""
_MAX_SCREENING_RATIO = 1.5
_SCREENING_PAIRS, _FINAL_PAIRS = (4, 16), (8, 2048)
"""The minimum and the maximum number of pairs in each pass."""
_VALUES_PER_PASS = 4_000_000
_MIN_POOLED_SAMPLES = 128
"""With fewer pairs than this, the variances of neighbouring steps are pooled."""
_NEGLIGIBLE_FRACTION = 0.05
"""A variance below this fraction of an output's median is too small for its ratio to matter."""
_FLOAT32_ERROR = 1e-6


class PairedRuns:
    """Operations on values[row, neuron]. Row 0 is noise-free; linearised and then nonlinear rows follow."""

    def __init__(self, pair_count: int, amplitude: float) -> None:
        self.pair_count, self._amplitude = pair_count, amplitude
        self._rng = generator(derive_key(0, "linearisation test"))
        self._slow_noise: dict[str, Array] = {}

    def apply_function(self, function: Callable[[Array], Array], values: Array, step: float) -> Array:
        """Apply an elementwise `function`, and its tangent over +-`step` to the linearised rows."""
        centre, linear, nonlinear = np.split(values, [1, 1 + self.pair_count])
        results = function(np.vstack([centre - step, centre + step, centre, nonlinear]))
        tangent = results[2] + (results[1] - results[0]) / (2 * step) * (linear - centre)
        return np.vstack([results[2:3], tangent, results[3:]])

    def clip_values(self, values: Array, low: Array | float, high: Array | float) -> Array:
        """Clip `values`. The linearised rows are constant where row 0 is clipped, and otherwise unchanged."""
        clipped, linear = values.clip(low, high), slice(1, 1 + self.pair_count)
        clipped[linear] = np.where(clipped[0] == values[0], values[linear], clipped[0])
        return clipped

    def select_noise_levels(self, values: Array) -> Array:
        """Return the signal that sets each row's noise level, which is row 0's in the linearised rows."""
        levels = values.copy()
        levels[1 : 1 + self.pair_count] = values[0]
        return levels

    def draw_noise(self, size: int) -> Array:
        """Return white noise[row, size] of the pass's amplitude, which is equal in both rows of a pair."""
        noise = self._amplitude * self._rng.standard_normal((self.pair_count, size))
        return np.vstack([np.zeros(size), noise, noise])

    def advance_slow_noise(self, name: str, size: int, correlation: float) -> Array:
        """Return the next step of the noise `name`, which has `correlation` with its previous step."""
        noise = self.draw_noise(size)
        if name in self._slow_noise:
            noise = correlation * self._slow_noise[name] + math.sqrt(1 - correlation**2) * noise
        self._slow_noise[name] = noise
        return noise


type Responder = Callable[[Array], Array]
"""Returns the noisy readings[row, neuron] of the next step for its drives."""


def _compare_pairs(
    build_responder: Callable[[PairedRuns], Responder],
    couple: Callable[[Array], Array],
    reservoir: Reservoir,
    inputs: Array,
    runs: PairedRuns,
) -> Array:
    from scipy.ndimage import convolve1d

    respond, w_out, pair_count = build_responder(runs), reservoir.output_matrix, runs.pair_count
    y, peak = np.zeros((1 + 2 * pair_count, reservoir.n)), 0.0
    variances = np.empty((2, len(inputs), w_out.shape[1]))
    for step, sample in enumerate(inputs):
        drives = sample @ reservoir.input_matrix + reservoir.bias + reservoir.gamma * couple(y)
        y = (1 - reservoir.leak) * y + reservoir.leak * respond(drives)
        y.clip(-DIVERGENCE_THRESHOLD, DIVERGENCE_THRESHOLD, out=y)
        variances[:, step] = (y[1:] @ w_out).reshape(2, pair_count, -1).var(axis=1)
        peak = max(peak, np.abs(y[0]).max())
    window = math.ceil(_MIN_POOLED_SAMPLES / pair_count)
    linear, nonlinear = convolve1d(variances, np.full(window, 1 / window), axis=1)
    floor = _NEGLIGIBLE_FRACTION * np.median(np.minimum(linear, nonlinear), axis=0) + np.finfo(float).tiny
    floor += (_FLOAT32_ERROR * peak * np.abs(w_out).sum(axis=0)) ** 2
    return np.asarray(np.maximum(nonlinear, floor) / np.maximum(linear, floor))


def estimate_variance_ratios(
    build_responder: Callable[[PairedRuns], Responder],
    couple: Callable[[Array], Array],
    reservoir: Reservoir,
    inputs: Array,
) -> Array:
    """Return the nonlinear over the linearised variance as [step, output]; all 1 if the first pass agrees."""

    def run_pass(pair_limits: tuple[int, int], amplitude: float) -> Array:
        pair_count = int(np.clip(_VALUES_PER_PASS // (reservoir.n * len(inputs)), *pair_limits))
        with np.errstate(over="ignore", invalid="ignore"):
            return _compare_pairs(
                build_responder, couple, reservoir, inputs, PairedRuns(pair_count, amplitude)
            )

    ratios = run_pass(_SCREENING_PAIRS, _SCREENING_AMPLITUDE)
    if ratios.min() > 1 / _MAX_SCREENING_RATIO and ratios.max() < _MAX_SCREENING_RATIO:
        return np.ones_like(ratios)
    return run_pass(_FINAL_PAIRS, 1.0)
