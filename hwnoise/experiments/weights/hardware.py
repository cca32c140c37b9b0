"""Programs the layers of an analog inference run, scores the model on them, and logs what a bench stored."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.crossbar import ProgrammedTile
from hwnoise.device.keys import derive_key
from hwnoise.device.layer_noise import scale_neuron_noise
from hwnoise.device.mapping.cell_synapses import SlicedWeights
from hwnoise.device.mapping.converters import build_readout
from hwnoise.device.mapping.crossbar_synapses import CrossbarSynapses, CrossbarWeights
from hwnoise.device.mapping.stored_tiles import SliceState, StateCache, build_tiled_matrix
from hwnoise.device.synapses import ExactValues, StoredValues, Synapses
from hwnoise.experiments.weights.run_inputs import get_array_names
from hwnoise.experiments.weights.scored_run import describe_time_dependence, log_layer_note
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.synapse_crossbar import SynapseTile
from hwnoise.inference.evaluator import AnalogEvaluation, Evaluator
from hwnoise.physics.readout import Readout
from hwnoise.runfile.log import RunLog

_NOTE_SAMPLE_SIZE = 16
_QUANTITY_COUNT = len(SliceState._fields)
"""The logged quantities per weight slice. Earlier run files lack the last one, the offset."""


@dataclass
class _LoggedWeights(StoredValues):
    """What a bench stored, from the log's table[quantity, time, output, input]. NaN encodes None."""

    table: Array
    times: list[float]

    def _read_optional(self, quantity: int, time: float) -> Array | None:
        values = np.asarray(self.table[quantity, self.times.index(time)])
        return None if np.isnan(values.flat[0]) else values

    def values(self, time: float = 0.0) -> Array:
        return np.asarray(self.table[0, self.times.index(time)])

    def read_variance(self, time: float = 0.0) -> Array | None:
        return self._read_optional(1, time)

    def full_scale(self, time: float = 0.0) -> Array | None:
        return self._read_optional(2, time)

    def compute_offset(self, time: float = 0.0) -> Array | None:
        return self._read_optional(3, time) if len(self.table) > 3 else None


class _RepeatedStates(StateCache):
    """Repeats an emulator's programming for each reading, because its cells take much more memory."""

    def __init__(self, program_for_time: Callable[[float], StoredValues], target_weights: Array) -> None:
        super().__init__(ExactValues(target_weights), target_weights)
        self._program_for_time = program_for_time

    def read_states(self, time: float) -> list[SliceState]:
        return StateCache(self._program_for_time(time), self._target_weights).read_states(time)


class ProgrammedLayer(NamedTuple):
    matrix: ProgrammedTile
    stored: StoredValues
    adc_bound: float | None = None
    """The calibrated bound; None unless `adc_bound="calibrate"`."""


