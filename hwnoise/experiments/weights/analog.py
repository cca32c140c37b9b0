"""Analog inference: the score against time with all layers in hardware, converters and noise included."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, SkipValidation

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.settings import Positive
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.device.device import Device
from hwnoise.device.layer_noise import get_neuron_noise
from hwnoise.device.mapping.converters import ConverterOptions
from hwnoise.device.mapping.stored_tiles import SliceState
from hwnoise.device.programmed_matrix import resolve_device_converters
from hwnoise.device.synapses import Synapses, validate_time
from hwnoise.experiments.weights.analog_comparison import AnalogComparison
from hwnoise.experiments.weights.run_inputs import (
    LayersArgument,
    MetricOptions,
    ModelSettings,
    build_evaluator,
    build_run_plan,
    describe_metric,
    get_array_names,
    get_evaluator,
)
from hwnoise.experiments.weights.scored_run import ScoredRun, log_clean_score
from hwnoise.experiments.weights.trials import MAX_TRIALS, compute_trial_interval, validate_non_negative_list
from hwnoise.inference.batches import convert_to_array
from hwnoise.inference.evaluator import Evaluator
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_TIMES = (0.0, 60.0, 3600.0, 86_400.0, 30 * 86_400.0, 365 * 86_400.0)
_Array = SkipValidation[ArrayLike | None]


class HardwareOptions(ConverterOptions, MetricOptions, total=False):
    trials: Annotated[int, Field(5)]
    """The number of independent programmings of the model."""
    layers: Annotated[LayersArgument, Field(None)]
    """The layers to run on the device, by name or by index. The default is all."""
    calibration_images: Annotated[_Array, Field(None)]
    """The inputs on which `adc_bound="calibrate"` selects each layer's bound. The default is up to 256 of
    `inputs`."""
    neurons: Annotated[SkipValidation[Device | None], Field(None)]
    """The preset or twin whose D_A, D_S and D_M are added to the layers' outputs. The default is `device`,
    if it has neurons with a known model."""
    noisy_layers: Annotated[LayersArgument, Field(None)]
    """The layers whose outputs get neuron noise. The default is `layers`."""
    neuron_scale: Annotated[Positive, Field(1.0)]
    """The value of a layer's output that corresponds to a normalised neuron output of 1."""


class AnalogOptions(HardwareOptions, total=False):
    times: Annotated[_Array, Field(None)]
    """The times since programming at which the model is scored, in seconds. The default is 0, a minute, an
    hour, a day, 30 days and a year for emulated cells, as far as their model reaches, and otherwise 0."""
    measure_error: Annotated[bool, Field(False)]
    """Whether to measure the root-mean-square error of the model's outputs too."""


class _AnalogSettings(AnalogOptions, ModelSettings):
    pass


@expand_keywords()
def analog_inference(
    device: Device,
    model: Any,
    inputs: Any = None,
    targets: Any = None,
    *,
    out: OutPath = None,
    **options: Unpack[AnalogOptions],
) -> AnalogInference:
    """Score a trained model with its layers on analog hardware, against the time since programming.

    Each tile's inputs are scaled to the range -1 to 1 and pass through the converters. If the device has both
    a crossbar and synapses, the crossbar is used. The manual's page "Inputs and metrics" describes the forms
    of the data.

    Parameters
    ----------
    device : Device
        A preset, a twin or a bench, with synapses, a crossbar or neurons.
    model : str, path-like, onnx.ModelProto or torch.nn.Module
        The trained network. It is not changed.
    inputs : array_like, tuple, dict or DataLoader, optional
        The model's arguments, with the samples along the first axis. It is required, unless you pass it as
        `images`.
    targets : array_like, optional
        The class index or the expected output of each sample, unless `inputs` holds them.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `dac_bits`, `input_slices`, `adc_bits`, `adc_bound`, `output_noise`, `bound_management`,
        `metric`, `higher_is_better`, `ignore_index`, `batch_size`, `images`, `labels`, `trials`, `layers`,
        `calibration_images`, `neurons`, `noisy_layers`, `neuron_scale`, `times` and `measure_error`.
        `help(analog_inference)` describes each.

    Returns
    -------
    AnalogInference
        The `scores` as [time, trial], and the `clean_score` of the exact model.

    Raises
    ------
    InputError
        If an option is invalid, the inputs do not fit the model, or the metric returns NaN.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> device = hw.open_device("pcm", seed=1)
    >>> run = hw.analog_inference(device, hw.bundled_lenet(), images, labels, times=[0, 86_400], trials=3)
    >>> run.scores.shape, bool(run.scores.min() > 0.8)
    ((2, 3), True)
    """
    return AnalogInference.start(
        device, {"model": model, "inputs": inputs, "targets": targets, **options}, out
    )


