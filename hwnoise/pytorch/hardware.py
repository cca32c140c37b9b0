"""The device of a converted module, and one reading of a layer that is programmed on it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import Key
from hwnoise.device.mapping.converters import build_readout
from hwnoise.device.mapping.crossbar_synapses import CrossbarSynapses, CrossbarWeights
from hwnoise.device.mapping.stored_tiles import StateCache, build_tiled_matrix
from hwnoise.device.mapping.tile_states import StateValues, compact_state
from hwnoise.device.mapping.tiled_matrix import TiledMatrix
from hwnoise.device.synapses import StoredValues, Synapses
from hwnoise.physics.readout import Readout
from hwnoise.pytorch.fused import FusedMultiplier
from hwnoise.pytorch.multipliers import CrossbarMultiplier, Multiplier, TensorMultiplier


@dataclass(frozen=True, eq=False)
class Hardware:
    """What all layers of a converted module share."""

    device: Device
    store: Synapses | None
    """None for a device with neurons alone, on which the weights stay exact."""
    converters: Mapping[str, Any]
    """Resolved `ConverterOptions`."""

    def __deepcopy__(self, memo: object) -> Self:
        """Return this object, because a copy of a module runs on the same device."""
        return self

    @property
    def has_crossbar(self) -> bool:
        return isinstance(self.store, CrossbarSynapses)

    @property
    def tile_inputs(self) -> int | None:
        return None if self.store is None else self.store.tile_inputs


class LayerReading:
    """A programmed layer, `time` seconds after programming.

    `get_stored` returns the programming for the targets[output, input] of `get_targets`. It is called again
    after `release_states`.
    """

    def __init__(
        self,
        hardware: Hardware,
        get_targets: Callable[[], Array],
        get_stored: Callable[[Array], StoredValues],
        time: float,
    ) -> None:
        self._hardware, self._get_targets, self._get_stored, self._time = (
            hardware,
            get_targets,
            get_stored,
            time,
        )
        self._multipliers: dict[tuple[object, ...], Multiplier] = {}
        self._stored: StoredValues | None = None
        stored, readout = self._read_stored(), build_readout(hardware.converters, 1.0)
        self.is_on_crossbar = not isinstance(stored, StateValues)
        self.is_standard_product = (
            isinstance(stored, StateValues)
            and all(state.read_variance is None for state in stored.states)
            and not (readout.dac_steps or readout.output_variance or readout.bound < math.inf)
        )
        """Whether an exact product with `read_matrix()` has all the errors of the device."""

    def _read_stored(self) -> StoredValues:
        if self._stored is None:
            targets, tile_inputs = self._get_targets(), self._hardware.tile_inputs
            with self._hardware.device.guard():
                stored = self._get_stored(targets)
                if not isinstance(stored, CrossbarWeights | StateValues):
                    # The cells take several times the memory of their states.
                    states = StateCache(stored, targets).read_states(self._time)
                    stored = StateValues([compact_state(state, tile_inputs) for state in states], tile_inputs)
            self._stored = stored
        return self._stored

    def release_states(self) -> None:
        """Free the weights that the multipliers have copied."""
        self._stored = None

    def read_matrix(self) -> Tensor:
        """Return the effective weights[output, input] on the CPU. A crossbar may have to measure them."""
        with self._hardware.device.guard():
            return torch.from_numpy(np.require(self._read_stored().values(self._time), requirements="W"))

    def _build_tiled_matrix(self, readout: Readout) -> TiledMatrix:
        return build_tiled_matrix(
            self._read_stored(), self._get_targets(), self._hardware.tile_inputs, readout
        )

    def calibrate_adc_bound(self, vectors: Tensor, key: Key) -> float:
        """Return the ADC bound with the minimum output error for the sample vectors[vector, input]."""
        converters = self._hardware.converters
        matrix, inputs = self._build_tiled_matrix(build_readout(converters)), vectors.cpu().double().numpy()
        with self._hardware.device.guard():
            return matrix.calibrate_adc_bound(inputs, converters["adc_bits"], key, self._time)

    def _build_multiplier(self, inputs: Tensor, group_count: int, readout: Readout) -> Multiplier:
        if not isinstance(stored := self._read_stored(), StateValues):
            return CrossbarMultiplier(self._hardware.device, self._build_tiled_matrix(readout), self._time)
        if inputs.is_cpu and inputs.dtype == torch.float32 and group_count == 1:
            return FusedMultiplier(stored.states, stored.tile_inputs, readout)
        return TensorMultiplier(stored.states, stored.tile_inputs, readout, inputs)

    def get_multiplier(self, inputs: Tensor, group_count: int, adc_bound: float | None) -> Multiplier:
        """Return the cached multiplier for the dtype and accelerator of `inputs`."""
        signature = inputs.device, inputs.dtype, group_count, adc_bound
        if signature not in self._multipliers:
            readout = build_readout(self._hardware.converters, adc_bound)
            self._multipliers[signature] = self._build_multiplier(inputs, group_count, readout)
        return self._multipliers[signature]