class Hardware:
    """The selected layers of a run on `store`, or with exact weights if that is None.

    Each `index` parameter is an index into the selected layers.
    """

    def __init__(self, store: Synapses | None, log: RunLog, evaluator: Evaluator) -> None:
        self._store, self._log, self._evaluator = store, log, evaluator
        self._settings: Mapping[str, Any] = log.settings
        self._positions, self._logs_notes = log["layer_position"].tolist(), True
        self._layers = [evaluator.model.layers[position] for position in self._positions]
        self._sample_inputs = (
            self._collect_sample_inputs() if log.settings["adc_bound"] == "calibrate" else {}
        )

    def build_variant(self, store: Synapses | None, changes: Mapping[str, Any]) -> Hardware:
        """Return the same layers, model and keys on another `store`, with `changes` to the settings."""
        variant = copy.copy(self)
        variant._store, variant._settings, variant._logs_notes = store, {**self._settings, **changes}, False
        return variant

    def count_tiles(self) -> list[int]:
        return [
            self._store.count_tiles(layer.shape) if self._store and is_analog else 1
            for layer, is_analog in zip(self._layers, self._log["is_analog"], strict=True)
        ]

    def _get_block(self, trial: int, index: int) -> int:
        """Return the block that logs a bench's weights, so that a resume does not write them again."""
        return 1 + self._log[get_array_names(self._log.settings)[0]].size + trial * len(self._layers) + index

    def _is_logged(self, trial: int, index: int) -> bool:
        return "stored" in self._log.record.arrays and self._log.is_done(self._get_block(trial, index))

    def log_write_estimate(self, trials: list[int]) -> None:
        indices = np.flatnonzero(self._log["is_analog"]).tolist()
        pending = [index for trial in trials for index in indices if not self._is_logged(trial, index)]
        if self._store:
            self._store.log_write_estimate([self._layers[index].shape for index in pending])

    def program_layers(self, trial: int, indices: Iterable[int] | None = None) -> dict[int, ProgrammedLayer]:
        """Return the layers at `indices`, by default all."""
        indices = range(len(self._layers)) if indices is None else indices
        return {index: self._program_layer(trial, index) for index in indices}

    def _program_layer(self, trial: int, index: int) -> ProgrammedLayer:
        log, layer, is_analog = self._log, self._layers[index], self._log["is_analog"][index]
        store, weights, first_time = (
            self._store if is_analog else None,
            layer.matrix,
            float(log["time"].min()),
        )
        tile_inputs, bound = store.tile_inputs if store else None, None
        readout = build_readout(self._settings) if is_analog else Readout()
        is_repeated = self._evaluator.model.releases_cells and not isinstance(store, CrossbarSynapses)
        states: StateCache
        if store and store.repeatable and is_repeated:
            states = _RepeatedStates(functools.partial(self._program_for_time, store, trial, index), weights)
        else:
            states = StateCache(self._store_weights(store, trial, index), weights)
        matrix = build_tiled_matrix(stored := states.stored, weights, tile_inputs, readout)
        inputs = self._sample_inputs.get(self._positions[index])  # None for a layer that is never used
        if is_analog and self._settings["adc_bound"] == "calibrate" and inputs is not None:
            if store and isinstance(states, _RepeatedStates):
                first_reading = self._program_for_time(store, trial, index, first_time)
                matrix = build_tiled_matrix(first_reading, weights, tile_inputs, readout)
            key = derive_key(log.key, "adc", index, trial)
            bound = matrix.calibrate_adc_bound(inputs, self._settings["adc_bits"], key, first_time)
            readout = build_readout(self._settings, bound)
        if isinstance(stored, CrossbarWeights):
            return ProgrammedLayer(copy.replace(matrix, readout=readout), stored, bound)
        return ProgrammedLayer(SynapseTile(states, tile_inputs, readout), stored, bound)

    def _collect_sample_inputs(self) -> dict[int, Array]:
        images, key = self._log.record.arrays.get("calibration_images"), derive_key(self._log.key, "sample")
        return self._evaluator.sample_layer_inputs(self._positions, images, key)

    def _program_for_time(self, store: Synapses, trial: int, index: int, time: float) -> StoredValues:
        log, layer = self._log, self._layers[index]
        weights = np.ascontiguousarray(layer.matrix, np.float32)
        key = derive_key(log.key, "program", layer.name, trial)
        stored = store.program_for_time(weights, key, time)
        if self._logs_notes:
            self._log_pulse_count(stored, trial, index)
        if self._logs_notes and trial == 0:
            sample = store.program(weights[:_NOTE_SAMPLE_SIZE].copy(), key)
            log_layer_note(
                log, index, stored, 0.0, describe_time_dependence(sample, float(log["time"].max()))
            )
        return stored

    def _store_weights(self, store: Synapses | None, trial: int, index: int) -> StoredValues:
        """Program a layer, or return the weights that a bench stored for it before an interruption."""
        log, layer, times = self._log, self._layers[index], self._log["time"].tolist()
        start = sum(previous.weight_count for previous in self._layers[:index])
        columns = slice(start, start + layer.weight_count)
        if not self._is_logged(trial, index):
            weights = np.ascontiguousarray(layer.matrix, np.float32)
            key = derive_key(log.key, "program", layer.name, trial)
            stored = store.program(weights, key) if store else ExactValues(weights)
            if store and trial == 0 and self._logs_notes and not isinstance(store, CrossbarSynapses):
                log_layer_note(log, index, stored, max(times))
            if "stored" not in log.record.arrays:
                return stored
            self._log_weights(stored, trial, index, columns)
        table = log["stored"][trial, :, :, columns].reshape(-1, len(times), *layer.shape)
        starts = range(0, len(table) if store else 1, _QUANTITY_COUNT)
        return SlicedWeights([_LoggedWeights(table[row : row + _QUANTITY_COUNT], times) for row in starts])

    def _log_weights(self, stored: StoredValues, trial: int, index: int, columns: slice) -> None:
        log, shape = self._log, self._layers[index].shape
        readers = [
            reader
            for part in stored.list_slices()
            for reader in (part.values, part.read_variance, part.full_scale, part.compute_offset)
        ]
        for quantity, read_values in enumerate(readers[: log["stored"].shape[1]]):
            for step, time in enumerate(log["time"].tolist()):
                if (values := read_values(time)) is not None:
                    log.write(
                        "stored", (trial, quantity, step, columns), np.broadcast_to(values, shape).ravel()
                    )
        self._log_pulse_count(stored, trial, index)
        log.finish(self._get_block(trial, index))

    def _log_pulse_count(self, stored: StoredValues, trial: int, index: int) -> None:
        if "pulse_count" in self._log.record.arrays and (count := stored.pulse_count) is not None:
            self._log.write("pulse_count", (index, trial), count)

    def log_programming(self, layers: Mapping[int, ProgrammedLayer], trial: int) -> None:
        """Log what is known only after a product, because a reused array is programmed as it is read."""
        for index, layer in layers.items():
            self._log_pulse_count(layer.stored, trial, index)
            if layer.adc_bound is not None:
                self._log.write("adc_bound", (index, trial), layer.adc_bound)
            if trial == 0 and isinstance(layer.stored, CrossbarWeights):
                log_layer_note(self._log, index, layer.stored, 0.0)

    def score_layers(
        self, layers: Mapping[int, ProgrammedLayer], trial: int, step: int, *, measures_error: bool = False
    ) -> AnalogEvaluation:
        """Return the score at time index `step` with `layers` in hardware, and all others digital."""
        log, scale, analog, reused = self._log, self._settings["neuron_scale"], {}, {}
        is_reused = isinstance(self._store, CrossbarSynapses) and not self._store.crossbar.retains_tiles
        for index in layers:
            position, layer = self._positions[index], self._layers[index]
            terms = self._settings["neuron_noise"] if log["has_neuron_noise"][index] else {}
            noise = scale_neuron_noise(terms, scale)
            key = derive_key(log.key, "read", layer.name, trial, step)
            analog[position] = AnalogLayer(layers[index].matrix, key, float(log["time"][step]), noise)
            if is_reused and log["is_analog"][index]:
                reused[position] = layer.shape[0]
        return self._evaluator.score_analog(analog, reused, measures_error=measures_error)
