"""How `compare` sizes an experiment, and reduces each of its runs to one metric."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Z95, Interval
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.physics.noise_terms import TERMS_BY_SETTING
from hwnoise.physics.white_noise import LAW_TERMS

_SLOW_VARIANCE_ERROR = 0.15
"""The relative standard error of a slow term that is fitted within the passes of a calibration."""
_SLOW_TIME_ERROR = 2.0
"""The standard error of a correlation time, as a factor."""


class Curve(NamedTuple):
    x: Array
    y: Array
    x_label: str
    y_label: str


class ComparisonMethod:
    """By default, the experiment's first headline metric is compared."""

    run_count: ClassVar[int] = 5
    twin_run_count: ClassVar[int] = 16
    perturbation_run_count: ClassVar[int] = 1
    """The seeds over which the effect of each error of the calibration is averaged."""
    extra_emulator_doublings: ClassVar[int] = 0
    """Further doublings of the run count if the device is an emulator, on which a run is cheap."""
    tolerance: ClassVar[float] = 0.10
    curve_range: ClassVar[tuple[float, float]] = (0, math.inf)
    default_settings: ClassVar[Mapping[str, Any]] = {}

    def check_device(self, device: Device) -> None:
        """Raise `InputError` if `device` lacks what the experiment runs on."""

    def fix_settings(
        self, settings: dict[str, Any], run_twin: Callable[[dict[str, Any]], Any]
    ) -> dict[str, Any]:
        """Return `settings` with every value fixed that the experiment would select anew in each run."""
        return settings

    def get_metric_name(self, result: Any) -> str:
        return str(next(iter(result.headline_metrics or result.summary())))

    def compute_metric(self, result: Any) -> float:
        name = self.get_metric_name(result)
        value = result.summary().get(name)
        if not isinstance(value, Interval | int | float | np.number):
            raise InputError(f"{result.kind} cannot be compared, because its {name} is not one number.")
        return float(value.value if isinstance(value, Interval) else value)

    def compute_curve(self, result: Any) -> Curve | None:
        return None

    def list_twin_perturbations(self, twin: Device) -> list[dict[str, Any]]:
        """Return settings of twins whose mean squared distance from `twin` is the calibration's error."""
        try:
            covariance = np.array(twin.details["twin_of"]["covariance"], float).reshape(3, 3)
        except KeyError, TypeError, ValueError:
            return []
        terms = np.array([twin.details["neurons"][name] for name in LAW_TERMS])
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        is_positive = eigenvalues > 0
        steps = (
            eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])
        ).T * is_positive.sum() ** 0.5
        # Either sign of a step is valid, so take the one that keeps the variances positive.
        perturbed = [max(terms + step, terms - step, key=np.min) for step in steps]
        return [dict(zip(LAW_TERMS, values.clip(0).tolist(), strict=True)) for values in perturbed]

    def list_slow_perturbations(self, twin: Device) -> list[dict[str, Any]]:
        """Return settings that each move one parameter of slow or common noise by its standard error."""
        provenance, model = twin.details.get("twin_of") or {}, twin.details.get("neurons")
        if not model or not (figures := provenance.get("figures")):
            return []
        names = [name for name, term in TERMS_BY_SETTING.items() if term.kind == "slow"]
        errors = {name: _SLOW_VARIANCE_ERROR * model[name] for name in names}
        if drift := figures.get("d_drift"):
            # Its interval between passes counts even if the drift was too weak to enter the twin.
            error = (drift["high"] - drift["value"]) / Z95 / twin.neurons.response_scale.gain**2
            errors["d_drift"] = math.hypot(errors["d_drift"], error)
        common_powers, common_error = {"d_a_common": 2, "d_m_common": 0}, provenance.get("common_error")
        for name, power in common_powers.items():
            if model[name] and not common_error and (term := figures.get(name)):
                errors[name] = (term["high"] - term["value"]) / Z95 / twin.neurons.response_scale.gain**power
        changes: list[dict[str, Any]] = [
            {name: model[name] + error} for name, error in errors.items() if error
        ]
        if common_error:
            changes.append({name: model[name] * (1 + common_error) for name in common_powers})
        for name in ("drift", "telegraph"):
            if model[f"d_{name}"]:
                changes.append({f"{name}_time": model[f"{name}_time"] / _SLOW_TIME_ERROR})
        if any((fractions := model["correlation_shares"])[1:]):
            changes.append(
                {"correlation_shares": [fractions[0] / (1 + _SLOW_VARIANCE_ERROR), *fractions[1:]]}
            )
        return changes

    def list_notes(self, device: Device, twin: Device, measured: Any) -> list[str]:
        return list(measured.notes)
