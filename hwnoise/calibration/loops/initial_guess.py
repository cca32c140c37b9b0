"""Starting points of the fit: the delay from the linear response, and the curve from one-step predictions."""

import numpy as np
from numpy.polynomial import legendre
from scipy.signal import correlate

from hwnoise.calibration.loops.simulation import Layout, Parameters
from hwnoise.core.types import Array
from hwnoise.experiments.esn.tasks.series import stack_delays

MAX_DELAY_STEPS = 16
_RESPONSE_STEPS = 48
_CANDIDATE_COUNT, _CURVE_DEGREE = 2, 7
_WAVENUMBERS = np.geomspace(0.1, 6, 13)
"""In radians per standard deviation of the masked input."""
_PHASE_GAINS = np.linspace(-3, 3, 25)
"""In radians per standard deviation of the states."""
_MAX_GRID_SLOTS = 2000


def shift_series(series: Array, lag: int) -> Array:
    return np.pad(series, (lag, 0))[: len(series)]


def _correlate_lags(first: Array, second: Array, layout: Layout) -> Array:
    """Return the sum of first[n] second[n - lag] for each lag from 1 to the maximum delay."""
    return np.asarray(correlate(first, second)[len(first) :][: MAX_DELAY_STEPS * layout.slot_count + 1])


def _score_linear_response(layout: Layout, inputs: Array, deviations: Array, washout: int) -> Array:
    """Return the error that each delay removes from a fit of the linear response.

    The linear response r to the first input, in slot order, obeys r[n] = a r[n - 1] + g r[n - delay] + mask.
    Regression on the inputs removes the noise from r, which would otherwise bias this fit.
    """
    taps = stack_delays(inputs[:, :1], 0, min(_RESPONSE_STEPS, (len(inputs) - washout) // 4))[washout:]
    response = np.linalg.lstsq(taps - taps.mean(axis=0), deviations[washout:])[0]
    is_read = layout.pad_nodes(np.ones(response.shape)).ravel()
    response = layout.pad_nodes(response).ravel()
    mask = np.pad(layout.slot_mask[0], (0, len(response) - layout.slot_count))
    regressors = np.column_stack([shift_series(response, 1), mask, shift_series(mask, 1)])
    basis = np.linalg.qr(regressors * is_read[:, None])[0]
    residual = response - basis @ (basis.T @ response)
    energies = _correlate_lags(is_read, response**2, layout)
    new_energies = energies - sum(_correlate_lags(column, response, layout) ** 2 for column in basis.T)
    new_energies += 1e-6 * energies.max() + 1e-300
    return np.asarray(_correlate_lags(residual, response, layout) ** 2 / new_energies)


def _score_slope_modulation(layout: Layout, inputs: Array, deviations: Array, washout: int) -> Array:
    """Return how well each delayed state, times the curve's local slope, explains the open loop's error.

    This finds the delay at an extremum of the curve, where the loop has no linear response.
    """
    series, drive = (
        layout.pad_nodes(deviations[washout:]).ravel(),
        (inputs[washout:] @ layout.slot_mask).ravel(),
    )
    is_read = layout.pad_nodes(np.ones(deviations[washout:].shape)).ravel()
    drive = drive / np.abs(drive).max()
    design = (
        np.column_stack([shift_series(series, 1), legendre.legvander(drive, _CURVE_DEGREE)])
        * is_read[:, None]
    )
    solution = np.linalg.lstsq(design.T @ design, design.T @ series)[0]
    slopes = legendre.legval(drive, legendre.legder(solution[1:]))
    return _correlate_lags((series - design @ solution) * slopes, series, layout) ** 2


def find_delays(layout: Layout, inputs: Array, deviations: Array, washout: int) -> list[int]:
    """Return the most likely delays in slots, for deviations[step, node] from the mean reading."""
    delays = []
    for score_delays in (_score_linear_response, _score_slope_modulation):
        scores = score_delays(layout, inputs, deviations, washout)
        ranking = np.argsort(-scores)[:_CANDIDATE_COUNT]
        delays += [int(index) + 1 for index in ranking if scores[index] >= 0.3 * scores[ranking[0]]]
    return list(dict.fromkeys(delays))


def guess_parameters(layout: Layout, inputs: Array, deviations: Array, delay: int) -> list[Parameters]:
    """Return one guess from a quadratic curve, and one from a search over sinusoids for large signals."""
    series, drive = layout.pad_nodes(deviations).ravel(), (inputs @ layout.slot_mask).ravel()
    is_read = layout.pad_nodes(np.ones(deviations.shape)).ravel()
    rows = np.flatnonzero(is_read * shift_series(is_read, 1) * shift_series(is_read, delay))
    rows = rows if len(rows) > 20 else np.flatnonzero(is_read)
    target, previous, delayed, drive = (
        series[rows],
        series[rows - 1],
        shift_series(series, delay)[rows],
        drive[rows],
    )
    drive_spread, state_spread = drive.std(), target.std()

    def fit_columns(*columns: Array, count: int | None = None) -> tuple[float, float, Array]:
        """Return the squared error, the retention, and the coefficients of a constant and of `columns`."""
        design = np.column_stack([previous[:count], np.ones(len(target[:count])), *columns])
        solution = np.linalg.lstsq(design.T @ design, design.T @ target[:count])[0]
        retention = float(np.clip(solution[0], 1e-3, 0.98))
        return (
            float(np.sum((design @ solution - target[:count]) ** 2)),
            retention,
            solution[1:] / (1 - retention),
        )

    _, _, (_, slope, loop_gain) = fit_columns(drive, delayed)
    feedback = loop_gain / (slope or 1.0)
    argument = drive + feedback * delayed
    _, retention, (offset, slope, curvature) = fit_columns(argument, argument**2 / 2)
    wavenumber = _WAVENUMBERS[0] / drive_spread
    guesses = [Parameters(offset, slope, curvature, feedback, wavenumber**2, retention, delay)]

    def fit_sinusoid(wavenumber: float, feedback: float) -> tuple[float, Parameters]:
        phases = wavenumber * (drive[:_MAX_GRID_SLOTS] + feedback * delayed[:_MAX_GRID_SLOTS])
        columns = np.sin(phases) / wavenumber, (1 - np.cos(phases)) / wavenumber**2
        error, retention, (offset, slope, curvature) = fit_columns(*columns, count=_MAX_GRID_SLOTS)
        return error, Parameters(offset, slope, curvature, feedback, wavenumber**2, retention, delay)

    fits = [
        fit_sinusoid(wavenumber, candidate)
        for wavenumber in _WAVENUMBERS / drive_spread
        for candidate in (feedback, *(_PHASE_GAINS / state_spread / wavenumber))
    ]
    return [*guesses, min(fits)[1]]
