"""The weight sweep: the score with a device's errors, scaled by a factor, applied to one layer at a time."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_integer
from hwnoise.device.device import Device
from hwnoise.device.synapses import validate_time
from hwnoise.experiments.weights.comparison import WeightComparison
from hwnoise.experiments.weights.run_inputs import (
    ModelSettings,
    build_evaluator,
    build_run_plan,
    describe_metric,
    get_array_names,
    is_accuracy,
    restore_model,
)
from hwnoise.experiments.weights.scored_run import ScoredRun, validate_loss
from hwnoise.experiments.weights.sweep_execution import Draw, compute_rms, execute_sweep
from hwnoise.experiments.weights.sweep_options import WeightSweepOptions
from hwnoise.experiments.weights.trials import (
    MAX_TRIALS,
    UNBOUNDED,
    compute_trial_interval,
    validate_non_negative_list,
)
from hwnoise.inference.model import WeightLayer, is_torch_module
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_FACTOR = 1e6
_MAX_LOGGED_ERRORS = 2**23
"""An emulator's errors are logged up to this count, and otherwise redrawn on demand."""
_TABLE_FACTOR_COUNT = 6
_MAX_PLOTTED_LAYERS = 12
_DIRECTION_WORDS = {True: ("lowers", "lowest"), False: ("raises", "highest"), None: ("changes", "farthest")}


class _WeightSweepSettings(WeightSweepOptions, ModelSettings):
    pass


@expand_keywords()
def weight_sweep(
    device: Device,
    model: Any,
    inputs: Any = None,
    targets: Any = None,
    *,
    out: OutPath = None,
    **options: Unpack[WeightSweepOptions],
) -> WeightSweep:
    """Find how sensitive each layer of a trained model is to a device's weight errors.

    One layer at a time, the weights W are programmed and replaced by W + factor (stored - W). The manual's
    page "Inputs and metrics" describes the forms of the data.

    Parameters
    ----------
    device : Device
        A preset, a twin or a bench that stores weights.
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
        The keywords `metric`, `higher_is_better`, `ignore_index`, `batch_size`, `images`, `labels`,
        `factors`, `trials`, `layers`, `fresh_draws`, `time` and `loss`. `help(weight_sweep)` describes each.

    Returns
    -------
    WeightSweep
        The `scores` as [layer, factor, trial]. Its `ranking` lists the most sensitive layer first.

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
    >>> run = hw.weight_sweep(device, hw.bundled_lenet(), images, labels, layers=[0, 1], factors=[1, 4, 16])
    >>> run.scores.shape
    (2, 3, 5)
    """
    return WeightSweep.start(device, {"model": model, "inputs": inputs, "targets": targets, **options}, out)


def _normalise_index(name: str, index: int, length: int) -> int:
    return validate_integer(f"The {name} index", index, -length, length - 1) % length


