"""The comparison method of analog inference: the rms error of the model's outputs."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from hwnoise.experiments.weights.comparison import WeightComparison

_LAST_LENET_LAYER = 4


class AnalogComparison(WeightComparison):
    tolerance = 0.05
    twin_run_count = 32
    default_settings: ClassVar[Mapping[str, Any]] = {"times": (0.0,), "trials": 4}

    def fix_settings(
        self, settings: dict[str, Any], run_twin: Callable[[dict[str, Any]], Any]
    ) -> dict[str, Any]:
        if "model" not in settings:
            settings = {"layers": _LAST_LENET_LAYER} | super().fix_settings(settings, run_twin)
        return settings | {"measure_error": True}

    def get_metric_name(self, result: Any) -> str:
        return "rms output error"

    def compute_metric(self, result: Any) -> float:
        return math.sqrt(np.mean(result.output_error**2))

    def compute_curve(self, result: Any) -> None:  # type: ignore[override]
        return None