def _build_plan(device: Device, options: _AnalogSettings) -> Plan:
    neurons, noisy_layers = options["neurons"], options["noisy_layers"]
    if not isinstance(neurons, Device | None):
        raise InputError(f"neurons must be a device from open_device, not {neurons!r}.")
    if neurons is not None:
        _ = neurons.neurons  # raises if the device has none
    converters = resolve_device_converters(device, options) | {"neuron_scale": options["neuron_scale"]}
    trials = validate_integer("trials", options["trials"], 1, MAX_TRIALS)
    synapses = get_matrix_store(device)
    times = _resolve_times(options["times"], synapses)
    requires_noise = neurons is not None or noisy_layers is not None or options["neuron_scale"] != 1
    noise, neuron_note = get_neuron_noise(neurons or device, requires_noise)
    evaluator = build_evaluator(options)
    model = evaluator.model
    analog = model.choose_layers(options["layers"])
    noisy_selection = analog if noisy_layers is None else noisy_layers
    noisy = model.choose_layers(noisy_selection) if noise else []
    indices = sorted({*analog, *noisy})
    settings = {"trials": trials, **converters, "neuron_noise": noise, "neuron_note": neuron_note}
    inputs = {
        "time": Input(times, ("time",), "s", "Since programming"),
        "is_analog": Input(np.isin(indices, analog), ("layer",), description="Whether the layer is on tiles"),
        "has_neuron_noise": Input(np.isin(indices, noisy), ("layer",)),
    }
    shape, dims = (len(indices), len(times), trials), ("layer", "time", "trial")
    outputs = {
        get_array_names(describe_metric(evaluator))[0]: Output(shape[1:], dims[1:]),
        "clipped": Output(shape, dims, description="Fraction of ADC readings"),
        "tiles": Output(shape[:1], dims[:1], "int64", description="Along the inputs times along the outputs"),
        "pulse_count": Output(shape[::2], dims[::2], description="Write pulses; NaN if not counted"),
    }
    if options["measure_error"]:
        outputs["output_error"] = Output(
            shape[1:], dims[1:], description="Rms, over the exact outputs' spread"
        )
    if converters["adc_bound"] == "calibrate":
        outputs["adc_bound"] = Output(shape[::2], dims[::2], description="Calibrated, in full-scale cells")
    if options["calibration_images"] is not None:
        inputs["calibration_images"] = _validate_calibration_images(options, evaluator)
    block_count = len(times) * trials
    if synapses and not synapses.repeatable and device.crossbar is None:
        weight_count = sum(model.layers[index].weight_count for index in indices)
        outputs["stored"] = Output(
            (trials, len(SliceState._fields) * synapses.slice_count, len(times), weight_count),
            ("trial", "quantity", "time", "weight"),
            "float32",
            description="Each slice's value, read variance, full scale and offset, for all layers' weights",
        )
        block_count += trials * len(indices)
    return build_run_plan(evaluator, indices, Plan(settings, inputs, outputs, block_count))


def get_matrix_store(device: Device) -> Synapses | None:
    """Return what holds the analog layers; None if `device` has only neurons, so that weights stay exact."""
    return device.matrix_store if device.has_matrix_store else None


def _validate_calibration_images(options: _AnalogSettings, evaluator: Evaluator) -> Input:
    if options["adc_bound"] != "calibrate":
        raise InputError(
            f'calibration_images applies only with adc_bound="calibrate", not {options["adc_bound"]!r}.'
        )
    if len(inputs := evaluator.first_batch.inputs) > 1:
        raise InputError(f"calibration_images requires a model with one input, not {len(inputs)}; omit it.")
    example = next(iter(inputs.values()))
    images, shape = convert_to_array("calibration_images", options["calibration_images"]), example.shape
    images = validate_array("calibration_images", images, example.dtype)
    if images.shape[1:] != shape[1:]:
        raise InputError(f"Each of calibration_images must have shape {shape[1:]}, not {images.shape[1:]}.")
    return Input(
        images, ("calibration_image", *(f"calibration_axis_{axis}" for axis in range(1, images.ndim)))
    )


def _resolve_times(times: ArrayLike | None, synapses: Synapses | None) -> Array:
    max_time = synapses.max_time if synapses else math.inf
    if times is None:
        has_drift_model = synapses is not None and synapses.cells is not None and synapses.repeatable
        return np.array([time for time in DEFAULT_TIMES if time <= max_time] if has_drift_model else [0.0])
    seconds = validate_non_negative_list("times", times)
    validate_time(seconds.max(), max_time)
    return seconds


