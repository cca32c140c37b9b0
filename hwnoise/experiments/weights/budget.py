"""The noise budget of analog inference: the score without each effect, and with each effect alone."""

import math
from collections.abc import Mapping, Sequence
from copy import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import numpy as np
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.settings import NonNegative, Settings, Unit
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.effects import collect_active_effects, disable_effects
from hwnoise.device.mapping.converters import ConverterSettings
from hwnoise.experiments.weights.analog import AnalogInference, HardwareOptions, get_matrix_store
from hwnoise.experiments.weights.run_inputs import ModelSettings, get_array_names, get_evaluator, is_accuracy
from hwnoise.experiments.weights.scored_run import ScoredRun, log_clean_score
from hwnoise.experiments.weights.trials import UNBOUNDED, compute_trial_interval
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NEURON_PREFIX = "neuron_"
_ANALOG_ONLY_OUTPUTS = ("clipped", "tiles", "pulse_count", "adc_bound")


class BudgetOptions(HardwareOptions, total=False):
    time: Annotated[NonNegative, Unit("s"), Field(0.0)]
    """The time between programming and reading, in seconds."""


class _BudgetSettings(BudgetOptions, ModelSettings):
    pass


@expand_keywords()
def inference_budget(
    device: Device,
    model: Any,
    inputs: Any = None,
    targets: Any = None,
    *,
    out: OutPath = None,
    **options: Unpack[BudgetOptions],
) -> InferenceBudget:
    """Rank the sources of error of analog inference by the score that each of them costs.

    The model is scored with all effects, without each, with each alone, and with none.

    Parameters
    ----------
    device : Device
        A preset or a twin. The effects of a bench cannot be disabled.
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
        `calibration_images`, `neurons`, `noisy_layers`, `neuron_scale` and `time`. `help(inference_budget)`
        describes each.

    Returns
    -------
    InferenceBudget
        The `costs` of the effects in the metric's units, and the name of the `costliest`.

    Raises
    ------
    InputError
        If `device` is a bench, no effect is enabled, or an argument is invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> device = hw.open_device("generic", weight_bits=2, seed=1)
    >>> hw.inference_budget(device, hw.bundled_lenet(), images, labels, dac_bits=8, trials=2).costliest
    'weight_bits'
    """
    return InferenceBudget.start(
        device, {"model": model, "inputs": inputs, "targets": targets, **options}, out
    )


def build_single_time_plan(device: Device, settings: Mapping[str, Any], description: str) -> Plan:
    """Return the plan of analog inference at `time` on an emulator, without its outputs per layer."""
    if (store := get_matrix_store(device)) and not store.repeatable:
        raise InputError(
            f"{description} needs an emulator or a twin; calibrate {device.name} and use its twin."
        )
    analog_settings: Any = {**settings, "times": [settings["time"]], "measure_error": False}
    plan = AnalogInference.build_plan(device, analog_settings)
    return replace(
        plan, outputs={name: item for name, item in plan.outputs.items() if name not in _ANALOG_ONLY_OUTPUTS}
    )


def _parse_converters(settings: Mapping[str, Any]) -> Settings:
    return ConverterSettings.parse({name: settings[name] for name in ConverterSettings.model_fields})


def _list_variants(effects: Sequence[str]) -> dict[str, Sequence[str]]:
    """Return the name of each variant, and the effects that it disables."""
    return {
        "all effects": [],
        **{f"without {name}": [name] for name in effects},
        **{f"only {name}": [other for other in effects if other != name] for name in effects},
        "no effects": effects,
    }


