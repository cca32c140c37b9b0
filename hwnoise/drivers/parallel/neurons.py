"""A parallel bench's channels as neurons."""

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.keys import Key, KeySource
from hwnoise.device.neurons import Layout, Neurons, NeuronSequence, Readings, Scale, Trajectory
from hwnoise.device.reservoir import Reservoir
from hwnoise.drivers.parallel.station import FrameStation
from hwnoise.drivers.roles import Samples

_MAX_STEP_VALUES = 2**26
_VIRTUAL_FRAME_TIME = 2e-4


class FrameNeurons(Neurons):
    """Neuron i is channel i, and each repeat is one frame."""

    channel_count: int

    def __init__(self, station: FrameStation, keys: KeySource) -> None:
        super().__init__(keys)
        self.station, timing = station, station.timing
        self.channel_count = timing.channel_count
        self.layout = Layout("parallel", timing.step_time or timing.slot_time, timing.slot_time)
        (low, high), (offset, full_scale) = timing.drive, timing.response
        self.drive_scale = Scale(station.instrument.source_unit, (high - low) / 2, timing.rest_level)
        self.response_scale = Scale(station.instrument.meter_unit, full_scale - offset, offset)

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        repeats, n = validate_integer("repeats", repeats), validate_integer("n", n)
        with self.station.shut_down_on_error():
            self.check_neuron_count(n)
        validate_integer("A step's reading count", repeats * n, 1, _MAX_STEP_VALUES)
        return _FrameSequence(self, key, repeats, n)

    def estimate_step_duration(self, repeats: int, n: int) -> float:
        if self.station.context.clock.is_virtual:
            return repeats * _VIRTUAL_FRAME_TIME
        return max(self.layout.step_time, repeats * self.layout.slot_time)

    def play_frames(self, drive: Array, key: Key | None = None) -> Samples:
        """Return the normalised readings for the normalised drive[frame, n]."""
        low, high = self.station.timing.drive
        # At a bound, the gain and the offset could round beyond a limit.
        levels = np.clip(self.drive_scale.offset + self.drive_scale.gain * drive, low, high)
        samples = self.station.play_frames(levels, key)
        return Samples(self._normalise_readings(samples.values), samples.flags, samples.times)

    def _normalise_readings(self, readings: Array) -> Array:
        return (readings - self.response_scale.offset) / self.response_scale.gain

    def read_dark_frames(self, key: Key, frame_count: int) -> Array | None:
        if not self.station.timing.dark:
            return None
        return self._normalise_readings(self.station.read_dark_frames(frame_count, key))


class _FrameSequence(NeuronSequence):
    neurons: FrameNeurons

    def __init__(self, neurons: FrameNeurons, key: Key, repeats: int, n: int) -> None:
        super().__init__(neurons, repeats, n)
        self._key = key
        self._start_time: float | None = None
        self._next_step_time = -np.inf

    def step(self, drive: ArrayLike) -> Readings:
        station = self.neurons.station
        with station.shut_down_on_error():
            drives = self.check_drive(drive)
            station.context.clock.wait_until(self._next_step_time)
        samples = self.neurons.play_frames(drives, self._key if self._start_time is None else None)
        if self._start_time is None:
            self._start_time = float(samples.times[0])
        self._next_step_time = samples.times[0] + (station.timing.step_time or 0.0)
        times = np.broadcast_to(samples.times[:, None] - self._start_time, drives.shape)
        return Readings(samples.values, samples.flags, times)

    def run(self, reservoir: Reservoir, inputs: ArrayLike, *, record_states: bool = False) -> Trajectory:
        with self.neurons.station.shut_down_on_error():
            return super().run(reservoir, inputs, record_states=record_states)
