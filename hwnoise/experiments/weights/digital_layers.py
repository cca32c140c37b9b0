"""Chooses the layers to keep digital, so that analog inference loses no more than a given score."""

import itertools
import math
from collections.abc import Callable, Sequence
from copy import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
from pydantic import Field

from hwnoise.core.intervals import Interval
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.experiments.weights.analog import get_matrix_store
from hwnoise.experiments.weights.budget import BudgetOptions, build_single_time_plan
from hwnoise.experiments.weights.run_inputs import ModelSettings, get_array_names, get_evaluator
from hwnoise.experiments.weights.scored_run import ScoredRun, log_clean_score, validate_loss
from hwnoise.experiments.weights.trials import compute_trial_interval
from hwnoise.inference.coverage import WeightCoverage
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAST_STEP = -1
"""The step that scores the selection on programmings that the search has not seen."""


class SelectionOptions(BudgetOptions, total=False):
    loss: Annotated[float | None, Field(None)]
    """The acceptable loss of score in each trial, in the metric's units. The default is 0.05 for accuracy,
    and otherwise 5% of the clean score."""


class _SelectionSettings(SelectionOptions, ModelSettings):
    pass


@expand_keywords()
def select_digital_layers(
    device: Device,
    model: Any,
    inputs: Any = None,
    targets: Any = None,
    *,
    out: OutPath = None,
    **options: Unpack[SelectionOptions],
) -> LayerSelection:
    """Choose few layers to keep digital, so that the score with all others analog is within `loss`.

    Parameters
    ----------
    device : Device
        A preset or a twin.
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
        `calibration_images`, `neurons`, `noisy_layers`, `neuron_scale`, `time` and `loss`.
        `help(select_digital_layers)` describes each.

    Returns
    -------
    LayerSelection
        The names of the `digital_layers` and the `analog_layers`. Its `score` is measured on programmings
        that the search did not use.

    Raises
    ------
    InputError
        If `device` is a bench, or an argument is invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> device = hw.open_device("generic", weight_bits=2, seed=1)
    >>> selection = hw.select_digital_layers(device, hw.bundled_lenet(), images, labels, loss=0.02, trials=2)
    >>> selection.clean_score - selection.score.value < 0.021
    True
    """
    return LayerSelection.start(
        device, {"model": model, "inputs": inputs, "targets": targets, **options}, out
    )


def search_digital_layers(
    sizes: Sequence[int], is_acceptable: Callable[[set[int]], bool], measure_error: Callable[[int], float]
) -> set[int]:
    """Return a set of layers that `is_acceptable` as the digital ones, in at most `count_steps` calls.

    The layers are ranked by the output error that each causes alone, and bisection finds the shortest
    acceptable prefix. Each of its layers, the largest first, is then dropped if the rest remains acceptable.
    """
    if is_acceptable(set()):
        return set()
    errors = [measure_error(index) for index in range(len(sizes))]
    ranked, low, high = sorted(range(len(sizes)), key=lambda index: -errors[index]), 0, len(sizes)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_acceptable(set(ranked[:middle])) else (middle, high)
    digital = set(ranked[:high])
    for index in sorted(ranked[:high], key=lambda index: (-sizes[index], errors[index])):
        if len(digital) > 1 and is_acceptable(digital - {index}):
            digital.remove(index)
    return digital


def count_steps(layer_count: int) -> int:
    return 1 + 2 * layer_count + math.ceil(math.log2(layer_count))


