"""The noise of a loop, from the residuals of its noise-free model.

Noise from inside the loop circulates and is filtered, and the meter's noise is not. Second moments of the
residuals are linear in each term's variance, with coefficients that a simulation of that term alone gives.
"""

import numpy as np
from scipy.optimize import nnls

from hwnoise.calibration.loops.dynamics import BLOCK_COUNT, DynamicsFit, Series
from hwnoise.calibration.loops.initial_guess import shift_series
from hwnoise.calibration.loops.simulation import simulate_loop
from hwnoise.core.types import Array
from hwnoise.device.keys import generator

NOISE_TERMS = ("d_a", "d_m", "d_floor")
_PROBE_FRACTION = 1e-8
"""The simulated variance over that of the states: small enough to propagate linearly."""
_PROBE_RUNS = 3


def _compute_moments(fit: DynamicsFit, residuals: Array, outputs: Array) -> Array:
    """Return second moments, as [block, moment], of residuals[step, node] around the model's `outputs`."""
    parameters, layout = fit.parameters, fit.layout
    series, delay = layout.pad_nodes(residuals).ravel(), round(parameters.delay)
    loop_gain = float(np.clip(parameters.slope * parameters.feedback, -1, 1))
    # Undoing the filter and the feedback approximately leaves nearly independent terms, which scatter least.
    whitened = series - parameters.retention * shift_series(series, 1)
    whitened -= (1 - parameters.retention) * loop_gain * shift_series(series, delay)
    contrast = layout.pad_nodes((outputs - outputs.mean()) / outputs.std()).ravel()
    products = [
        whitened * contrast,
        *(shift_series(whitened, lag) for lag in sorted({0, 1, delay, delay + 1})),
    ]
    moments = np.column_stack([*(whitened * product for product in products), series**2])
    return np.array([block.mean(axis=0) for block in np.array_split(moments, BLOCK_COUNT)])


def fit_noise_terms(series: Series, fit: DynamicsFit) -> tuple[Array, Array]:
    """Return the variances of `NOISE_TERMS`, and the covariance of their estimates."""
    parameters, layout, rng = fit.parameters, fit.layout, generator(0)
    outputs, steps = simulate_loop(parameters, layout, series.inputs), slice(series.washout, None)
    probe_variance = _PROBE_FRACTION * outputs[steps].var()

    def compute_coefficients(law: tuple[float, float] | None) -> Array:
        if law is None:
            residuals = rng.standard_normal(outputs.shape) * np.sqrt(probe_variance)
        else:
            residuals = simulate_loop(parameters, layout, series.inputs, law, rng) - outputs
        return np.asarray(
            _compute_moments(fit, residuals[steps], outputs[steps]).mean(axis=0) / probe_variance
        )

    # Both laws get the same deviates, since only a small difference between their moments separates them.
    columns = []
    for law in ((probe_variance, 0.0), (0.0, probe_variance), None):
        rng = generator(int(law is None))
        columns.append(np.mean([compute_coefficients(law) for _ in range(_PROBE_RUNS)], axis=0))
    blocks = _compute_moments(fit, (series.deviations - outputs)[steps], outputs[steps])
    errors = blocks.std(axis=0) + 1e-300
    design, blocks = np.column_stack(columns) / errors[:, None], blocks / errors
    norms = np.linalg.norm(design, axis=0) + 1e-300
    variances = nnls(design / norms, blocks.mean(axis=0))[0] / norms
    block_estimates = np.linalg.lstsq(design / norms, blocks.T, 1e-10)[0] / norms[:, None]
    return variances, np.cov(block_estimates) / BLOCK_COUNT * (1 + 1 / _PROBE_RUNS)
