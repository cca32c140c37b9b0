"""Mitigation comparison: more neurons, averaging, pooling and a ghost neuron, at equal readings per step."""

from typing import Annotated, Any, Unpack

from pydantic import Field

from hwnoise.core.keywords import expand_keywords
from hwnoise.core.validation import validate_integer
from hwnoise.device.averaged_source import average_source
from hwnoise.device.device import Device
from hwnoise.device.mitigation import MitigatedNeurons, Mitigation
from hwnoise.experiments.esn.tasks.curve import select_curve_drives, select_rest_drive
from hwnoise.experiments.esn.tasks.options import MAX_NEURONS, TaskOptions, TaskSettings
from hwnoise.experiments.esn.tasks.plan import build_study_plan, get_reservoir_type, select_reservoir
from hwnoise.experiments.esn.tasks.regression import prepare_regression
from hwnoise.experiments.esn.tasks.series import Series
from hwnoise.experiments.esn.tasks.study import TaskStudy
from hwnoise.experiments.esn.tasks.variants import Variant
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Plan


class _MitigationSettings(TaskSettings, total=False):
    cost: Annotated[int, Field(4)]
    """The number of readings per step that each remedy may use, as a multiple of the neuron count."""


def _define_variants(device: Device, reservoir_type: str, size: int, cost: int) -> dict[str, Variant]:
    """Return, by name, the variants that this type of reservoir permits."""
    if reservoir_type == "device":
        source = device.state_source
        variants = {f"plain, {size} nodes": Variant(source, size)}
        if (larger := source.resize_nodes(size * cost)) is not None:
            variants[f"larger, {size * cost} nodes"] = Variant(larger, size * cost)
        return variants | {f"averaging {cost} runs": Variant(average_source(source, cost), size)}
    ghost = Mitigation(ghost=True, ghost_drive=select_rest_drive(select_curve_drives(device.neurons)))
    definitions = {
        f"plain, {size} neurons": (Mitigation(), size),
        f"larger, {size * cost} neurons": (Mitigation(), size * cost),
        f"averaging {cost} reads": (Mitigation(averaging=cost), size),
        f"pooling by {cost}": (Mitigation(pooling=cost), size),
        f"ghost, {size * cost - 1} + 1 neurons": (ghost, size * cost - 1),
    }
    return {
        name: Variant(MitigatedNeurons(device.neurons, mitigation), neuron_count, mitigation.ghost)
        for name, (mitigation, neuron_count) in definitions.items()
        if reservoir_type == "generated" or not (mitigation.ghost or neuron_count != size)
    }


class MitigationComparison(TaskStudy):
    """The scores of a plain reservoir and of up to four remedies for its noise, from `compare_remedies`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-4, seed=1)
    >>> hw.compare_remedies(device, cost=2, neurons=20, seeds=2, input_scale=0.1).variants[:3]
    ['plain, 20 neurons', 'larger, 40 neurons', 'averaging 2 reads']
    """

    kind = "esn_remedies"
    settings_type = _MitigationSettings

    @classmethod
    def build_plan(cls, device: Device, settings: _MitigationSettings) -> Plan:
        reservoir_type, size = select_reservoir(device, settings)
        max_cost = min(4096, max(2, MAX_NEURONS // size))
        cost = validate_integer("cost", settings["cost"], minimum=2, maximum=max_cost)
        variants = _define_variants(device, reservoir_type, size, cost)
        max_nodes = max(variant.neuron_count for variant in variants.values())
        return build_study_plan(
            device, settings, list(variants), prepare_regression, max_nodes=max_nodes, cost=cost
        )

    @classmethod
    def build_variant(cls, index: int, device: Device, log: RunLog) -> Variant:
        settings = log.settings
        variants = _define_variants(
            device, get_reservoir_type(settings), settings["neurons"], settings["cost"]
        )
        return list(variants.values())[index]

    @property
    def best(self) -> str | None:
        """The name of the variant with the best median score; None in a partial run."""
        losses = {name: self._loss_sign * score.value for name, score in self.scores.items()}
        return min(losses, key=losses.__getitem__) if self.complete else None

    @property
    def notes(self) -> list[str]:
        reading_count = self.settings["neurons"] * self.settings["cost"]
        return [f"Every mitigation takes {reading_count:,} readings per step.", *super().notes]

    def summary(self) -> dict[str, Any]:
        return {"best": self.best} | super().summary()


@expand_keywords()
def compare_remedies(
    device: Device,
    task: str | Series = "narma10",
    *,
    cost: int = 4,
    out: OutPath = None,
    **options: Unpack[TaskOptions],
) -> MitigationComparison:
    """Compare remedies for noise that all take the same number of readings per step.

    The remedies are a larger reservoir, averaging of repeated readings, pooling of neurons, and a ghost
    neuron whose reading is subtracted. Those that the device or the reservoir does not allow are omitted.

    Parameters
    ----------
    device : Device
        A preset, a twin or a bench, with neurons or a reservoir of its own.
    task : str or Series, default "narma10"
        The task: "narma10" or another NARMA order, "santafe", "mackey-glass", "lorenz", "channel", "memory",
        or your own `Series`.
    cost : int, default 4
        The number of readings per step that each remedy may use, as a multiple of the neuron count. It is at
        least 2.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `neurons`, `matrix`, `density`, `spectral_radius`, `slope`, `rest_output`, `leak`,
        `bias`, `reservoir`, `seeds`, `first_seed`, `input_mapping`, `input_range`, `input_scale`, `ridge`,
        `washout`, `train`, `validation`, `test`, `horizon` and `snr`. `help(compare_remedies)` describes
        each.

    Returns
    -------
    MitigationComparison
        The `scores` of the variants by name, and the name of the `best`.

    Raises
    ------
    InputError
        If an option is invalid, or does not apply to the device.
    DivergenceError
        If the reservoir's state grows without bound.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-4, seed=1)
    >>> run = hw.compare_remedies(device, "narma10", cost=4, neurons=20, seeds=2, input_scale=0.1)
    >>> run.scores[run.best].value < run.scores["plain, 20 neurons"].value
    True
    """
    return MitigationComparison.start(device, {"task": task, "cost": cost, **options}, out)
