"""The class metrics on an accelerator, which saves a transfer and a synchronisation in every pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwnoise.core.types import Array
from hwnoise.inference.metrics import IGNORED_CLASS, Accuracy, Metric, Perplexity


def _count_correct(scores: Tensor, classes: Tensor) -> Tensor:
    return ((scores.argmax(1) == classes) & scores.isfinite().all(1)).sum()


def _sum_cross_entropy(scores: Tensor, classes: Tensor) -> Tensor:
    losses = functional.cross_entropy(scores, classes, ignore_index=IGNORED_CLASS, reduction="none")
    return losses.sum(dtype=torch.float64)


_REDUCTIONS: dict[type[Metric], Callable[[Tensor, Tensor], Tensor]] = {
    Accuracy: _count_correct,
    Perplexity: _sum_cross_entropy,
}


class BatchScorer:
    """Measures the outputs of several passes over one batch, as `metric.measure_batch` does.

    `device` is the accelerator that holds the outputs; None leaves every metric to NumPy.
    """

    def __init__(self, metric: Metric, targets: Any, device: torch.device | None) -> None:
        self._metric, self._targets = metric, targets
        self._reduce_scores = None if device is None else _REDUCTIONS.get(type(metric))
        if self._reduce_scores is not None:
            self._classes = torch.tensor(targets.copy(), dtype=torch.int64, device=device).ravel()

    def start_measurement(self, outputs: Tensor) -> Any:
        """Return a measurement for `collect_measurements`. Other layouts of class scores go to the CPU."""
        if self._reduce_scores and outputs.shape[:-1] == self._targets.shape and outputs.shape[-1] > 1:
            return self._reduce_scores(outputs.flatten(0, -2).to(self._classes.device), self._classes)
        array: Array = outputs.cpu().numpy()
        return self._metric.measure_batch(array, self._targets)

    def collect_measurements(self, pending: Sequence[Any]) -> list[Any]:
        if not (tensors := [item for item in pending if isinstance(item, Tensor)]):
            return list(pending)
        totals, count = iter(torch.stack(tensors).tolist()), int((self._targets != IGNORED_CLASS).sum())
        return [(next(totals), count) if isinstance(item, Tensor) else item for item in pending]