class InferenceBudget(ScoredRun):
    """The cost of each source of error in analog inference, from `inference_budget`.

    `scores` is [variant, trial]. All variants use the same random numbers, so their differences are paired.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> device = hw.open_device("generic", weight_bits=4)
    >>> hw.inference_budget(device, hw.bundled_lenet(), images, labels, trials=2).variants
    ['all effects', 'without weight_bits', 'only weight_bits', 'no effects']
    """

    kind = "inference_budget"
    settings_type = _BudgetSettings
    device_valued_settings = ("neurons",)

    @classmethod
    def build_plan(cls, device: Device, settings: _BudgetSettings) -> Plan:
        store, plan = get_matrix_store(device), build_single_time_plan(device, settings, "A budget")
        effects = [
            *(store.list_effects() if store else []),
            *collect_active_effects(_parse_converters(plan.settings)),
            *(_NEURON_PREFIX + term for term, value in plan.settings["neuron_noise"].items() if value),
        ]
        if not effects:
            raise InputError(f"{device.name} has no effect to budget; set one, such as weight_bits=4.")
        variants = list(_list_variants(effects := list(dict.fromkeys(effects))))
        shape, dims = (len(variants), plan.settings["trials"]), ("variant", "trial")
        outputs = dict(plan.outputs)
        outputs[get_array_names(plan.settings)[0]] = Output(shape, dims)
        outputs["score_error"] = Output(shape, dims, description="Rms, relative to the clean scores' spread")
        return replace(
            plan,
            settings=plan.settings | {"effects": effects},
            inputs={**plan.inputs, "variant": Input(np.array(variants), ("variant",))},
            outputs=outputs,
            blocks=1 + math.prod(shape),
        )

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        from hwnoise.experiments.weights.hardware import Hardware  # imports Numba

        evaluator, store = get_evaluator(log), get_matrix_store(device)
        hardware, trial_count = Hardware(store, log, evaluator), log.settings["trials"]
        log_clean_score(log, evaluator)
        for index, disabled in enumerate(_list_variants(log.settings["effects"]).values()):
            changes = dict(disable_effects(_parse_converters(log.settings), disabled))
            terms = log.settings["neuron_noise"]
            changes["neuron_noise"] = {
                name: terms[name] for name in terms if _NEURON_PREFIX + name not in disabled
            }
            variant = (
                hardware.build_variant(store and store.disable_effects(disabled), changes)
                if index
                else hardware
            )
            for trial in range(trial_count):
                if log.is_done(block := 1 + index * trial_count + trial):
                    continue
                score, _, error = variant.score_layers(
                    variant.program_layers(trial), trial, 0, measures_error=True
                )
                log.write(get_array_names(log.settings)[0], (index, trial), score)
                log.write("score_error", (index, trial), error)
                log.finish(block)

    def _split_variants(self, values: Array) -> tuple[Array, Array]:
        """Return the rows of `values` without each effect, and those with each effect alone."""
        return values[1 : 1 + len(self.effects)], values[1 + len(self.effects) : -1]

    @property
    def effects(self) -> list[str]:
        """The names of the sources of error that were enabled."""
        return list(self.settings["effects"])

    @property
    def variants(self) -> list[str]:
        """The name of each row of `scores`, such as "without adc"."""
        return [str(name) for name in self.record.arrays["variant"]]

    def _compute_differences(self) -> tuple[Array, Array]:
        """Return the gain without each effect, and the loss with it alone, as [effect, trial]."""
        without, alone = self._split_variants(losses := self.compute_losses(self.scores))
        with np.errstate(invalid="ignore"):
            return losses[0] - without, alone - losses[-1]

    def _compute_intervals(self, differences: Array) -> dict[str, Interval]:
        limits = (-1, 1) if is_accuracy(self.settings) else UNBOUNDED
        bounds = np.array(compute_trial_interval(differences, limits)).T
        bounds = bounds.round(12) if is_accuracy(self.settings) else bounds  # ties must be exact
        return {name: Interval(*row) for name, row in zip(self.effects, bounds.tolist(), strict=True)}

    @property
    def gains(self) -> dict[str, Interval]:
        """The score that is gained by disabling each effect."""
        return self._compute_intervals(self._compute_differences()[0])

    @property
    def losses(self) -> dict[str, Interval]:
        """The score that is lost with each effect alone."""
        return self._compute_intervals(self._compute_differences()[1])

    @property
    def score_errors(self) -> dict[str, float]:
        """With each effect alone, the rms error of the outputs over their standard deviation."""
        errors = self._split_variants(self._mask_pending("score_error"))[1].mean(axis=1)
        return dict(zip(self.effects, errors.tolist(), strict=True))

    @property
    def costs(self) -> dict[str, Interval]:
        """The mean of each effect's gain and loss. Either alone is blind where the score saturates."""
        return self._compute_intervals(np.mean(self._compute_differences(), axis=0))

    @property
    def ranking(self) -> list[str]:
        """The effects by descending cost. The score error breaks ties."""
        costs, errors = self.costs, self.score_errors
        return sorted(self.effects, key=lambda name: (-costs[name].value, -errors[name]))

    @property
    def costliest(self) -> str | None:
        """The first effect of `ranking`; None in a partial run."""
        return self.ranking[0] if self.complete else None

    @property
    def notes(self) -> list[str]:
        notes = [*super().notes, self.settings["neuron_note"]]
        if (name := self.costliest) and not self.costs[name].low > 0:
            notes.append(f"The cost of {name} is not resolved from zero; use more samples or trials.")
        if (remainder := self._mask_pending("score_error")[-1].mean()) > 1e-3:
            notes.append(f"An rms output error of {remainder:.2g} sd remains with every effect disabled.")
        return [note for note in notes if note]

    def summary(self) -> dict[str, Any]:
        names = ("costliest", "costs", "gains", "losses", "score_errors", "variants")
        return (
            {name: getattr(self, name) for name in names}
            | self._summarize_scores()
            | self.coverage.build_summary()
        )

    def tables(self) -> list[Table]:
        costs, gains, losses, errors = self.costs, self.gains, self.losses, self.score_errors
        columns = [
            "effect",
            f"{self.metric} cost",
            "gain without it",
            "loss with it alone",
            "rms output error alone / output sd",
        ]
        rows = [
            (name, costs[name], gains[name], losses[name], f"{errors[name]:.2g}") for name in self.ranking
        ]
        points = [[name] for name in self.variants]
        return [
            Table("Effects by cost", columns, rows),
            self._build_score_table(["variant"], points, self.scores),
        ]

    def data_table(self) -> Table:
        scores, errors, names = self.scores, self.record.arrays["score_error"], self.variants
        rows = [
            (names[index], trial, float(scores[index, trial]), float(errors[index, trial]))
            for index, trial in np.argwhere(~np.isnan(scores)).tolist()
        ]
        return Table(self._metric_title, ["variant", "trial", self.metric, "score_error"], rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.labels import format_effect, format_quantity
        from hwnoise.plotting.style import COLOURS, escape_label, styled_axes

        ax, names = styled_axes(ax), self.ranking
        scale, unit = (100, " (percentage points)") if is_accuracy(self.settings) else (1, "")
        for index, (label, intervals) in enumerate(
            {"gain without it": self.gains, "loss with it alone": self.losses}.items()
        ):
            bounds = [(intervals[name].value, intervals[name].low, intervals[name].high) for name in names]
            value, low, high = scale * np.array(bounds).T
            positions, margins = (
                np.arange(len(names)) + 0.4 * index - 0.2,
                np.abs([value - low, high - value]),
            )
            ax.barh(
                positions,
                value,
                0.38,
                xerr=np.nan_to_num(margins),
                color=COLOURS[index],
                label=label,
                zorder=2,
            )
        ax.set_yticks(range(len(names)), [format_effect(name) for name in names])
        ax.set(
            ylim=(len(names) - 0.5, -0.5 - 0.2 * len(names)),
            xlabel=f"change in {format_quantity(self.metric)}{unit}",
        )
        ax.set_title(escape_label(self.source), fontsize="medium")
        ax.legend(frameon=False, loc="upper right")
        return ax
