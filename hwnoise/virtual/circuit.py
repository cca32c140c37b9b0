"""The signal path from a virtual source to a virtual meter: an emulated neuron and its signal chain."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Bits, NonNegative, Positive, Settings
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, KeySource, derive_key, generator
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import NeuronSequence, Scale
from hwnoise.drivers.roles import Clock
from hwnoise.emulator.neurons.neurons import EmulatedNeurons
from hwnoise.kernels.jit import compile_kernel
from hwnoise.physics.slow_noise import advance_drift

_MAX_CHUNK_SIZE = 2**16
_MAX_DRIVE = 8.0
"""The magnitude of the normalised drive at which the element's output saturates."""


class SignalChain(Settings):
    """Signal chain settings. Variances are in normalised units and times in seconds."""

    delay: NonNegative = 0.0
    """The time from a drive to its response, in seconds."""
    jitter: NonNegative = 0.0
    """The standard deviation of the trigger time between bursts, in seconds."""
    bandwidth: Positive | None = None
    """The corner of a one-pole low-pass filter, in hertz."""
    d_floor: NonNegative = 0.0
    """The variance added to each sample of the meter."""
    d_drift: NonNegative = 0.0
    """The variance of the reading's drift."""
    drift_time: Positive = 100.0
    """The correlation time of `d_drift`, in seconds."""
    d_bias_drift: NonNegative = 0.0
    """The variance of the working point's drift, in normalised drive units."""
    bias_drift_time: Positive = 100.0
    """The correlation time of `d_bias_drift`, in seconds."""
    adc_bits: Bits | None = None
    """Overrides the meter's native resolution."""
    dark: float = 0.0
    """The reading without a signal."""
    latency: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The wall-clock time that a SCPI instrument spends on each message."""
    clock_error_ppm: Annotated[float, Field(ge=-10_000, le=10_000)] = 15.0
    """How much faster the meter's clock runs than true time, which a separate source keeps."""
    line_frequency: Literal[50, 60] = 50
    """The frequency of the mains, in hertz."""

    def convert_meter_time[T: (float, Array)](self, seconds: T) -> T:
        """Return the true duration of `seconds` on the meter's clock."""
        return seconds / (1 + 1e-6 * self.clock_error_ppm)


class VirtualClock(Clock):
    """A clock that advances only during measurements and waits, so that the seed determines the drift."""

    is_virtual = True
    _time = 0.0

    def get_time(self) -> float:
        return self._time

    def wait_until(self, deadline: float) -> None:
        self._time = max(self._time, deadline)

    def advance_time(self, seconds: float) -> None:
        self._time += seconds


@compile_kernel
def _apply_one_pole_filter(inputs: Array, pole: float, initial_state: float) -> Array:
    """Return y with y[0] = initial_state and y[k + 1] = pole * y[k] + inputs[k]."""
    states = np.empty(len(inputs) + 1)
    states[0] = initial_state
    for index in range(len(inputs)):
        states[index + 1] = pole * states[index] + inputs[index]
    return states


class _Drift:
    """An Ornstein-Uhlenbeck process in the time of `clock`, which also evolves between measurements."""

    def __init__(self, variance: float, time_constant: float, clock: Clock, key: Key) -> None:
        self._sigma, self._time_constant, self._clock = math.sqrt(variance), time_constant, clock
        self._state, self._update_time = self._sigma * generator(key).standard_normal(), 0.0

    def advance_slots(self, rng: np.random.Generator, slot_count: int, dwell: float) -> Array | float:
        """Advance over the idle time, then return the value in each slot."""
        if not self._sigma:
            return 0.0
        innovations, now = self._sigma * rng.standard_normal(slot_count + 1), self._clock.get_time()
        idle_decay = math.exp(-max(0.0, now - self._update_time) / self._time_constant)
        initial_drift = advance_drift(self._state, idle_decay, 1.0, innovations[0])
        decay = math.exp(-dwell / self._time_constant)
        drift = _apply_one_pole_filter(advance_drift(0.0, decay, 1.0, innovations[1:]), decay, initial_drift)
        self._state, self._update_time = drift[-1], now + slot_count * dwell
        return drift[1:]


@dataclass(frozen=True)
class Burst:
    """Levels that a source outputs for `dwell` seconds each, starting at the trigger."""

    levels: Array
    dwell: float