class LayerSelection(ScoredRun):
    """The layers to keep digital, from `select_digital_layers`.

    Each step of the search scores one choice of layers. `scores` is [step, trial], with NaN for unused steps.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> selection = hw.select_digital_layers(hw.open_device("generic"), hw.bundled_lenet(), images, labels)
    >>> selection.digital_layers, selection.analog_fraction
    ([], 1.0)
    """

    kind = "select_digital_layers"
    settings_type = _SelectionSettings
    headline_metrics = ("analog_fraction", "score")
    device_valued_settings = ("neurons",)

    @classmethod
    def build_plan(cls, device: Device, settings: _SelectionSettings) -> Plan:
        plan = build_single_time_plan(device, settings, "A selection of digital layers")
        positions, layers = plan.inputs["layer_position"].values, plan.attachments["evaluator"].model.layers
        sizes = np.array([layers[position].weight_count for position in positions])
        shape, dims = (count_steps(len(sizes)) + 1, plan.settings["trials"]), ("step", "trial")
        outputs = {
            get_array_names(plan.settings)[0]: Output(shape, dims),
            "output_error": Output(shape[:1], dims[:1], description="Rms, relative to the outputs' spread"),
            "is_digital": Output((shape[0], len(sizes)), ("step", "layer"), "uint8"),
        }
        return replace(
            plan,
            settings=plan.settings | {"loss": validate_loss(settings["loss"], plan.settings)},
            inputs=plan.inputs | {"layer_weights": Input(sizes, ("layer",))},
            outputs=plan.outputs | outputs,
            blocks=1 + shape[0],
        )

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        from hwnoise.experiments.weights.hardware import Hardware  # imports Numba

        evaluator, result, score_name = get_evaluator(log), cls(log.record), get_array_names(log.settings)[0]
        hardware, all_indices = Hardware(get_matrix_store(device), log, evaluator), range(len(log["layer"]))
        log_clean_score(log, evaluator)
        steps, (step_count, trial_count) = itertools.count(), log[score_name].shape
        max_loss = result._resolve_loss() * (1 + 1e-12)  # an accuracy can equal the limit but for rounding

        def run_step(step: int, digital: set[int], trials: range, loss_limit: float = math.inf) -> int:
            """Score `digital` unless a resumed log has it, and stop at a trial beyond `loss_limit`."""
            if not log.is_done(1 + step):
                analog = [index for index in all_indices if index not in digital]
                scores = np.full(trial_count, np.nan)
                for column, trial in enumerate(trials):
                    layers = hardware.program_layers(trial, analog)
                    scores[column], _, error = hardware.score_layers(
                        layers, trial, 0, measures_error=not column
                    )
                    del layers  # otherwise two trials' cells would be in memory at once
                    if not column:
                        log.write("output_error", step, error)
                    if result.compute_losses(scores)[column] > loss_limit:
                        break
                log.write(score_name, step, scores)
                log.write("is_digital", step, np.isin(all_indices, list(digital)))
                log.finish(1 + step)
            return step

        def is_acceptable(digital: set[int]) -> bool:
            step = run_step(next(steps), digital, range(trial_count), max_loss)
            return bool(np.all(result.compute_losses(log[score_name][step]) <= max_loss))

        def measure_error(index: int) -> float:
            return float(log["output_error"][run_step(next(steps), set(all_indices) - {index}, range(1))])

        digital = search_digital_layers(log["layer_weights"].tolist(), is_acceptable, measure_error)
        run_step(step_count - 1, digital, range(trial_count, 2 * trial_count))
        log.finish(*log.pending())

    def _mask_pending(self, name: str) -> Array:
        return np.where(self.record.done[1:, None], self.record.arrays[name], np.nan)

    def _list_layers(self, is_digital: bool) -> list[str]:
        mask = self.record.arrays["is_digital"][_LAST_STEP] == is_digital
        return [
            name for name, is_listed in zip(self.layers, mask, strict=True) if is_listed and self.complete
        ]

    @property
    def digital_layers(self) -> list[str]:
        """The layers to keep digital; empty in a partial run."""
        return self._list_layers(is_digital=True)

    @property
    def analog_layers(self) -> list[str]:
        """The other layers, for the `layers` argument of `analog_inference`."""
        return self._list_layers(is_digital=False)

    def _compute_analog_fractions(self) -> Array:
        sizes = self.record.arrays["layer_weights"]
        return np.asarray((1 - self._mask_pending("is_digital")) @ sizes / sizes.sum())

    @property
    def analog_fraction(self) -> float:
        """The fraction of the candidate layers' weights that are analog."""
        return float(self._compute_analog_fractions()[_LAST_STEP])

    @property
    def coverage(self) -> WeightCoverage:
        """The coverage with the selected layers digital."""
        arrays, digital = self.record.arrays, set(self.digital_layers)
        entries = zip(self.layers, arrays["layer_weights"].tolist(), arrays["is_analog"], strict=True)
        candidates = WeightCoverage.from_json(self.settings["coverage"])
        return candidates.exclude_layers(
            (name, size) for name, size, is_analog in entries if is_analog and name in digital
        )

    @property
    def score(self) -> Interval:
        """The selection's mean score over new programmings, with its 95% interval."""
        return Interval(*map(float, compute_trial_interval(self.scores[_LAST_STEP], self._score_limits)))

    @property
    def output_errors(self) -> dict[str, float]:
        """The relative rms output error with each layer alone analog; empty if no search was needed."""
        errors = self.record.arrays["output_error"][1 : 1 + len(self.layers)].tolist()
        is_measured = self.record.done[2 : 2 + len(errors)].all() and not np.isnan(errors).any()
        return dict(zip(self.layers, errors, strict=True)) if is_measured else {}

    @property
    def notes(self) -> list[str]:
        notes = [*super().notes, self.settings["neuron_note"]]
        loss, limit = float(self.compute_losses(self.scores[_LAST_STEP]).mean()), self._resolve_loss()
        if loss > limit * (1 + 1e-12):
            notes.append(
                f"New programmings lose {loss:.3g}, which exceeds loss={limit:.3g}; use more trials."
            )
        if self.complete and not self.analog_layers:
            notes.append(f"No analog layer keeps the loss within {limit:.3g}.")
        return [note for note in notes if note]

    def summary(self) -> dict[str, Any]:
        names = ("metric", "clean_score", "score", "digital_layers", "analog_layers", "analog_fraction")
        summary = {name: getattr(self, name) for name in names}
        return summary | {"loss": self._resolve_loss()} | self.coverage.build_summary()

    def compute_derived_arrays(self) -> dict[str, Input]:
        return {
            "is_selected": Input(self._mask_pending("is_digital")[_LAST_STEP], ("layer",), "1", "Digital")
        }

    def tables(self) -> list[Table]:
        errors, digital = self.output_errors, self.digital_layers
        sizes = dict(zip(self.layers, self.record.arrays["layer_weights"].tolist(), strict=True))
        title = f"Digital layers for a loss in {self.metric} of at most {self._resolve_loss():.3g}"
        names = sorted(digital, key=lambda name: -errors.get(name, 0))
        rows: list[list[Any]] = [[name, sizes[name], errors.get(name)] for name in names]
        points = [
            ["none (search)", 1.0],
            [f"{len(digital)} of {len(sizes)} (new trials)", self.analog_fraction],
        ]
        return [
            Table(title, ["layer", "weights", "output error alone"], rows or [["none", None, None]]),
            self._build_score_table(
                ["digital layers", "analog fraction"], points, self.scores[[0, _LAST_STEP]]
            ),
        ]

    def data_table(self) -> Table:
        scores, fractions, masks = (
            self.scores,
            self._compute_analog_fractions(),
            self.record.arrays["is_digital"],
        )
        rows: list[list[Any]] = [
            [
                step,
                " ".join(itertools.compress(self.layers, masks[step])),
                fractions[step],
                trial,
                scores[step, trial],
            ]
            for step, trial in np.argwhere(~np.isnan(scores)).tolist()
        ]
        return Table(
            self._metric_title, ["step", "digital_layers", "analog_fraction", "trial", self.metric], rows
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import COLOURS, styled_axes

        ax, scores = styled_axes(ax), self.scores
        percentages = np.broadcast_to(100 * self._compute_analog_fractions()[:, None], scores.shape)
        ax.plot(percentages[:-1].ravel(), scores[:-1].ravel(), ".", color="0.6", label="search")
        ax.plot(percentages[-1], scores[-1], "o", color=COLOURS[0], label="selection, new trials")
        signs = {True: [-1], False: [1], None: [-1, 1]}[self.higher_is_better]
        for index, sign in enumerate(signs):
            limit = self.clean_score + sign * self._resolve_loss()
            ax.axhline(limit, color=COLOURS[1], linestyle="--", linewidth=1, label="" if index else "limit")
        self._format_score_axis(ax)
        ax.set_xlabel("analog weights (%)")
        ax.legend(frameon=False)
        return ax
