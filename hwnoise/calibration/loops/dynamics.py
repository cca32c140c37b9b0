"""The fit of a loop's noise-free dynamics.

The loop is simulated from the inputs alone, and its error is minimised. A regression on measured states would
be biased, because the meter's noise would be in the regressors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from scipy.optimize import least_squares

from hwnoise.calibration.loops.initial_guess import find_delays, guess_parameters
from hwnoise.calibration.loops.simulation import Layout, Parameters, simulate_loop
from hwnoise.core.types import Array

BLOCK_COUNT = 24
"""The blocks of steps whose scatter gives the intervals. Errors within a block are correlated by the loop."""
_SEARCH_SLOTS, _MIN_SEARCH_STEPS, _SEARCH_WASHOUT = 6000, 120, 40
_MIN_WAVENUMBER = 3e-3
"""In radians per standard deviation of the masked input. Below it the curve is a parabola."""
_MIN_SAMPLE_RETENTION, _MAX_RETENTION = 1e-9, 0.999
_MIN_HIGHPASS_RATE = 1e-7
_HIGHPASS_GUESSES = (1e-4, 1e-3, 1e-2, 1e-1)
_SIGNIFICANT_GAIN = 0.02
"""The fraction of the squared error that a more complex model must remove."""
_FIELDS = Parameters._fields
_RETENTION = _FIELDS.index("retention")
_CURVE_FIELDS = _FIELDS[: _RETENTION + 1]


@dataclass(frozen=True)
class Series:
    """inputs[step, input], and deviations[step, node] from the mean reading. `washout` is not scored."""

    inputs: Array
    deviations: Array
    washout: int

    def compute_residuals(self, parameters: Parameters, layout: Layout) -> Array:
        return np.asarray((self.deviations - simulate_loop(parameters, layout, self.inputs))[self.washout :])


@dataclass(frozen=True)
class DynamicsFit:
    parameters: Parameters
    layout: Layout
    error: float
    """The mean squared residual."""
    covariance: Array
    """Of `parameters`; zero for those that were held."""

    def get_error(self, name: str) -> float:
        return float(np.sqrt(self.covariance.diagonal()[_FIELDS.index(name)]))


def _refine_fit(
    series: Series, layout: Layout, start: Parameters, names: Sequence[str], max_evaluations: int = 25
) -> DynamicsFit:
    """Adjust the parameters in `names`, which the solver sees in units of their typical sizes."""
    drive_spread, spread = (series.inputs @ layout.slot_mask).std(), series.deviations.std()
    gain, wavenumber_scale = spread / drive_spread, drive_spread**-2
    exponent, indices = layout.samples_per_node, [_FIELDS.index(name) for name in names]
    # The retention per sample keeps a finite derivative at an infinite bandwidth.
    values = np.array(start._replace(retention=start.retention ** (1 / exponent)))
    scales_and_bounds = {
        "offset": (spread, -np.inf, np.inf),
        "slope": (gain, -np.inf, np.inf),
        "curvature": (gain / drive_spread, -np.inf, np.inf),
        "feedback": (1 / gain, -np.inf, np.inf),
        "wavenumber_squared": (wavenumber_scale, _MIN_WAVENUMBER**2 * wavenumber_scale, np.inf),
        "retention": (1, _MIN_SAMPLE_RETENTION ** min(1, 16 / exponent), _MAX_RETENTION ** (1 / exponent)),
        "delay": (1, max(1, start.delay - 1), start.delay + 1),
        "highpass_rate": (start.highpass_rate, _MIN_HIGHPASS_RATE, 1),
        "read_shift": (1, -1, 1),
    }
    scale, low, high = np.array([scales_and_bounds[name] for name in names]).T

    def build_parameters(scaled: Array) -> Parameters:
        merged = values.copy()
        merged[indices] = scaled * scale
        merged[_RETENTION] **= exponent
        return Parameters(*merged.tolist())

    solution = least_squares(
        lambda scaled: series.compute_residuals(build_parameters(scaled), layout).ravel() / spread,
        values[indices].clip(low, high) / scale,
        bounds=(low / scale, high / scale),
        max_nfev=max_evaluations,
        ftol=1e-6,
        gtol=1e-15,
        x_scale="jac",
    )
    # The sandwich estimator over blocks, which needs no model of the residuals' correlation.
    blocks = np.array_split(solution.jac * solution.fun[:, None], BLOCK_COUNT)
    norms = np.linalg.norm(solution.jac, axis=0) + 1e-100
    inverse = np.linalg.pinv(solution.jac.T @ solution.jac / np.outer(norms, norms), 1e-14) / np.outer(
        norms, norms
    )
    influences = np.zeros((BLOCK_COUNT, len(_FIELDS)))
    influences[:, indices] = np.array([block.sum(axis=0) for block in blocks]) @ inverse * scale
    parameters = build_parameters(solution.x)
    influences[:, _RETENTION] *= exponent * parameters.retention ** (1 - 1 / exponent)
    covariance = influences.T @ influences * BLOCK_COUNT / (BLOCK_COUNT - len(indices))
    return DynamicsFit(parameters, layout, float(np.mean(solution.fun**2) * spread**2), covariance)


def _select_fit(fits: Sequence[DynamicsFit]) -> DynamicsFit:
    """Return the first, and so simplest, of `fits` whose error is not significantly above the lowest."""
    min_error = min(fit.error for fit in fits)
    return next(fit for fit in fits if (1 - _SIGNIFICANT_GAIN) * fit.error <= min_error)


def _refine_all_parameters(
    series: Series, layout: Layout, start: Parameters, fixed_names: Sequence[str] = ("read_shift",)
) -> DynamicsFit:
    is_free = {
        "delay": layout.samples_per_node > 1,
        "highpass_rate": start.highpass_rate > 0,
        "read_shift": not layout.is_read_time_exact,
    }
    names = [name for name in _FIELDS if is_free.get(name, True) and name not in fixed_names]
    return _refine_fit(series, layout, start, names)


def fit_dynamics(series: Series, layouts: Sequence[Layout]) -> tuple[DynamicsFit, DynamicsFit]:
    """Return the fit with a continuous delay and read time, and that with whole samples, as a twin needs.

    `layouts` are alternatives, the simplest first. Structures are compared on the first steps only.
    """
    step_count = _SEARCH_WASHOUT + max(_MIN_SEARCH_STEPS, _SEARCH_SLOTS // layouts[0].slot_count)
    steps = slice(series.washout, series.washout + step_count)
    short = Series(series.inputs[steps], series.deviations[steps], _SEARCH_WASHOUT)

    guesses = [
        guess
        for delay in find_delays(layouts[0], series.inputs, series.deviations, series.washout)
        for guess in guess_parameters(layouts[0], short.inputs, short.deviations, delay)
    ]
    best = min(
        (_refine_fit(short, layouts[0], guess, _CURVE_FIELDS, 10) for guess in guesses),
        key=attrgetter("error"),
    )
    # A slow filter shifts the apparent delay, so its neighbours are tried as well.
    delays = [delay for delay in best.parameters.delay + np.array([0, -1, 1]) if delay >= 1]
    fits = [
        min(
            (
                _refine_all_parameters(short, layout, best.parameters._replace(delay=delay))
                for delay in delays
            ),
            key=attrgetter("error"),
        )
        for layout in layouts[:2]
    ]
    fits += [_refine_all_parameters(short, layout, fits[-1].parameters) for layout in layouts[2:]]
    best = _select_fit(fits)

    highpass_starts = [best.parameters._replace(offset=0.0, highpass_rate=rate) for rate in _HIGHPASS_GUESSES]
    start = min(highpass_starts, key=lambda start: short.compute_residuals(start, best.layout).var())
    best = _select_fit([best, _refine_all_parameters(short, best.layout, start)])
    free_fit = _refine_all_parameters(series, best.layout, best.parameters, ())
    if (oversampling := best.layout.samples_per_node) == 1:
        return free_fit, free_fit
    delay = round(free_fit.parameters.delay * oversampling) / oversampling
    start = free_fit.parameters._replace(delay=delay, read_shift=0.0)
    return free_fit, _refine_all_parameters(series, best.layout, start, ("delay", "read_shift"))