class WeightSweep(ScoredRun):
    """The scores of a model with one layer perturbed at a time, from `weight_sweep`.

    `scores` is [layer, factor, trial].

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> device = hw.open_device("pcm")
    >>> run = hw.weight_sweep(device, hw.bundled_lenet(), images, labels, layers=0, factors=[0])
    >>> run.ranking()
    [('layer1', None)]
    """

    kind = "weight_sweep"
    settings_type = _WeightSweepSettings
    comparison_method = WeightComparison
    _module: Any = None

    @classmethod
    def build_plan(cls, device: Device, settings: _WeightSweepSettings) -> Plan:
        synapses, factors = device.synapses, validate_non_negative_list("factors", settings["factors"])
        if factors.max() > _MAX_FACTOR:
            raise InputError(f"factors must be at most {_MAX_FACTOR:g}, not {factors.max():g}.")
        logged_settings: dict[str, Any] = {
            "trials": (trial_count := validate_integer("trials", settings["trials"], 1, MAX_TRIALS)),
            "fresh_draws": settings["fresh_draws"],
            "time": validate_time(settings["time"], synapses.max_time),
        }
        evaluator = build_evaluator(settings)
        model, metric = evaluator.model, describe_metric(evaluator)
        logged_settings["loss"] = validate_loss(settings["loss"], metric)
        positions = model.choose_layers(settings["layers"])
        draw_shape = (len(positions), len(factors) if settings["fresh_draws"] else 1, trial_count)
        sizes = [model.layers[position].weight_count for position in positions]
        inputs = {
            "factor": Input(factors, ("factor",), description="1 is the device's unscaled error"),
            "layer_weights": Input(np.array(sizes), ("layer",), description="The layer's weight count"),
        }
        outputs = {
            get_array_names(metric)[0]: Output(
                (len(positions), len(factors), trial_count), ("layer", "factor", "trial")
            ),
            "rms_error": Output(draw_shape, ("layer", "draw", "trial"), description="Of stored - W"),
        }
        error_shape = (*draw_shape[1:], sum(sizes))
        if math.prod(error_shape) <= _MAX_LOGGED_ERRORS or not (synapses.repeatable and device.recipe):
            dims, description = ("draw", "trial", "weight"), "stored - W as [output, input], layer by layer"
            outputs["weight_error"] = Output(error_shape, dims, "float32", description=description)
        return build_run_plan(
            evaluator, positions, Plan(logged_settings, inputs, outputs, 2 * math.prod(draw_shape))
        )

    @classmethod
    def start(cls, device: Device, settings: Mapping[str, Any], out: OutPath = None) -> Self:
        sweep = super().start(device, settings, out)
        if "weight_error" not in sweep.record.arrays:
            sweep.reopen = lambda: device
        if is_torch_module(settings["model"]):
            sweep._module = settings["model"]
        return sweep

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        execute_sweep(device.synapses, log)

    def _mask_pending(self, name: str) -> Array:
        is_programmed, is_scored = self.record.done[1:].reshape(2, *self.record.arrays["rms_error"].shape)
        return np.where(is_programmed if name == "rms_error" else is_scored, self.record.arrays[name], np.nan)

    @property
    def factors(self) -> Array:
        """The multiples of the weight error that were applied."""
        return self.record.arrays["factor"]

    @property
    def rms_error(self) -> Array:
        """The root mean square of stored - W, as [layer, draw, trial].

        There is one draw, or with `fresh_draws` one per factor.
        """
        return self._mask_pending("rms_error")

    def _compute_mean_losses(self) -> Array:
        return compute_trial_interval(self.compute_losses(self.scores), UNBOUNDED).value

    def critical_factors(self, loss: float | None = None) -> Array:
        """Return the factor at which each layer's mean score is first worse by `loss`.

        Parameters
        ----------
        loss : float, optional
            The loss of score, in the metric's units. The default is that of the run.

        Returns
        -------
        numpy.ndarray
            One interpolated factor per layer, or NaN if the loss is not reached.
        """
        threshold = self._resolve_loss(loss) * (
            1 - 1e-12
        )  # an accuracy can equal the threshold but for rounding
        order, critical = np.argsort(self.factors), np.full(len(self.layers), np.nan)
        for row, curve in enumerate(self._compute_mean_losses()[:, order]):
            valid = ~np.isnan(curve)
            factors, losses = np.r_[0, self.factors[order][valid]], np.r_[0, curve[valid]]
            if first := int(np.argmax(losses >= threshold)):
                critical[row] = np.interp(
                    threshold, losses[first - 1 : first + 1], factors[first - 1 : first + 1]
                )
        return critical

    def ranking(self, loss: float | None = None) -> list[tuple[str, float | None]]:
        """Return the layers in the order of their sensitivity, the most sensitive first.

        Parameters
        ----------
        loss : float, optional
            The loss of score, in the metric's units. The default is that of the run.

        Returns
        -------
        list of tuple
            Each layer's name with its critical factor, which is None if the loss is not reached.
        """
        critical = self.critical_factors(loss)
        order = np.lexsort((-self._compute_mean_losses().max(axis=1), critical))
        return [(self.layers[i], None if np.isnan(critical[i]) else float(critical[i])) for i in order]

    def perturbed_model(self, layer: int | str, factor: int, trial: int, *, model: Any = None) -> Any:
        """Return a copy of the model whose score is `scores[layer, factor, trial]`.

        Parameters
        ----------
        layer : int or str
            The layer's index in `layers`, or its name.
        factor : int
            The index into `factors`.
        trial : int
            The index of the trial.
        model : torch.nn.Module, optional
            The run's module. It is needed only for a run of a module that was loaded from its file.

        Returns
        -------
        onnx.ModelProto or torch.nn.Module
            The model with that layer's perturbed weights.

        Raises
        ------
        InputError
            If an index is out of range, or the run stopped before that trial.
        """
        restored_model = restore_model(self.record, self._module if model is None else model)
        positions = self.record.arrays["layer_position"].tolist()
        if isinstance(layer, str):
            rows = [
                positions.index(index) for index in restored_model.choose_layers(layer) if index in positions
            ]
            if len(rows) != 1:
                raise build_unknown_name_error("layer", layer, self.layers)
        row = rows[0] if isinstance(layer, str) else _normalise_index("layer", layer, len(positions))
        factor = _normalise_index("factor", factor, len(self.factors))
        trial = _normalise_index("trial", trial, self.settings["trials"])
        draw = Draw(self.record, row, factor if self.settings["fresh_draws"] else 0, trial)
        selected = restored_model.layers[draw.position]
        if not self.record.done[draw.program_block]:
            raise InputError(f"This run stopped before trial {trial} of {selected.name} was programmed.")
        if (error := draw.read_logged_error(selected)) is None:
            error = self._redraw_error(draw, selected)
        return restored_model.replace_matrix(draw.position, selected.matrix + self.factors[factor] * error)

    def _redraw_error(self, draw: Draw, layer: WeightLayer) -> Array:
        cause, versions = "weight_error was too large to log", self.record.versions
        if self.reopen is None:
            raise InputError(f"{cause}; open the run file with load_run to redraw it.")
        _, error = draw.program_layer(self.reopen().synapses, layer)
        if not math.isclose(compute_rms(error), self.rms_error[draw.index], rel_tol=1e-6):
            required = f"hwnoise {versions['hwnoise']} with NumPy {versions['numpy']}"
            raise InputError(f"{cause}, and this installation draws different values; use {required}.")
        return error

    def summary(self) -> dict[str, Any]:
        return {
            "layers": self.layers,
            "factors": self.factors,
            **self._summarize_scores(),
            "interval": self.interval()._asdict(),
            "rms_error": self.rms_error,
            "loss": self._resolve_loss(),
            "critical_factors": self.critical_factors(),
            "ranking": self.ranking(),
            **self.coverage.build_summary(),
        }

    def compute_derived_arrays(self) -> dict[str, Input]:
        return {
            **super().compute_derived_arrays(),
            "critical_factors": Input(self.critical_factors(), ("layer",), description="At a drop of loss"),
        }

    def tables(self) -> list[Table]:
        order = np.argsort(self.factors)
        if len(order) > 2 * _TABLE_FACTOR_COUNT:
            order = order[np.unique(np.geomspace(1, len(order), _TABLE_FACTOR_COUNT).round().astype(int)) - 1]
        points = [[name, factor] for name in self.layers for factor in self.factors[order].tolist()]
        scores = self.scores[:, order].reshape(len(points), -1)
        return [
            self._build_score_table(["layer", "factor"], points, scores),
            self._build_ranking_table(),
        ]

    def _build_ranking_table(self) -> Table:
        means, losses = self.interval().value, self._compute_mean_losses()
        worst = means[np.arange(len(means)), np.where(np.isnan(losses), -np.inf, losses).argmax(axis=1)]
        verb, adjective = _DIRECTION_WORDS[self.higher_is_better]
        criterion = f"{verb} {self.metric} by {self._resolve_loss():.3g}"
        sizes = self.record.arrays["layer_weights"].tolist()
        errors = compute_trial_interval(self.rms_error.reshape(len(sizes), -1)).value
        cells = {name: [worst[row], sizes[row], errors[row]] for row, name in enumerate(self.layers)}
        return Table(
            f"Layers by the factor that {criterion}, most sensitive first",
            ["layer", "factor", f"{adjective} {self.metric}", "weights", "rms error"],
            [[name, "not reached" if f is None else f, *cells[name]] for name, f in self.ranking()],
        )

    def data_table(self) -> Table:
        scores, names = self.scores, self.layers
        rows: list[list[Any]] = [
            [names[layer], float(self.factors[factor]), trial, float(scores[layer, factor, trial])]
            for layer, factor, trial in np.argwhere(~np.isnan(scores)).tolist()
        ]
        return Table(self._metric_title, ["layer", "factor", "trial", self.metric], rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each layer's score against the factor. Of many, the most sensitive are labelled.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.plotting.labels import format_quantity
        from hwnoise.plotting.layout import add_legend_outside
        from hwnoise.plotting.style import plot_line_with_band, styled_axes

        ax, order, band, names = styled_axes(ax), np.argsort(self.factors), self.interval(), self.layers
        rows = list(range(len(names)))
        if len(rows) > _MAX_PLOTTED_LAYERS:
            ranked = [names.index(name) for name, _ in self.ranking()]
            rows, others = ranked[: _MAX_PLOTTED_LAYERS // 2], ranked[_MAX_PLOTTED_LAYERS // 2 :]
            lines = ax.plot(
                self.factors[order], band.value[others][:, order].T, ".-", color="0.8", linewidth=0.8
            )
            lines[0].set_label(f"{len(others)} other layers")
        for index, row in enumerate(rows):
            curves = (values[row, order] for values in band)
            plot_line_with_band(ax, self.factors[order], *curves, label=names[row], index=index)
        self._format_score_axis(ax)
        ax.set_xlabel(format_quantity("factor"))
        if is_accuracy(self.settings):
            ax.set_ylim(-0.02, 1.02)
        add_legend_outside(ax, fontsize="small" if len(names) > 10 else None)
        return ax
