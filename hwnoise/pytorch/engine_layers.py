"""Analog layers that multiply by the matrices which an experiment has programmed."""

import copy
import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, KeySource, derive_key
from hwnoise.device.mapping.tile_states import TileState, compact_state
from hwnoise.device.mapping.tiled_matrix import TiledMatrix
from hwnoise.device.mapping.weights import split_axis
from hwnoise.inference.engines import base
from hwnoise.inference.engines.optical_product import is_optical
from hwnoise.inference.engines.synapse_crossbar import SynapseTile
from hwnoise.pytorch.analog_layer import AnalogLayer
from hwnoise.pytorch.conversion import attach_layers
from hwnoise.pytorch.fused import FusedMultiplier, OpticalMultiplier
from hwnoise.pytorch.hardware import Hardware, LayerReading
from hwnoise.pytorch.multipliers import CrossbarMultiplier, Multiplier, Product, TensorMultiplier

# The experiment guards its device, and resolves the converters.
_HARDWARE = Hardware(Device("experiment", "emulator", KeySource(0)), None, {"adc_bound": None})


@dataclass
class _GenericMultiplier(Multiplier):
    programmed: base.AnalogLayer

    def multiply_groups(self, vectors: Tensor, key: Key) -> Product:
        matrix, parts, fractions = self.programmed.matrix, [], []
        for index, group in enumerate(vectors.cpu().numpy()):
            readings = matrix.multiply_inputs(group, derive_key(key, index), self.programmed.time)
            output_count = readings.values.shape[1]
            parts.append(readings.values[:, split_axis(output_count, output_count // len(vectors))[index]])
            fractions.append(np.mean(readings.clipped_fractions))
        return Product(torch.from_numpy(np.stack(parts)).to(vectors), float(np.mean(fractions)))


def _truncate_variance(state: TileState) -> TileState:
    """Return `state` with a bfloat16 read variance, as uint16. A deviation changes by 0.2% at most."""
    if state.read_variance is None:
        return state
    variance = torch.from_numpy(np.require(state.read_variance, requirements="W")).bfloat16()
    return state._replace(read_variance=variance.view(torch.uint16).numpy())


def _restore_variance(state: TileState) -> TileState:
    if state.read_variance is None or state.read_variance.dtype != np.uint16:
        return state
    return state._replace(
        read_variance=torch.from_numpy(state.read_variance).view(torch.bfloat16).float().numpy()
    )


class _MatrixReading:
    """The equivalent of `LayerReading` for a matrix that is already programmed.

    With `is_compact`, weights and variances take 1.5 times the layer's memory instead of twice, at the cost
    of building the multiplier again in each pass.
    """

    def __init__(self, programmed: base.AnalogLayer, input_count: int, is_compact: bool) -> None:
        self.programmed, self._input_count, self._is_compact = programmed, input_count, is_compact
        self._states: list[TileState] | None = None
        self._multiplier: Multiplier | None = None
        self.is_on_crossbar, self.is_standard_product, self._is_transient = True, False, False
        if isinstance(tile := programmed.matrix, SynapseTile):
            has_variance = any(state.read_variance is not None for state in self._read_states(tile))
            has_converters = (
                tile.readout.dac_steps or tile.readout.output_variance or tile.readout.bound < math.inf
            )
            self.is_on_crossbar, self.is_standard_product = False, not (has_variance or has_converters)
            self._is_transient = is_compact and has_variance and not tile.readout.dac_steps

    def _read_states(self, tile: SynapseTile) -> list[TileState]:
        if self._states is None:
            states = copy.copy(tile.states).read_states(self.programmed.time)  # the copy leaves no cache
            self._states = [compact_state(state, tile.tile_inputs) for state in states]
            self._states = list(map(_truncate_variance, self._states)) if self._is_compact else self._states
        return self._states

    def read_matrix(self) -> Tensor:
        weights: Array
        if isinstance(matrix := self.programmed.matrix, SynapseTile):
            first, *others = (state.weights for state in self._read_states(matrix))
            weights = sum(others, first)
        else:
            one_hot = np.eye(self._input_count, dtype=np.float32)
            weights = matrix.multiply_inputs(one_hot, self.programmed.key, self.programmed.time).values.T
        return torch.from_numpy(np.require(weights, requirements="W"))

    def get_multiplier(self, inputs: Tensor, group_count: int, adc_bound: float | None) -> Multiplier:
        is_fusable = inputs.is_cpu and inputs.dtype == torch.float32 and group_count == 1
        if isinstance(matrix := self.programmed.matrix, TiledMatrix):
            if is_fusable and is_optical(matrix):
                self._multiplier = self._multiplier or OpticalMultiplier(matrix, self.programmed.time)
                return self._multiplier
            return CrossbarMultiplier(_HARDWARE.device, matrix, self.programmed.time)
        if not isinstance(matrix, SynapseTile):
            return _GenericMultiplier(self.programmed)
        if self._multiplier is None:
            states = list(map(_restore_variance, self._read_states(matrix)))
            if is_fusable:
                self._multiplier = FusedMultiplier(states, matrix.tile_inputs, matrix.readout)
            else:
                self._multiplier = TensorMultiplier(states, matrix.tile_inputs, matrix.readout, inputs)
            self._states = self._states if self._is_transient else None
        return self._multiplier

    def release_multiplier(self) -> None:
        if self._is_transient:
            self._multiplier = None


class EngineLayer(AnalogLayer):
    """An `AnalogLayer` for inference, whose programming and read noise are set from outside."""

    _reading: _MatrixReading | None = None
    _weights: Tensor | None = None

    def has_matrix(self, programmed: base.AnalogLayer | None) -> bool:
        if self._reading is None or programmed is None:
            return False
        held = self._reading.programmed
        return held.matrix is programmed.matrix and held.time == programmed.time

    def release_matrix(self) -> None:
        self._reading, self._weights, self.is_enabled = None, None, False

    def set_matrix(self, programmed: base.AnalogLayer, is_compact: bool) -> None:
        """Multiply by `programmed` in the next pass, with the read noise of its key."""
        self._reading = self._reading or _MatrixReading(programmed, self.layer.shape[1], is_compact)
        self._reading.release_multiplier()
        self.key, self.neuron_noise, self.is_enabled = programmed.key, programmed.neuron_noise, True
        self.reset_reads()

    def start_pass(self) -> None:
        """Do nothing, because `set_matrix` has prepared the pass."""

    @property
    def reading(self) -> LayerReading:
        return cast(LayerReading, self._reading)

    def read_weights(self) -> Tensor:
        if self._weights is None:
            self._weights = self.layer.layout.from_matrix(self.reading.read_matrix()).to(self.parameter)
        return self._weights

    def compute_product(self, *arguments: Any, **keywords: Any) -> Tensor:
        outputs = super().compute_product(*arguments, **keywords)
        if self._reading is not None and self.product_count == 1:  # a recurrence keeps its multiplier
            self._reading.release_multiplier()
        return outputs


def attach_engine_layers(module: nn.Module) -> list[EngineLayer]:
    """Give every layer of `module` an `EngineLayer`, in place. Each is digital until it gets a matrix."""
    layers = cast(list[EngineLayer], attach_layers(module, _HARDWARE, None, 0, EngineLayer))
    for layer in layers:
        layer.release_matrix()
    return layers
