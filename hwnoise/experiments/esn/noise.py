"""Noise accumulation in a reservoir: the output's mean, variance and SNR per step, over many repeats."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Unpack

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_integer, validate_real
from hwnoise.core.variance_bounds import compute_variance_bounds
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key, generator
from hwnoise.device.reservoir import Reservoir, validate_reservoir
from hwnoise.device.state_source import NeuronRecurrence, StateSource
from hwnoise.experiments.base import Experiment
from hwnoise.experiments.esn.comparison import NoiseComparison
from hwnoise.experiments.esn.diagnostics import (
    format_limit_notes,
    log_time_estimate,
)
from hwnoise.experiments.esn.ensemble import MAX_STEPS, build_ensemble_plan, merge_sequences, run_ensemble
from hwnoise.experiments.esn.input_mapping import resolve_input_range
from hwnoise.experiments.esn.moments import Moments, compute_snr
from hwnoise.experiments.esn.noise_options import NoiseOptions, NoiseStudyOptions, PaperReservoirOptions
from hwnoise.experiments.esn.option_checks import explain_state_source, reject_generator_options
from hwnoise.experiments.esn.reservoirs import build_named_matrix, build_paper_reservoir
from hwnoise.experiments.esn.stored_reservoir import load_reservoir
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Input, Plan
from hwnoise.runfile.tables import Cell, LazyRows, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_REPEATS_FOR_SCATTER = 20
_MIN_RELATIVE_VARIANCE = 1e-13


def _has_geometric_growth(power: Array) -> bool:
    """Return whether the peak of each third of the steps exceeds ten times that of the previous third."""
    if len(power) < 30:
        return False
    first, second, last = (third.max() for third in np.array_split(power, 3))
    return bool(0 < 100 * first < 10 * second < last)


class _NoiseSettings(NoiseStudyOptions, total=False):
    reservoir: Annotated[Any, Field(None)]
    inputs: Annotated[Any, Field(None)]


def _select_source(device: Device, settings: _NoiseSettings) -> StateSource:
    reservoir = settings["reservoir"]
    if device.has_state_source:
        source, reason = device.state_source, explain_state_source(device.name)
        if reservoir is not None:
            raise InputError(f"reservoir must be None, because {reason}.")
        reject_generator_options(settings, PaperReservoirOptions, source.node_count, reason)
        return source
    if settings["inputs"] is None:
        zeta, edges, density = settings["zeta"], settings["edges"], settings["density"]
        w_res = build_named_matrix(
            settings["matrix"], settings["neurons"], zeta=zeta, edges=edges, density=density
        )
        reservoir = build_paper_reservoir(
            w_res, settings["gamma"], leak=settings["leak"], bias=settings["bias"]
        )
    elif reservoir is None:
        raise InputError(f"The setting reservoir is missing: {device.name} needs a hwnoise.Reservoir.")
    return NeuronRecurrence(device.neurons, validate_reservoir(reservoir))


class EsnNoise(Experiment):
    """The statistics of a reservoir's output over repeated runs, from `esn_noise` or `esn_noise_study`.

    Each array has one entry per step, or is [step, output] if the readout is a matrix. Values are in
    normalised units, or in those of the states if the device is a reservoir itself. Unfinished steps are NaN.

    Examples
    --------
    >>> import hwnoise as hw
    >>> run = hw.esn_noise_study(hw.open_device("linear", d_a=1e-3, seed=1), neurons=10, steps=50)
    >>> run.variance.shape, run.repeats
    ((50,), 1000)
    """

    kind = "esn_noise"
    settings_type = _NoiseSettings
    headline_metrics = ("mean_variance",)
    metric_units: ClassVar[Mapping[str, str]] = {"mean_variance": "normalised²"}
    comparison_method = NoiseComparison

    @classmethod
    def parse_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        parsed, explicit = super().parse_settings(settings), {"reservoir", "inputs"}
        if explicit & settings.keys():
            if unused := sorted(settings.keys() - explicit - NoiseOptions.__optional_keys__):
                raise InputError(f"{unused[0]} cannot be combined with an explicit reservoir and inputs.")
            if parsed["inputs"] is None:
                raise InputError("The setting inputs is missing.")
        return parsed

    @classmethod
    def build_plan(cls, device: Device, settings: _NoiseSettings) -> Plan:
        """Generate the reservoir and the inputs from the other settings, unless they are explicit."""
        source, inputs = _select_source(device, settings), settings["inputs"]
        if inputs is None:
            inputs = generate_study_input(settings["signal"], settings["steps"], settings["period"])
            minimum, maximum = np.array(
                resolve_input_range(settings["input_range"], source, source.input_count)
            )
            inputs = np.outer(inputs, (maximum - minimum) / 2) + (minimum + maximum) / 2
        series = (source.reservoir if isinstance(source, NeuronRecurrence) else source).validate_inputs(
            inputs
        )
        return build_ensemble_plan(source, series, settings["repeats"], settings["record_states"])

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        source: StateSource
        if "w_in" in log.record.arrays:
            source = NeuronRecurrence(device.neurons, reservoir := load_reservoir(log.record))
            readout = reservoir.w_out
        else:
            source, readout = device.state_source, log["w_out"]
        block_shape = log.settings["steps_per_block"], log.settings["repeats_per_sequence"]
        log_time_estimate(len(log.pending()) * source.estimate_duration(*block_shape))
        run_ensemble(source, readout, log)

    @cached_property
    def _moments(self) -> Moments:
        if not self.complete:
            return merge_sequences(self.record, self.record.done)
        mean, variance = (np.asarray(self.record.arrays[name]) for name in ("mean", "variance"))
        return Moments(np.broadcast_to(self.repeats, (len(mean), 1)[: mean.ndim]), mean, variance)

    @property
    def reservoir(self) -> Reservoir:
        """The network of the run. It is not available if the device is a reservoir itself."""
        if "w_in" not in self.record.arrays:
            raise AttributeError(
                f"This run used the state source of {self.record.device['name']}, not a Reservoir."
            )
        return load_reservoir(self.record)

    @property
    def inputs(self) -> Array:
        """The input series, as [step] or [step, input]."""
        series = self.record.arrays["inputs"]
        w_in = self.record.arrays.get("w_in")
        is_one_signal = series.shape[1] == 1 if w_in is None else w_in.ndim == 1
        return series[:, 0] if is_one_signal else series

    @property
    def repeats(self) -> int:
        """The number of runs with the same inputs."""
        return int(self.settings["repeats"])

    @property
    def mean(self) -> Array:
        """The mean of the output over the repeats."""
        return self._moments.mean

    @property
    def variance(self) -> Array:
        """The unbiased variance over repeats; NaN with a single repeat."""
        return self._moments.variance

    @property
    def snr(self) -> Array:
        """The magnitude of the mean divided by the standard deviation, which does not depend on units."""
        return compute_snr(self.mean, self.variance)

    @property
    def paper_snr(self) -> Array:
        """The mean divided by the variance, which is the ratio that Moskvitin and Semenova define."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(self.mean / self.variance)

    @property
    def mean_variance(self) -> float:
        """The variance averaged over the finished steps."""
        finished = self.variance[np.isfinite(self.variance)]
        return float(finished.mean()) if finished.size else np.nan

    @property
    def states(self) -> Array | None:
        """The states as [step, repeat, neuron]; None on an emulator without `record_states`."""
        return self.record.arrays.get("states")

    @property
    def saturated(self) -> int:
        """The number of drives that were clipped to the drive range."""
        return int(self.record.arrays["saturated"][...][self.record.done].sum())

    @property
    def flagged(self) -> int:
        """The number of clipped, overloaded or compliance-limited readings."""
        return int(self.record.arrays["flagged"][...][self.record.done].sum())

    def variance_interval(self) -> tuple[Array, Array]:
        """Return the lower and upper 95% bounds of `variance`, assuming Gaussian and independent repeats."""
        return compute_variance_bounds(self.variance, self._moments.repeats - 1)

    def mean_variance_interval(self) -> Interval:
        """Return `mean_variance` with its 95% interval, which allows for the correlation between steps."""
        dof = float(self._moments.repeats.flat[0] - 1)
        if self.complete and self.repeats >= _MIN_REPEATS_FOR_SCATTER:
            scatter = self.record.arrays["sequence_scatter"].sum()
            dof = 2 * self.record.arrays["sequence_squares"].sum() ** 2 / scatter if scatter else dof
        return Interval(self.mean_variance, *map(float, compute_variance_bounds(self.mean_variance, dof)))

    def compute_derived_arrays(self) -> dict[str, Input]:
        dims = ("step", "output")[: self.mean.ndim]
        labels = {"mean": "output mean", "variance": "output variance", "snr": "|mean| / sigma"}
        return {name: Input(getattr(self, name), dims, description=text) for name, text in labels.items()}

    @property
    def notes(self) -> list[str]:
        total = self.repeats * self.settings["steps"] * self.settings["neurons"]
        notes = super().notes + format_limit_notes(self.saturated, self.flagged, total)
        power = self.mean**2 + np.nan_to_num(self.variance)
        if _has_geometric_growth(power) and not _has_geometric_growth(self.inputs**2):
            notes.append("The output grows geometrically up to the last step: the reservoir may diverge.")
        elif 0 < self.mean_variance < _MIN_RELATIVE_VARIANCE * np.mean(power):
            notes.append("The variance is so small relative to the output that float32 rounding adds to it.")
        return notes

    def summary(self) -> dict[str, Any]:
        names = ("repeats", "mean_variance", "saturated", "flagged", "mean", "variance", "snr", "paper_snr")
        interval = self.mean_variance_interval()
        bounds = {"mean_variance_low": interval.low, "mean_variance_high": interval.high}
        return {name: getattr(self, name) for name in names} | bounds

    def tables(self) -> list[Table]:
        settings, variance = self.settings, self.variance.ravel()
        size = f"neurons, gamma {settings['gamma']:g}" if "gamma" in settings else "nodes, averaged"
        title = f"ESN noise: {settings['neurons']} {size}, "
        title += f"{settings['steps']:,} steps, {self.repeats:,} repeats"
        rows: list[tuple[str, Cell]] = [("variance, mean over steps", self.mean_variance_interval())]
        if (finished := np.flatnonzero(np.isfinite(variance))).size:
            low, high = (bound.ravel() for bound in self.variance_interval())
            last = finished[-1]
            rows.append(("variance at the last step", Interval(variance[last], low[last], high[last])))
            rows.append(("maximum variance", float(variance[finished].max())))
            rows.append(("SNR |mean| / sigma, median", float(np.median(self.snr.ravel()[finished]))))
        return [Table(title, ("quantity", "value"), rows)]

    def data_table(self) -> Table:
        arrays = (self.mean, self.variance, *self.variance_interval(), self.snr)

        def build_rows(indices: Array) -> Iterator[Sequence[Cell]]:
            columns = (*np.divmod(indices, self.mean[0].size), *(array.flat[indices] for array in arrays))
            return zip(*(column.tolist() for column in columns), strict=True)

        names = ("step", "output", "mean", "variance", "variance_low", "variance_high", "snr")
        return Table("ESN noise", names, LazyRows(self.mean.size, build_rows))

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import plot_line_with_band, set_integer_ticks, styled_axes

        ax = styled_axes(ax)
        steps = np.arange(self.settings["steps"])
        curves = [array.reshape(len(steps), -1).T for array in (self.variance, *self.variance_interval())]
        for output, curve in enumerate(zip(*curves, strict=True)):
            label = self.origin if len(curves[0]) == 1 else f"output {output} ({self.origin})"
            plot_line_with_band(ax, steps, *curve, label=label, index=len(ax.lines))
        unit = "normalised" if "gamma" in self.settings else "state"
        ax.set(xlabel="step", ylabel=f"output variance ({unit} units²)")
        set_integer_ticks(ax.xaxis)
        ax.ticklabel_format(axis="y", scilimits=(-2, 3))
        ax.legend(frameon=False)
        return ax