class AnalogInference(ScoredRun):
    """The scores of a model on analog hardware, from `analog_inference`. `scores` is [time, trial].

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> run = hw.analog_inference(hw.open_device("rram"), hw.bundled_lenet(), images, labels, times=[0, 60])
    >>> run.times, run.interval().value.shape
    (array([ 0., 60.]), (2,))
    """

    kind = "analog_inference"
    comparison_method = AnalogComparison
    settings_type = _AnalogSettings
    device_valued_settings = ("neurons",)

    @classmethod
    def build_plan(cls, device: Device, settings: _AnalogSettings) -> Plan:
        return _build_plan(device, settings)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        from hwnoise.experiments.weights.hardware import Hardware  # imports Numba

        evaluator, score_name = get_evaluator(log), get_array_names(log.settings)[0]
        hardware = Hardware(get_matrix_store(device), log, evaluator)
        log_clean_score(log, evaluator)
        log.write("tiles", slice(None), hardware.count_tiles())
        blocks = 1 + np.arange(log[score_name].size).reshape(log[score_name].shape)
        pending = ~log.record.done[blocks]
        trials = np.flatnonzero(pending.any(axis=0)).tolist()
        hardware.log_write_estimate(trials)
        measures_error = "output_error" in log.record.arrays
        for trial in trials:
            layers = hardware.program_layers(trial)
            for step in np.flatnonzero(pending[:, trial]).tolist():
                score, clipped, error = hardware.score_layers(
                    layers, trial, step, measures_error=measures_error
                )
                if measures_error:
                    log.write("output_error", (step, trial), error)
                log.write(score_name, (step, trial), score)
                log.write("clipped", (slice(None), step, trial), list(clipped.values()))
                hardware.log_programming(layers, trial)
                log.finish(int(blocks[step, trial]))
            del layers  # otherwise two trials' cells would be in memory at once

    @property
    def times(self) -> Array:
        """The times since programming at which the model was scored, in seconds."""
        return self.record.arrays["time"]

    @property
    def output_error(self) -> Array:
        """The outputs' rms error over the exact outputs' standard deviation, as [time, trial]."""
        if "output_error" not in self.record.arrays:
            raise AttributeError("output_error requires a run with measure_error=True.")
        return self._mask_pending("output_error")

    @property
    def clipped(self) -> Array:
        """The fraction of each layer's readings beyond the ADC bound, as [layer, time, trial]."""
        return self._mask_pending("clipped")

    @property
    def tiles(self) -> Array:
        """The number of tiles of each layer: those along its inputs times those along its outputs."""
        return self.record.arrays["tiles"]

    def _get_programming_values(self, name: str) -> Array:
        return self.record.arrays.get(name, np.full(self.record.arrays["clipped"].shape[::2], np.nan))

    @property
    def pulse_counts(self) -> Array:
        """The write pulses of each [layer, trial]; NaN if the device does not count them."""
        return self._get_programming_values("pulse_count")

    @property
    def adc_bounds(self) -> Array:
        """The bound of each [layer, trial] in full-scale cells; NaN unless `adc_bound="calibrate"`."""
        return self._get_programming_values("adc_bound")

    def _collect_programming_metrics(self) -> dict[str, Array]:
        metrics = {"pulse_counts": self.pulse_counts, "adc_bounds": self.adc_bounds}
        return {name: values for name, values in metrics.items() if np.isfinite(values).any()}

    @property
    def notes(self) -> list[str]:
        return super().notes + ([note] if (note := self.settings["neuron_note"]) else [])

    def summary(self) -> dict[str, Any]:
        return {
            "layers": self.layers,
            "times": self.times,
            **self._summarize_scores(),
            "interval": self.interval()._asdict(),
            **({"output_error": self.output_error} if "output_error" in self.record.arrays else {}),
            "tiles": self.tiles,
            "clipped": self.clipped,
            **self._collect_programming_metrics(),
            **self.coverage.build_summary(),
        }

    def tables(self) -> list[Table]:
        arrays, noise = self.record.arrays, self.settings["neuron_noise"]
        terms = ", ".join(f"{name.upper()} {value:.3g}" for name, value in noise.items() if value)
        clipped = compute_trial_interval(self.clipped.reshape(len(self.layers), -1)).value
        points = [[f"{time:,.10g}"] for time in self.times]
        rows: list[list[Any]] = [
            [
                name,
                int(self.tiles[index]) if arrays["is_analog"][index] else "digital",
                float(clipped[index]),
                terms if arrays["has_neuron_noise"][index] else None,
            ]
            for index, name in enumerate(self.layers)
        ]
        columns = ["layer", "tiles", "clipped fraction", "neuron noise"]
        for name, values in self._collect_programming_metrics().items():
            columns.append({"pulse_counts": "mean write pulses", "adc_bounds": "mean ADC bound"}[name])
            for row, mean in zip(rows, compute_trial_interval(values).value.tolist(), strict=True):
                row.append(None if math.isnan(mean) else mean)
        layer_table = Table("Layers", columns, rows)
        return [self._build_score_table(["time (s)"], points, self.scores), layer_table]

    def data_table(self) -> Table:
        scores = self.scores
        rows: list[list[Any]] = [
            [float(self.times[step]), trial, float(scores[step, trial])]
            for step, trial in np.argwhere(~np.isnan(scores)).tolist()
        ]
        return Table(self._metric_title, ["time", "trial", self.metric], rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import plot_line_with_band, styled_axes

        ax, order = styled_axes(ax), np.argsort(self.times)
        ax.set_xscale("symlog", linthresh=1)
        band = [limit[order] for limit in self.interval()]
        plot_line_with_band(ax, self.times[order], *band, label="mean of trials")
        ax.plot(self.times, self.scores, ".", color="0.3", markersize=3)
        self._format_score_axis(ax)
        ax.set_xlabel("time since programming (s)")
        ax.legend(frameon=False)
        return ax
