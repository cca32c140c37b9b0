"""The comparison methods of the noise study and of a task."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.state_source import get_input_bounds
from hwnoise.experiments.comparison import ComparisonMethod, Curve


class ReservoirComparison(ComparisonMethod):
    neuron_count: ClassVar[int]
    """The default size of a generated reservoir."""

    def __init__(self) -> None:
        self._devices: list[Device] = []

    def check_device(self, device: Device) -> None:
        """Check the device and then its twin, which must be the same kind of reservoir."""
        _ = device.state_source if device.has_state_source else device.neurons
        self._devices.append(device)
        first, *_ = self._devices
        if first.has_state_source != device.has_state_source:
            source_name, other_name = (first.name, device.name)[:: 1 if first.has_state_source else -1]
            raise InputError(f"{source_name} is a complete reservoir, but {other_name} has only neurons.")
        if (
            device.has_state_source
            and (size := first.state_source.node_count) != device.state_source.node_count
        ):
            raise InputError(
                f"{first.name} has {size} nodes, but {device.name} has {device.state_source.node_count}."
            )

    def _add_reservoir_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Size a generated reservoir, or give both state sources inputs that are valid for each."""
        if not self._devices[0].has_state_source:
            return settings if "reservoir" in settings else {"neurons": self.neuron_count} | settings
        sources = [device.state_source for device in self._devices]
        bounds = [get_input_bounds(source) for source in sources if source.input_range is not None]
        if not bounds or settings.get("input_mapping") not in (None, "range"):
            return settings
        minima, maxima = np.array(bounds).swapaxes(0, 1)
        return {"input_range": (minima.max(axis=0).tolist(), maxima.min(axis=0).tolist())} | settings

    def list_notes(self, device: Device, twin: Device, measured: Any) -> list[str]:
        # The interval of a comparison comes from its runs, so the note on the seed count does not apply.
        notes = [note for note in measured.notes if "seeds" not in note]
        if device.has_state_source:
            return notes
        actual, model = device.neurons, twin.neurons
        device_range, twin_range = actual.drive_range, model.drive_range
        if device_range and twin_range and not np.allclose(device_range, twin_range):
            message = "The twin's drive_range is {:g} to {:g}, and the device's is {:g} to {:g}."
            notes.append(message.format(*twin_range, *device_range))
        if (actual.drive_scale, actual.response_scale) != (model.drive_scale, model.response_scale):
            notes.append("The twin and the device normalise their drive or response differently.")
        return notes


class NoiseComparison(ReservoirComparison):
    tolerance = 0.05
    twin_run_count = 64
    perturbation_run_count = 16  # behind a coarse DAC, runs with one seed diverge
    extra_emulator_doublings = 3
    neuron_count = 20
    default_settings: ClassVar[Mapping[str, Any]] = {"steps": 40, "repeats": 200}

    def fix_settings(self, settings: dict[str, Any], run_twin: Callable[..., Any]) -> dict[str, Any]:
        if (repeats := settings["repeats"]) in (None, 1):
            raise InputError(f"repeats must be at least 2 to estimate a variance, not {repeats}.")
        # One full period drives the neurons through their range.
        return {"period": settings["steps"]} | self._add_reservoir_defaults(settings)

    def get_metric_name(self, result: Any) -> str:
        return "ESN output variance"

    def compute_metric(self, result: Any) -> float:
        return float(result.mean_variance)

    def compute_curve(self, result: Any) -> Curve:
        steps = np.arange(len(result.variance))
        return Curve(steps, result.variance, "step", "output variance (normalised units²)")


class TaskComparison(ReservoirComparison):
    run_count = 3
    neuron_count = 50
    default_settings: ClassVar[Mapping[str, Any]] = {"seeds": 1, "noise_free": False}

    def fix_settings(self, settings: dict[str, Any], run_twin: Callable[..., Any]) -> dict[str, Any]:
        settings = self._add_reservoir_defaults(settings)
        tuned = run_twin(settings)
        return settings | {"input_scale": tuned.input_scale, **tuned.working_point}

    def get_metric_name(self, result: Any) -> str:
        return f"{result.settings['task']} {result.metric_label}"

    def compute_metric(self, result: Any) -> float:
        return float(result.score.value)


class RegressionComparison(TaskComparison):
    def fix_settings(self, settings: dict[str, Any], run_twin: Callable[..., Any]) -> dict[str, Any]:
        if settings.get("task", "narma10") == "narma10":
            settings = {"train": 3000, "validation": 500, "test": 2000} | settings
        return super().fix_settings(settings, run_twin)
