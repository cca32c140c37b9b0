"""Noise mitigation at the cost of more readings. It wraps any neurons, including a bench's."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.averaged_source import average_source
from hwnoise.device.coupling import CoupledNeurons
from hwnoise.device.device import Device
from hwnoise.device.keys import Key
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.neurons import Neurons, NeuronSequence, Readings, Trajectory
from hwnoise.device.reservoir import Reservoir, UniformCoupling

CopyCount = Annotated[int, Field(ge=1, le=4096)]
_MAX_FOLDED_ENTRIES = 2**19
"""Above this size of the folded w_res, the generic loop over `step` is faster."""


class Mitigation(Settings):
    averaging: CopyCount = 1
    """Each value is the mean of this many consecutive reads."""
    pooling: CopyCount = 1
    """Each value is the mean of this many neurons under one drive."""
    ghost: bool = False
    """Add a reference neuron without input, and subtract its reading from all others."""
    ghost_drive: float | None = None
    """The ghost's drive; by default the rest drive."""

    def count_elements(self, n: int) -> int:
        return n * self.pooling + self.ghost


class MitigatedNeurons(Neurons):
    def __init__(self, inner: Neurons, mitigation: Mitigation) -> None:
        super().__init__(inner.keys)
        self.inner, self.mitigation = inner, mitigation
        self.layout, self.drive_range = inner.layout, inner.drive_range
        self.drive_scale, self.response_scale = inner.drive_scale, inner.response_scale
        self.scarce_readings = inner.scarce_readings
        if inner.channel_count is not None:
            self.channel_count = (inner.channel_count - mitigation.ghost) // mitigation.pooling
        self.ghost_drive = inner.rest_drive if mitigation.ghost_drive is None else mitigation.ghost_drive
        if mitigation.ghost_drive is not None and not mitigation.ghost:
            raise InputError(
                f"ghost_drive needs ghost=true, but is {mitigation.ghost_drive:g} with ghost=false."
            )
        if (bounds := inner.drive_range) and not bounds[0] <= self.ghost_drive <= bounds[1]:
            raise InputError(
                f"ghost_drive must lie between {bounds[0]:g} and {bounds[1]:g}, not {self.ghost_drive:g}."
            )

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        return _MitigatedSequence(self, self.inner.start(key, repeats, self.mitigation.count_elements(n)), n)

    def estimate_step_duration(self, repeats: int, n: int) -> float:
        return self.mitigation.averaging * self.inner.estimate_step_duration(
            repeats, self.mitigation.count_elements(n)
        )


def apply_mitigation(device: Device, mitigation: Mitigation) -> None:
    """Wrap the device's state source if it has one, and otherwise its neurons."""
    if not device.has_state_source:
        device.neurons = MitigatedNeurons(device.neurons, mitigation)
    elif unsupported := sorted(mitigation.to_dict().keys() - {"averaging"}):
        raise InputError(
            f"{unsupported[0]} needs a recurrence in software; {device.name} supports averaging."
        )
    else:
        device.state_source = average_source(device.state_source, mitigation.averaging)


def build_noise_free_neurons(neurons: Neurons) -> Neurons | None:
    """Return `neurons` with the same bandwidth and no noise, or None if their model is unknown."""
    if isinstance(neurons, MitigatedNeurons):
        inner = build_noise_free_neurons(neurons.inner)
        return inner and MitigatedNeurons(inner, neurons.mitigation)
    if isinstance(neurons, CoupledNeurons):  # The reference has an exact coupling matrix.
        return build_noise_free_neurons(neurons.inner)
    if isinstance(neurons, ModelledNeurons):
        return neurons.replace_model(neurons.model.disable_noise())
    return None


class _MitigatedSequence(NeuronSequence):
    """Pooling and the ghost are linear maps around the neurons, so they fold into the matrices."""

    def __init__(self, neurons: MitigatedNeurons, inner: NeuronSequence, n: int) -> None:
        super().__init__(neurons, inner.repeats, n)
        self._inner, self._mitigation, self._ghost_drive = inner, neurons.mitigation, neurons.ghost_drive

    def _expand_to_elements(self, per_neuron: Array, ghost_value: float) -> Array:
        padding = [(0, 0)] * (per_neuron.ndim - 1) + [(0, int(self._mitigation.ghost))]
        pooled = per_neuron.repeat(self._mitigation.pooling, axis=-1)
        return np.pad(pooled, padding, constant_values=ghost_value)

    def _group_by_pool(self, per_element: Array) -> Array:
        pooled = per_element[..., : self.n * self._mitigation.pooling]
        return pooled.reshape(*per_element.shape[:-1], self.n, self._mitigation.pooling)

    def _reduce_to_neurons(self, per_element: Array) -> Array:
        means: Array = self._group_by_pool(per_element).mean(axis=-1)
        return means - per_element[..., -1:] if self._mitigation.ghost else means

    def step(self, drive: ArrayLike) -> Readings:
        self._inner.reads = self._mitigation.averaging
        readings = self._inner.average_steps(
            self._expand_to_elements(self.check_drive(drive), self._ghost_drive)
        )
        flags = np.bitwise_or.reduce(self._group_by_pool(readings.flags), axis=-1)
        flags = flags | readings.flags[:, -1:] if self._mitigation.ghost else flags
        return Readings(
            self._reduce_to_neurons(readings.values), flags, self._group_by_pool(readings.times)[..., -1]
        )

    def run(self, reservoir: Reservoir, inputs: ArrayLike, *, record_states: bool = False) -> Trajectory:
        series = self._validate_run(reservoir, inputs)
        if self._count_folded_entries(reservoir) > _MAX_FOLDED_ENTRIES:
            return super().run(reservoir, series, record_states=record_states)
        self._inner.reads = self._mitigation.averaging * self.reads
        trajectory = self._inner.run(self._fold_reservoir(reservoir), series, record_states=record_states)
        states = None if trajectory.states is None else self._reduce_to_neurons(trajectory.states)
        saturated_count = trajectory.saturated // self._mitigation.pooling
        return Trajectory(trajectory.outputs, states, saturated_count, trajectory.flagged)

    def _count_folded_entries(self, reservoir: Reservoir) -> int:
        """Return the size of the folded w_res, in which pooling by m turns each entry into m^2 entries."""
        if self._inner.n == self.n:
            return 0
        entries = self.n**2 if isinstance(reservoir.w_res, UniformCoupling) else reservoir.entry_count
        return entries * self._mitigation.pooling**2

    def _fold_reservoir(self, reservoir: Reservoir) -> Reservoir:
        if self._inner.n == self.n:
            return reservoir
        from scipy import sparse

        pool_size = self._mitigation.pooling
        expansion = sparse.csr_array(sparse.kron(sparse.eye_array(self.n), np.ones((1, pool_size))))
        reduction = expansion.T / pool_size
        if self._mitigation.ghost:
            expansion.resize(self.n, self._inner.n)
            reduction = sparse.vstack([reduction, -np.ones((1, self.n))])
        coupling: Any = reservoir.w_res if sparse.issparse(reservoir.w_res) else reservoir.to_dense_coupling()
        return reservoir.replace(
            w_in=self._expand_to_elements(reservoir.w_in, 0.0),
            w_res=reduction @ coupling @ expansion,
            w_out=reduction @ reservoir.w_out,
            bias=self._expand_to_elements(reservoir.bias, self._ghost_drive),
        )
