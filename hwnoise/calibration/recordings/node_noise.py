"""`measure_noise`: each node's variance law, and the covariance and correlation time of the noise."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hwnoise.calibration.statistics.variance_fit import VarianceProblem
from hwnoise.core.intervals import Z95, Interval, describe_variance
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer, validate_real
from hwnoise.experiments.recordings.bootstrap import compute_autocovariance
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.residuals import Residuals, subtract_model_mean, subtract_repeat_mean
from hwnoise.experiments.recordings.result import RecordingResult
from hwnoise.kernels.pool import serial_blas
from hwnoise.physics.white_noise import LAW_TERMS, compute_mean_noise_variance
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.storage import check_memory
from hwnoise.runfile.tables import Table, select_even_indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVEL_COUNT, _MAX_LISTED_NODES = 16, 16
_MAX_LAGS, _MAX_SERIES_VALUES = 1000, 2**22
_MAX_SHIFT = 4.0
"""The limit on the selection bias of a bin, in standard deviations of its means."""
_LEVEL_ARRAYS = ("level_dof", "level_magnitude", "level_square", "level_variance")


class NodeNoise(RecordingResult):
    """The noise of a recording's states, in their units, from `measure_noise`.

    The arrays have one value per node, unless they state another shape.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> hw.measure_noise(recording).covariance.shape
    (10, 10)
    """

    kind = "recording_noise"

    @property
    def is_upper_bound(self) -> bool:
        """Whether no input was repeated exactly, so that the variances include more than the noise."""
        return bool(self.settings.get("is_upper_bound", self.settings["repeat_count"] == 1))

    @property
    def covariance(self) -> Array:
        """The covariance of the noise, as [node, node]."""
        return self.get_array("covariance")

    @property
    def variance(self) -> Array:
        """The variance of the noise, averaged over the steps."""
        return self.covariance.diagonal()

    @property
    def autocorrelation(self) -> Array:
        """The autocorrelation of the noise, as [lag, node]; NaN for a node without noise."""
        return self.get_array("autocorrelation")

    @property
    def correlation_time(self) -> Array:
        """The lag in steps at which the autocorrelation falls to 1/e; infinite if it never does."""
        return self.get_array("correlation_time")

    @cached_property
    def first_component_fraction(self) -> float:
        """The fraction of the standardised noise that lies in its first principal component."""
        from scipy.linalg import eigvalsh

        if not (count := len(nodes := np.flatnonzero(self.variance))):
            return math.nan
        scales = self.variance[nodes] ** -0.5
        correlation = self.covariance[np.ix_(nodes, nodes)] * np.outer(scales, scales)
        return float(eigvalsh(correlation, subset_by_index=[count - 1, count - 1])[0] / count)

    def _build_problem(self, node: int) -> VarianceProblem | None:
        dof, magnitude, square, variance = (self.get_array(name)[node] for name in _LEVEL_ARRAYS)
        if not (is_used := variance > 0).any():
            return None
        columns = [compute_mean_noise_variance(magnitude, square, *law) for law in np.eye(len(LAW_TERMS))]
        return VarianceProblem(np.column_stack(columns)[is_used].clip(0), variance[is_used], dof[is_used])

    @cached_property
    def _laws(self) -> Array:
        problems = map(self._build_problem, range(len(self.variance)))
        return np.array(
            [problem.fit_terms() if problem else np.zeros(len(LAW_TERMS)) for problem in problems]
        )

    @property
    def d_a(self) -> Array:
        """The additive variance D_A, in the noise law `D_A + D_S |x| + D_M x²`."""
        return self._laws[:, 0]

    @property
    def d_s(self) -> Array:
        """The shot-noise coefficient D_S."""
        return self._laws[:, 1]

    @property
    def d_m(self) -> Array:
        """The multiplicative coefficient D_M."""
        return self._laws[:, 2]

    def compute_intervals(self, node: int) -> dict[str, Interval]:
        """Return the terms of one node's noise law with their 95% profile-likelihood intervals.

        Parameters
        ----------
        node : int
            The index of the node.

        Returns
        -------
        dict of str to Interval
            The terms "d_a", "d_s" and "d_m".
        """
        if not (problem := self._build_problem(validate_integer("node", node, 0, len(self.variance) - 1))):
            return dict.fromkeys(LAW_TERMS, Interval(0.0, 0.0, 0.0))
        terms = problem.fit_terms()
        return {name: problem.compute_profile_interval(terms, index) for index, name in enumerate(LAW_TERMS)}

    def summary(self) -> dict[str, Any]:
        names = "is_upper_bound", "variance", *LAW_TERMS, "correlation_time", "first_component_fraction"
        return {name: getattr(self, name) for name in names}

    def data_table(self) -> Table:
        columns = self.get_array("node"), self.variance, *self._laws.T, self.correlation_time
        header = "node", "variance", "D_A", "D_S", "D_M", "correlation time (steps)"
        return Table("Noise of each node", header, list(zip(*(c.tolist() for c in columns), strict=True)))

    def _describe_term(self, estimate: Interval) -> Interval | str:
        return describe_variance(replace(estimate, low=0.0) if self.is_upper_bound else estimate)

    def tables(self) -> list[Table]:
        table, unit, noisy = self.data_table(), self.settings["unit"], self.variance > 0
        nodes = select_even_indices(len(table.rows), _MAX_LISTED_NODES)
        rows = [
            (*row[:2], *map(self._describe_term, self.compute_intervals(node).values()), row[-1])
            for node, row in ((node, table.rows[node]) for node in nodes)
        ]
        qualifier = ", as upper bounds" if self.is_upper_bound else ""
        title = f"Noise of {len(nodes):,} of {len(table.rows):,} nodes{qualifier}" + f", in {unit}" * bool(
            unit
        )
        totals: list[tuple[str, float]] = [("mean variance", float(self.variance.mean()))]
        if noisy.any():
            time = float(np.median(self.correlation_time[noisy]))
            totals += [
                ("fraction in the first principal component", self.first_component_fraction),
                ("lag-1 autocorrelation, median node", float(np.median(self.autocorrelation[1, noisy]))),
                ("correlation time, median node (steps)", time),
            ]
            if step_time := self.settings["step_time"]:
                totals.append(("correlation time, median node (s)", time * step_time))
        return [Table(f"Noise{qualifier}", ("quantity", "value"), totals), Table(title, table.columns, rows)]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the measured and the fitted variance against the mean state, for up to 6 nodes.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.calibration.recordings.noise_figures import plot_variance_laws

        levels = self.get_array("level_magnitude"), self.get_array("level_variance")
        title = "Residual variance (upper bound)" if self.is_upper_bound else "Variance law"
        return plot_variance_laws(
            *levels, self._laws, self.get_array("node"), title, self.settings["unit"], ax
        )

    def draw(self, figure: Any) -> None:
        from hwnoise.plotting.layout import add_panels

        for panel, ax in zip(self.list_panels(), add_panels(figure, 3, 3, (3.7, 3.3)), strict=True):
            panel(ax)

    def list_panels(self) -> list[Callable[[Axes], object]]:
        """Return the functions that draw the panels of the figure.

        :meta private:
        """
        from hwnoise.calibration.recordings.noise_figures import plot_autocorrelation, plot_correlation

        return [
            self.plot,
            partial(plot_correlation, self.covariance),
            partial(plot_autocorrelation, self.autocorrelation[:, self.variance > 0]),
        ]


def measure_noise(
    recording: Recording, *, washout: int | None = None, dark: float = 0.0, out: OutPath = None
) -> NodeNoise:
    """Measure each node's D_A, D_S and D_M, and the covariance and correlation time of the noise.

    The noise is the deviation from the mean over repeats, or over the cycles of a periodic input. Without
    either it is the residual of a polynomial of the input history, and the variances are upper bounds.

    Parameters
    ----------
    recording : Recording
        The inputs and the states.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    dark : float, default 0.0
        The reading without a signal, in the unit of the states. The noise law measures x from it.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    NodeNoise
        Each node's `d_a`, `d_s`, `d_m`, `variance` and `correlation_time`, and the `covariance` between
        nodes.

    Raises
    ------
    InputError
        If the steps are too few.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> noise = hw.measure_noise(recording)
    >>> noise.d_a.shape, noise.is_upper_bound
    ((10,), False)
    """
    recording, dark = validate_recording(recording), validate_real("dark", dark)
    check_storage_capacity(0, out)
    check_memory(24 * recording.node_count**2, "The covariance of these nodes", "select fewer nodes")
    with serial_blas:
        residuals = subtract_repeat_mean(recording, washout) or subtract_model_mean(recording, washout)
        covariance, levels = _accumulate_levels(residuals, dark)
    autocorrelation, pair_count = _compute_autocorrelation(residuals)
    # Correlated residuals hold fewer independent samples of their variance.
    significant = np.cumprod(np.abs(autocorrelation) > Z95 / math.sqrt(pair_count), axis=0)
    levels[0] /= np.maximum(1, 2 * np.nansum(significant * autocorrelation**2, axis=0) - 1)[:, None]
    times = _find_correlation_times(autocorrelation, significant[1] > 0)
    arrays = {
        name: Input(values, ("node", "level")) for name, values in zip(_LEVEL_ARRAYS, levels, strict=True)
    }
    arrays |= {
        "node": Input(np.array(recording.node_names), ("node",)),
        "covariance": Input(covariance, ("node", "other_node")),
        "autocorrelation": Input(autocorrelation, ("lag", "node")),
        "correlation_time": Input(times, ("node",), "step"),
    }
    notes = list(residuals.notes)
    if residuals.repeat_count == 1:
        notes.append(
            "No input is repeated, so the noise values are upper bounds: they include the error of a model "
            "of the response. Record repeats, or a periodic input, to measure the noise."
        )
    settings = {"washout": recording.resolve_washout(washout), "repeat_count": residuals.repeat_count}
    settings["is_upper_bound"] = residuals.is_upper_bound
    properties = {"dark": dark, "unit": recording.state_unit, "step_time": recording.step_time}
    return NodeNoise.from_arrays(recording, settings | properties, arrays, notes, out)


def _accumulate_levels(residuals: Residuals, dark: float) -> tuple[Array, Array]:
    """Return the covariance, and `_LEVEL_ARRAYS` as [array, node, level] over bins of the mean state."""
    minimum, maximum = (bound(residuals.means, axis=0).astype(np.float64) for bound in (np.min, np.max))
    node_count, has_noise = len(minimum), residuals.noise_variance > 0
    scales = np.divide(_LEVEL_COUNT, maximum - minimum, np.zeros(node_count), where=maximum > minimum)
    covariance, sums = np.zeros((node_count, node_count)), np.zeros((5, node_count * _LEVEL_COUNT))
    for means, deviations in residuals.iterate_chunks():
        deviations *= has_noise
        covariance += deviations.T @ deviations
        levels = np.minimum(((means - minimum) * scales).astype(np.intp), _LEVEL_COUNT - 1)
        indices, magnitudes = (
            (levels + _LEVEL_COUNT * np.arange(node_count)).ravel(),
            np.abs(means - dark).ravel(),
        )
        values = None, magnitudes, magnitudes**2, deviations.ravel() ** 2, (means - dark).ravel()
        for total, weights in zip(sums, values, strict=True):
            total += np.bincount(indices, weights, len(total))
    sums[1:] /= np.maximum(sums[0], 1)
    counts, magnitudes, squares, variances, centres = sums.reshape(5, node_count, _LEVEL_COUNT)
    dof_fraction = residuals.dof / residuals.row_count
    mean_variances = variances * (1 - dof_fraction)
    shifts = _estimate_selection_bias(counts, mean_variances, scales[:, None])
    # A bin that straddles `dark` keeps its magnitude, which a shift changes only to second order.
    magnitudes = np.abs(
        magnitudes - shifts * np.divide(centres, magnitudes, np.zeros_like(centres), where=magnitudes > 0)
    )
    # The variance of the true response, given its noisy mean, is Tweedie's v (1 - d shift / d mean).
    spreads = mean_variances * (1 - np.gradient(shifts, axis=1) * scales[:, None]).clip(0, 1)
    squares = np.maximum(squares - centres**2 + (centres - shifts) ** 2 + spreads, magnitudes**2)
    return covariance / residuals.row_count, np.array([counts * dof_fraction, magnitudes, squares, variances])


def _estimate_selection_bias(counts: Array, mean_variances: Array, bins_per_unit: Array) -> Array:
    """Return by how much each bin's noisy means exceed the true responses, as [node, level].

    Noise moves means from full bins into sparse ones, which would flatten the law. By Stein's lemma, a
    bin's summed excess is the density of the means' variance at its lower edge minus that at its upper.
    """
    totals = counts * mean_variances
    # The geometric mean follows a Gaussian tail, and vanishes between separate levels of a periodic input.
    edge_densities = np.pad(np.sqrt(totals[:, 1:] * totals[:, :-1]) * bins_per_unit, ((0, 0), (1, 1)))
    shifts, limit = -np.diff(edge_densities) / np.maximum(counts, 1), _MAX_SHIFT * np.sqrt(mean_variances)
    return np.asarray(shifts.clip(-limit, limit))


def _compute_autocorrelation(residuals: Residuals) -> tuple[Array, float]:
    """Return [lag, node], and the number of independent pairs behind its lag 1."""
    repeat_count, step_count, node_count = residuals.states.shape
    max_rows = max(4 * _MAX_LAGS, _MAX_SERIES_VALUES // node_count)
    step_count = min(step_count, max_rows // min(repeat_count, 2))
    repeat_count, lag_count = min(repeat_count, max_rows // step_count), min(_MAX_LAGS, step_count // 4) + 1
    sums = np.zeros((lag_count, node_count))
    for repeat in range(repeat_count):
        sums += compute_autocovariance(
            residuals.compute_residuals(repeat, slice(0, step_count))[1], lag_count
        )
    covariance = sums / (step_count - np.arange(lag_count))[:, None]
    is_defined = (residuals.noise_variance > 0) & (covariance[0] > 0)
    correlation = np.divide(covariance, covariance[0], np.full_like(sums, np.nan), where=is_defined)
    return correlation, repeat_count * step_count * residuals.dof / residuals.row_count


def _find_correlation_times(autocorrelation: Array, is_correlated: Array) -> Array:
    """Interpolate the logarithm to its crossing of -1, which is exact for an exponential decay."""
    logarithms, nodes = np.log(autocorrelation.clip(1e-12)), np.arange(autocorrelation.shape[1])
    lags = np.maximum(1, (logarithms < -1).argmax(axis=0))
    before, after = logarithms[lags - 1, nodes], logarithms[lags, nodes]
    times = lags - 1 + np.divide(before + 1, before - after, np.full(len(nodes), np.inf), where=after < -1)
    times = np.where(is_correlated & (autocorrelation[1] > 0), times, 0.0)
    return np.where(np.isnan(autocorrelation[0]), np.nan, times)