def generate_study_input(signal: str, steps: int, period: float = 100.0) -> Array:
    """Return sin(2 pi t / period) from t = 0, or a fixed random series, uniform on [-1, 1]."""
    steps = validate_integer("steps", steps, maximum=MAX_STEPS)
    if signal == "random":
        return generator(derive_key(0, "study input")).uniform(-1, 1, steps)
    if signal != "sine":
        raise build_unknown_name_error("signal", signal, ("sine", "random"))
    if not validate_real("period", period) > 0:
        raise InputError(f"period must be positive, not {period}.")
    return np.sin(2 * np.pi * np.arange(steps) / period)


@expand_keywords()
def esn_noise(
    device: Device,
    reservoir: Reservoir | None,
    inputs: ArrayLike,
    *,
    out: OutPath = None,
    **options: Unpack[NoiseOptions],
) -> EsnNoise:
    """Apply the same inputs to a reservoir many times, and measure the noise of its output at each step.

    Parameters
    ----------
    device : Device
        A device with neurons, or one that is a reservoir itself, such as a delay loop.
    reservoir : Reservoir or None
        The network around the device's neurons. Pass None for a device that is a reservoir itself; the output
        is then the mean of its nodes.
    inputs : array_like
        The input series as [step] or [step, input], in the device's input units. It is not rescaled.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `repeats` and `record_states`. `help(esn_noise)` describes each.

    Returns
    -------
    EsnNoise
        The `mean`, `variance` and `snr` of the output at each step.

    Raises
    ------
    InputError
        If an option is invalid, or `inputs` does not fit the reservoir.
    DivergenceError
        If the reservoir's state grows without bound.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> device = hw.open_device("linear", d_a=1e-3, seed=1)
    >>> reservoir = hw.Reservoir(w_in=np.ones(10), w_res=hw.ring_matrix(10), gamma=0.0)
    >>> run = hw.esn_noise(device, reservoir, np.sin(np.arange(50)))
    >>> round(run.mean_variance, 5)  # D_A / N
    0.0001
    """
    return EsnNoise.start(device, {"reservoir": reservoir, "inputs": inputs, **options}, out)


