"""The comparison method of the weight sweep."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key, generator
from hwnoise.experiments.comparison import ComparisonMethod, Curve
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.inference.graph import load_model

_PERTURBED_TABLE_COUNT = 8


class WeightComparison(ComparisonMethod):
    curve_range = (0, 1)
    default_settings: ClassVar[Mapping[str, Any]] = {"layers": 0, "factors": (1, 2, 4, 8, 16), "trials": 1}

    def check_device(self, device: Device) -> None:
        _ = device.synapses

    def fix_settings(
        self, settings: dict[str, Any], run_twin: Callable[[dict[str, Any]], Any]
    ) -> dict[str, Any]:
        if (metric := settings.get("metric", "accuracy")) != "accuracy":
            raise InputError(f"A comparison draws accuracy curves, so it cannot take metric={metric!r}.")
        if not settings.keys() & {"model", "images", "labels", "inputs", "targets"}:
            digits, labels = load_images(None)
            settings = settings | {"images": black_on_white(digits[::4]), "labels": labels[::4]}
        if "inputs" not in settings and not settings.keys() >= {"images", "labels"}:
            raise InputError("A custom model or custom images need both images and labels.")
        return settings | {"model": load_model(settings.get("model") or bundled_lenet())}

    def get_metric_name(self, result: Any) -> str:
        return f"rms weight error of {', '.join(result.layers)}"

    def compute_metric(self, result: Any) -> float:
        return math.sqrt(np.mean(result.rms_error**2))

    def compute_curve(self, result: Any) -> Curve:
        order = np.argsort(result.factors)
        accuracy = result.accuracy.mean(axis=(0, 2))[order]
        return Curve(result.factors[order], accuracy, "factor f on the weight errors", "accuracy")

    def list_slow_perturbations(self, twin: Device) -> list[dict[str, Any]]:
        return []

    def list_twin_perturbations(self, twin: Device) -> list[dict[str, Any]]:
        if "array" in twin.details:
            error = twin.details["twin_of"].get("write_noise_error", 0.0)
            return [{"write_noise_scale": twin.details["array"]["write_noise_scale"] * (1 + error)}]
        if "error_mean" not in (table := twin.details.get("synapses", {})):
            return []
        mean, variance = np.array(table["error_mean"]), np.array(table["error_variance"])
        try:
            count = np.array(twin.details["twin_of"]["synapse_counts"], float).reshape(variance.shape).clip(2)
        except KeyError, TypeError, ValueError:
            return []
        random = generator(derive_key(0, "plausible tables"))
        # About half of the writes are at levels that are far enough from a stuck cell's to reveal it.
        tested_count = int(count[0].sum()) // 2
        stuck = {name: table[name] for name in ("stuck_off", "stuck_on") if table[name]}
        return [
            {name: random.binomial(tested_count, value) / tested_count for name, value in stuck.items()}
            | {
                "error_mean": random.normal(mean if mean.size else 0.0, np.sqrt(variance / count)).tolist(),
                "error_variance": (variance * random.chisquare(count - 1) / (count - 1)).tolist(),
            }
            for _ in range(_PERTURBED_TABLE_COUNT)
        ]
