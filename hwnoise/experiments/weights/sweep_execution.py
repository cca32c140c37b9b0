"""Execution of a weight sweep: programs each draw, and scores the draws in batches."""

import math
from collections.abc import Iterator

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import derive_key
from hwnoise.device.synapses import StoredValues, Synapses
from hwnoise.experiments.weights.run_inputs import get_array_names, get_evaluator
from hwnoise.experiments.weights.scored_run import log_clean_score, log_layer_note
from hwnoise.inference.engines.base import Perturbation
from hwnoise.inference.evaluator import Evaluator
from hwnoise.inference.model import WeightLayer
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Record

_MAX_BATCH_ERRORS = 2**23
_MIN_BATCH_PASSES = 20
_MIN_BATCH_MULTIPLICATIONS = 3e12
_READ_NOISE_NOTE = "A sweep omits per-read noise; analog inference includes it."


class Draw:
    """One programming of one layer. `row` indexes the selected layers, and `index` is that of `rms_error`."""

    def __init__(self, record: Record, row: int, draw_index: int, trial: int) -> None:
        self._record, self.index = record, (row, draw_index, trial)
        self.position = int(record.arrays["layer_position"][row])
        self.factor_slice = np.s_[draw_index : draw_index + 1] if record.settings["fresh_draws"] else np.s_[:]
        # Programming and scoring are separate blocks, so that a bench is not rewritten if a score was lost.
        rms_error = record.arrays["rms_error"]
        self.program_block = 1 + int(np.ravel_multi_index(self.index, rms_error.shape))
        self.score_block = self.program_block + rms_error.size

    def get_error_index(self) -> tuple[int, int, slice]:
        """Return the index of this draw in `weight_error`."""
        (row, draw_index, trial), sizes = self.index, self._record.arrays["layer_weights"]
        return draw_index, trial, slice(int(sizes[:row].sum()), int(sizes[: row + 1].sum()))

    def program_layer(self, synapses: Synapses, layer: WeightLayer) -> tuple[StoredValues, Array]:
        """Return the stored weights and their error."""
        # The key uses the layer's position in the model, so it is independent of the layer selection.
        key = derive_key(self._record.key, "program", self.position, *self.index[1:])
        weights = np.ascontiguousarray(matrix := layer.matrix, np.result_type(matrix, np.float32))
        stored = synapses.program(weights, key)
        return stored, (stored.values(self._record.settings["time"]) - weights).astype(np.float32, copy=False)

    def read_logged_error(self, layer: WeightLayer) -> Array | None:
        if "weight_error" in self._record.arrays and self._record.done[self.program_block]:
            return np.array(self._record.arrays["weight_error"][self.get_error_index()]).reshape(layer.shape)
        return None


def compute_rms(error: Array) -> float:
    return math.sqrt(np.einsum("ij,ij->", error, error, dtype=np.float64) / error.size)


def execute_sweep(synapses: Synapses, log: RunLog) -> None:
    """Program and score every draw that `log` has not completed."""
    evaluator, score_name = get_evaluator(log), get_array_names(log.settings)[0]
    layers = evaluator.model.layers
    layer_count, draw_count, trial_count = log["rms_error"].shape
    indices = np.ndindex(trial_count, layer_count, draw_count)
    draws = (Draw(log.record, row, draw_index, trial) for trial, row, draw_index in indices)
    pending = [draw for draw in draws if not log.is_done(draw.score_block)]
    if not synapses.repeatable or log.settings.get("is_metric_function"):
        log_clean_score(log, evaluator)  # reports wrong scaling or an invalid metric before any write
    unwritten = [draw for draw in pending if not log.is_done(draw.program_block)]
    synapses.log_write_estimate([layers[draw.position].shape for draw in unwritten])
    for batch in _batch_draws(pending, evaluator, log["factor"]):
        perturbations = [_build_perturbation(draw, layers[draw.position], synapses, log) for draw in batch]
        clean_score, scores = evaluator.score_perturbations(perturbations)
        log_clean_score(log, evaluator, clean_score)
        for draw, draw_scores in zip(batch, scores, strict=True):
            row, _, trial = draw.index
            log.write(score_name, (row, draw.factor_slice, trial), draw_scores)
        log.finish(*(draw.score_block for draw in batch))


def _batch_draws(draws: list[Draw], evaluator: Evaluator, factors: Array) -> Iterator[list[Draw]]:
    """Yield batches that amortise one clean pass, yet fit in memory and are checkpointed often."""
    suffix_costs = np.cumsum(evaluator.profile.multiplication_counts[::-1])[::-1] * evaluator.sample_count
    min_cost = max(_MIN_BATCH_PASSES * suffix_costs[0], _MIN_BATCH_MULTIPLICATIONS)
    batch, cost, error_count = [], 0, 0
    for draw in draws:
        batch.append(draw)
        cost += suffix_costs[draw.position] * len(factors[draw.factor_slice])
        error_count += evaluator.model.layers[draw.position].weight_count
        if cost >= min_cost or error_count >= _MAX_BATCH_ERRORS or draw is draws[-1]:
            yield batch
            batch, cost, error_count = [], 0, 0


def _build_perturbation(draw: Draw, layer: WeightLayer, synapses: Synapses, log: RunLog) -> Perturbation:
    """Return the perturbation of `draw`, programming the layer unless its error is already logged."""
    time = log.settings["time"]
    if (error := draw.read_logged_error(layer)) is None:
        stored, error = draw.program_layer(synapses, layer)
        row, draw_index, trial = draw.index
        if draw_index == trial == 0:
            log_layer_note(
                log, row, stored, time, _READ_NOISE_NOTE * (stored.read_variance(time) is not None)
            )
        log.write("rms_error", draw.index, compute_rms(error))
        if "weight_error" in log.record.arrays:
            log.write("weight_error", draw.get_error_index(), error.ravel())
        log.finish(draw.program_block)
    return Perturbation(draw.position, error, log["factor"][draw.factor_slice])
