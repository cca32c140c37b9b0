"""Noise ablation: a task's score with each noise term disabled in turn."""

from typing import Any, Unpack

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.device.device import Device
from hwnoise.experiments.esn.tasks.noise_settings import build_noise_free, disable_terms, list_active_terms
from hwnoise.experiments.esn.tasks.options import TaskOptions, TaskSettings
from hwnoise.experiments.esn.tasks.plan import build_study_plan
from hwnoise.experiments.esn.tasks.regression import prepare_regression
from hwnoise.experiments.esn.tasks.series import Series
from hwnoise.experiments.esn.tasks.study import TaskStudy
from hwnoise.experiments.esn.tasks.variants import Variant
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Plan
from hwnoise.runfile.tables import Table


class NoiseBudget(TaskStudy):
    """The score of a task with each noise term disabled in turn, from `noise_budget`.

    The first variant is the device as it is. The last has no noise, but keeps the device's bandwidth.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-4, d_m=1e-6, seed=1)
    >>> hw.noise_budget(device, neurons=20, seeds=2, input_scale=0.1).variants
    ['as it is', 'without d_a', 'without d_m', 'noise-free']
    """

    kind = "esn_budget"

    @classmethod
    def build_plan(cls, device: Device, settings: TaskSettings) -> Plan:
        if not (terms := list_active_terms(device)):
            raise InputError(f"Device {device.name} has no noise to budget; set a term such as d_a=1e-4.")
        variants = ["as it is", *(f"without {term}" for term in terms), "noise-free"]
        return build_study_plan(device, settings, variants, prepare_regression, terms=terms)

    @classmethod
    def build_variant(cls, index: int, device: Device, log: RunLog) -> Variant:
        disabled = [[], *([term] for term in log.settings["terms"])]
        substrate = (
            disable_terms(device, *disabled[index]) if index < len(disabled) else build_noise_free(device)
        )
        assert substrate is not None
        return Variant(substrate, log.settings["neurons"])

    @property
    def gains(self) -> dict[str, float]:
        """The score's improvement without each term: the median over seeds of paired differences."""
        improvements = (self.seed_scores[1:-1] - self.seed_scores[0]) * -self._loss_sign
        return dict(zip(self.settings["terms"], np.median(improvements, axis=1).tolist(), strict=True))

    @property
    def costliest(self) -> str | None:
        """The term with the largest of `gains`; None in a partial run."""
        return max(self.gains, key=self.gains.__getitem__) if self.complete else None

    def summary(self) -> dict[str, Any]:
        return {"costliest": self.costliest, "gains": self.gains} | super().summary()

    def tables(self) -> list[Table]:
        ranked = sorted(self.gains.items(), key=lambda entry: -entry[1])
        rows = [(term, f"{gain:.2g}") for term, gain in ranked]
        return [*super().tables(), Table("Noise terms by impact", ("term", "score gain if disabled"), rows)]


@expand_keywords()
def noise_budget(
    device: Device, task: str | Series = "narma10", *, out: OutPath = None, **options: Unpack[TaskOptions]
) -> NoiseBudget:
    """Rank the noise terms of a device by the task score that each of them costs.

    Parameters
    ----------
    device : Device
        A preset or a twin. The terms of a bench cannot be disabled, so calibrate it and pass its twin.
    task : str or Series, default "narma10"
        The task: "narma10" or another NARMA order, "santafe", "mackey-glass", "lorenz", "channel", "memory",
        or your own `Series`.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `neurons`, `matrix`, `density`, `spectral_radius`, `slope`, `rest_output`, `leak`,
        `bias`, `reservoir`, `seeds`, `first_seed`, `input_mapping`, `input_range`, `input_scale`, `ridge`,
        `washout`, `train`, `validation`, `test`, `horizon` and `snr`. `help(noise_budget)` describes each.

    Returns
    -------
    NoiseBudget
        The `gains` in score without each term, and the name of the `costliest` term.

    Raises
    ------
    InputError
        If the device is a bench or has no noise, or an option is invalid.
    DivergenceError
        If the reservoir's state grows without bound.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-4, d_m=1e-6, seed=1)
    >>> hw.noise_budget(device, "narma10", neurons=20, seeds=2, input_scale=0.1).costliest
    'd_a'
    """
    return NoiseBudget.start(device, {"task": task, **options}, out)
