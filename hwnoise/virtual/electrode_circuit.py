"""A memristive network between a virtual source and the channels of virtual meters."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from hwnoise.core.types import Array
from hwnoise.device.keys import KeySource
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.virtual.circuit import Burst, Circuit, SignalChain
from hwnoise.virtual.memristive_network import advance_network, build_network

_MIN_WIRES = 40
_STEPS_PER_SLOT = 2
_IDLE_INTERVAL, _MAX_IDLE_STEPS = 5e-4, 400
_TAIL_SLOTS = 16


class ElectrodeChain(SignalChain):
    node_count: Annotated[int, Field(ge=1, le=64)] = 16
    """The number of electrodes that are read. Each touches one wire, and draws no current."""
    network_seed: Annotated[int, Field(ge=0, le=2**62)] = 0
    """Determines the wires and junctions. It is independent of the device's seed."""
    d_conductance: Annotated[float, Field(ge=0, le=1)] = 1e-5
    """The variance of the white noise on the logarithm of each junction's conductance."""


class ElectrodeCircuit(Circuit):
    """The network keeps its state between measurements, and evolves in the time of the virtual clock."""

    chain: ElectrodeChain

    def __init__(self, chain: ElectrodeChain, drive: Scale, response: Scale, keys: KeySource) -> None:
        self.network = build_network(max(_MIN_WIRES, 2 * chain.node_count + 2), chain.network_seed)
        self.groups: list[ChannelGroup] = []
        self._states = np.zeros(len(self.network.junctions))
        self._update_time, self._level = 0.0, 0.0
        super().__init__(NeuronModel(), chain, drive, response, keys)
        self.trigger_inputs.append(self._handle_trigger)
        self.simulate_levels(np.zeros(1), 0.0)  # compiling during a query could exceed the driver's timeout

    @property
    def level(self) -> float:
        return self._level

    @level.setter
    def level(self, level: float) -> None:
        self._advance_to_now()
        self._level = level

    def simulate_levels(self, levels: Array, interval: float, has_noise: bool = True) -> Array:
        """Return the volts, as [level, electrode], at the start of each `interval`."""
        shape, sigma = (len(levels), len(self._states)), has_noise * math.sqrt(self.chain.d_conductance)
        factors = np.exp(sigma * self._rng.standard_normal(shape)) if sigma else np.ones(shape)
        voltages = advance_network(self.network, self._states, levels, interval, factors)
        return voltages[:, : self.chain.node_count]

    def _advance_to_now(self) -> None:
        duration, self._update_time = self.clock.get_time() - self._update_time, self.clock.get_time()
        if duration > 0:
            step_count = min(math.ceil(duration / _IDLE_INTERVAL - 1e-6) or 1, _MAX_IDLE_STEPS)
            self.simulate_levels(np.full(step_count, self._level), duration / step_count, has_noise=False)

    def read_electrodes(self) -> Array:
        """Return one reading of each electrode at the present level."""
        self._advance_to_now()
        return self.apply_detector(
            self.normalise_readings(self.simulate_levels(np.full(1, self.level), 0.0)[0])
        )

    def _handle_trigger(self, burst: Burst) -> None:
        self._advance_to_now()
        levels = np.pad(burst.levels, (1, _TAIL_SLOTS), constant_values=self.level).repeat(_STEPS_PER_SLOT)
        self._burst_outputs = self.normalise_readings(
            self.simulate_levels(levels, burst.dwell / _STEPS_PER_SLOT)
        )
        self.clock.advance_time(len(levels) * burst.dwell / _STEPS_PER_SLOT)
        self._update_time = self.clock.get_time()
        for group in self.groups:
            for trigger_input in group.trigger_inputs:
                trigger_input(burst)

    def sample_electrodes(self, burst: Burst, times: Array, electrodes: range) -> Array:
        """Return readings[electrode, time] of the latest burst, or of the idle level if `burst` is empty."""
        if not len(burst.levels):
            return np.repeat(self.read_electrodes()[electrodes, None], len(times), axis=1)
        steps = np.floor(((times - self.chain.delay) / burst.dwell + 1) * _STEPS_PER_SLOT).astype(np.intp)
        steps = steps.clip(0, len(self._burst_outputs) - 1)
        return np.array([self.apply_detector(self._burst_outputs[steps, index]) for index in electrodes])


class ChannelGroup(Circuit):
    """The electrodes that are wired to one oscilloscope. All groups sample one simulation of each burst."""

    def __init__(self, circuit: ElectrodeCircuit, electrodes: range) -> None:
        self.chain, self.clock, self.trigger_inputs = circuit.chain, circuit.clock, []
        self._circuit, self._electrodes = circuit, electrodes
        circuit.groups.append(self)

    def sample_burst(self, burst: Burst, times: Array) -> Array:
        return self._circuit.sample_electrodes(burst, times, self._electrodes)