@expand_keywords()
def esn_noise_study(device: Device, *, out: OutPath = None, **options: Unpack[NoiseStudyOptions]) -> EsnNoise:
    """Measure how noise accumulates in a standard reservoir, which is identical on every device.

    This is `esn_noise` with the network of Moskvitin and Semenova: every input weight is 1, and the output is
    the mean of the neurons. The options that describe the network do not apply to a device that is a
    reservoir itself.

    Parameters
    ----------
    device : Device
        A device with neurons, or one that is a reservoir itself, such as a delay loop.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `repeats`, `record_states`, `neurons`, `gamma`, `matrix`, `zeta`, `edges`, `density`,
        `leak`, `bias`, `steps`, `signal`, `period` and `input_range`. `help(esn_noise_study)` describes each.

    Returns
    -------
    EsnNoise
        The `mean`, `variance` and `snr` of the output at each step.

    Raises
    ------
    InputError
        If an option is invalid, or does not apply to the device or to the matrix.
    DivergenceError
        If the reservoir's state grows without bound.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("linear", d_a=1e-3, seed=1)
    >>> run = hw.esn_noise_study(device, neurons=10, gamma=0.7, steps=100)
    >>> round(run.mean_variance, 4)  # D_A / N / (1 - gamma**2)
    0.0002
    """
    return EsnNoise.start(device, options, out)