class Circuit:
    """The element between the instruments. Levels and readings are in physical units.

    Sources set `level` and `is_enabled`. Meters sample a burst or the steady state.
    """

    def __init__(
        self, model: NeuronModel, chain: SignalChain, drive: Scale, response: Scale, keys: KeySource
    ) -> None:
        self.chain = chain
        self.clock = VirtualClock()
        self.level = 0.0
        self.bias_level = 0.0
        """A second source's level, which adds to the drive."""
        self.is_enabled = False
        """Whether the element has an output: its light is on, or the source is connected to it."""
        self.trigger_inputs: list[Callable[[Burst], None]] = []
        self._drive_scale, self._response_scale = drive, response
        self._neurons = EmulatedNeurons(model, keys)
        self._model, self._power_ratio, self._simulated_power_ratio = model, 1.0, 1.0
        self._drift = _Drift(chain.d_drift, chain.drift_time, self.clock, derive_key(keys.seed, "drift"))
        bias_key = derive_key(keys.seed, "bias drift")
        self._bias_drift = _Drift(chain.d_bias_drift, chain.bias_drift_time, self.clock, bias_key)
        self.reseed_noise(derive_key(keys.seed, "circuit"))
        # Compile the kernels now; compiling during a query could exceed the driver's timeout.
        self._simulate_chunk(_apply_one_pole_filter(np.zeros(1), 0.0, 0.0))

    def reseed_noise(self, key: Key) -> None:
        """Draw all further noise from `key`, so that a resumed run never repeats its first blocks' noise."""
        self._rng = generator(derive_key(key, "chain"))
        self._sequences: dict[int, NeuronSequence] = {}

    def set_power_ratio(self, ratio: float) -> None:
        """Scale the noise-free output, as a laser's power does. The variance law applies to the result."""
        self._power_ratio = ratio

    def draw_key(self) -> Key:
        """Return a new key for noise that another object generates."""
        return int(self._rng.integers(2**63))

    def _simulate_chunk(self, drive: Array) -> Array:
        # Pad to a power of two, so that a few cached sequences cover every burst length.
        size = 1 << max(4, (len(drive) - 1).bit_length())
        if size not in self._sequences:
            self._sequences[size] = self._neurons.start(self.draw_key(), 1, size)
        padded_drive = np.zeros((1, size))
        padded_drive[0, : len(drive)] = drive
        return np.asarray(self._sequences[size].step(padded_drive).values[0, : len(drive)])

    def _simulate_outputs(self, levels: Array, dwell: float) -> Array:
        """Return the element's normalised output in each slot."""
        if not (self.is_enabled and self._power_ratio):
            return np.zeros(len(levels))
        if self._power_ratio != self._simulated_power_ratio:
            model = self._model.replace(gain=self._model.gain * self._power_ratio)
            self._neurons, self._sequences = EmulatedNeurons(model, self._neurons.keys), {}
            self._simulated_power_ratio = self._power_ratio
        drive = (levels + self.bias_level - self._drive_scale.offset) / self._drive_scale.gain
        drive = drive + self._bias_drift.advance_slots(self._rng, len(levels), dwell)
        drive = drive.clip(-_MAX_DRIVE, _MAX_DRIVE)
        starts = range(0, len(drive), _MAX_CHUNK_SIZE)
        chunks = [self._simulate_chunk(drive[start : start + _MAX_CHUNK_SIZE]) for start in starts]
        return np.asarray(np.concatenate(chunks) + self._drift.advance_slots(self._rng, len(levels), dwell))

    def apply_detector(self, outputs: Array) -> Array:
        """Add the dark level and the noise floor to normalised `outputs`, and convert to physical units."""
        scale = self._response_scale
        noise = math.sqrt(self.chain.d_floor) * self._rng.standard_normal(len(outputs))
        return np.asarray(scale.offset + scale.gain * (outputs + self.chain.dark + noise))

    def normalise_readings(self, readings: Array) -> Array:
        return np.asarray((readings - self._response_scale.offset) / self._response_scale.gain)

    def sample_burst(self, burst: Burst, times: Array) -> Array:
        """Apply `burst`, and sample the response at `times`, in ascending seconds from the trigger."""
        chain, dwell = self.chain, burst.dwell
        delay = chain.delay + (chain.jitter * self._rng.standard_normal() if chain.jitter else 0.0)
        positions = (times - delay) / dwell
        first_slot = min(math.floor(positions[0]), 0) - 1
        # Slots before and after the burst are at the idle level, with independent noise.
        levels = np.full(max(math.floor(positions[-1]) + 1, len(burst.levels)) - first_slot, self.level)
        levels[-first_slot : len(burst.levels) - first_slot] = burst.levels
        outputs = self._simulate_outputs(levels, dwell)
        slot_starts = np.floor(positions)
        slot_indices = slot_starts.astype(np.intp) - first_slot
        samples = outputs[slot_indices]
        if chain.bandwidth:
            rate = 2 * math.pi * chain.bandwidth * dwell
            edge_values = _apply_one_pole_filter(outputs * -math.expm1(-rate), math.exp(-rate), outputs[0])
            samples += (edge_values[slot_indices] - samples) * np.exp(rate * (slot_starts - positions))
        self.clock.advance_time(len(burst.levels) * dwell)
        return self.apply_detector(samples)

    def sample_steady_state(self, sample_count: int, dwell: float) -> Array:
        """Return `sample_count` settled readings at the idle level, `dwell` seconds apart."""
        outputs = self._simulate_outputs(np.full(sample_count, self.level), dwell)
        self.clock.advance_time(sample_count * dwell)
        return self.apply_detector(outputs)

    def compute_adc_step(self, span: float, native_bits: int) -> float:
        """Return the quantisation step over `span`. The chain's `adc_bits` overrides `native_bits`."""
        return span / (1 << (self.chain.adc_bits or native_bits))
