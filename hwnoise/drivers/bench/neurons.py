"""A bench's single element as time-multiplexed neurons."""

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.keys import Key, KeySource
from hwnoise.device.neurons import Layout, Neurons, NeuronSequence, Readings, Scale, Trajectory
from hwnoise.device.reservoir import Reservoir
from hwnoise.drivers.bench.element_station import ElementStation
from hwnoise.drivers.roles import Samples

_MAX_STEP_SLOTS = 2**26


class BenchNeurons(Neurons):
    def __init__(self, station: ElementStation, keys: KeySource) -> None:
        super().__init__(keys)
        self.station = station
        timing = station.context.timing
        step_time = timing.step_time or max(station.mode.batch_overhead, timing.slot_time)
        self.layout = Layout("multiplexed", step_time, timing.slot_time, timing.guard_slots)
        (low, high), (offset, full_scale) = timing.drive, timing.response
        self.drive_scale = Scale(station.source.source_unit, (high - low) / 2, timing.rest_level)
        self.response_scale = Scale(station.meter.meter_unit, full_scale - offset, offset)

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        repeats, n = validate_integer("repeats", repeats), validate_integer("n", n)
        validate_integer("A step's slot count", repeats * (n + self.layout.guard_slots), 1, _MAX_STEP_SLOTS)
        return _BenchSequence(self, key, repeats, n)

    def estimate_step_duration(self, repeats: int, n: int) -> float:
        """Return the approximate wall-clock seconds of one step, including the instruments' overhead."""
        context = self.station.context
        min_duration = 0.0 if context.clock.is_virtual else context.timing.step_time or 0.0
        return max(self.station.mode.estimate_duration(repeats * (n + self.layout.guard_slots)), min_duration)

    def play_drive(self, drive: Array, period: int) -> Samples:
        """Return a normalised reading for each normalised drive, in groups of `period` slots."""
        # Interpolation is exact at the bounds, where a gain and an offset could round beyond a limit.
        levels = np.interp(drive, (-1, 1), self.station.context.timing.drive)
        return self._normalise_samples(self.station.play_levels(levels, period))

    def _normalise_samples(self, samples: Samples) -> Samples:
        scale = self.response_scale
        return Samples((samples.values - scale.offset) / scale.gain, samples.flags, samples.times)

    def read_dark(self, key: Key, count: int) -> Readings | None:
        if not self.station.context.timing.dark:
            return None
        self.station.on_key(key)
        count = validate_integer("count", count, 1, _MAX_STEP_SLOTS)
        dark = self._normalise_samples(self.station.read_dark(count))
        return Readings(dark.values[None], dark.flags[None], dark.times[None])


class _BenchSequence(NeuronSequence):
    neurons: BenchNeurons

    def __init__(self, neurons: BenchNeurons, key: Key, repeats: int, n: int) -> None:
        super().__init__(neurons, repeats, n)
        self._key, self._guard_slots = key, neurons.layout.guard_slots
        self._start_time: float | None = None
        self._next_step_time = -np.inf

    def step(self, drive: ArrayLike) -> Readings:
        slots = np.zeros((self.repeats, self._guard_slots + self.n))
        slots[:, self._guard_slots :] = self.check_drive(drive)
        station = self.neurons.station
        if self._start_time is None:
            station.on_key(self._key)
        with station.shut_down_on_error():
            station.context.clock.wait_until(self._next_step_time)
        samples = self.neurons.play_drive(slots.ravel(), slots.shape[1])
        if self._start_time is None:
            self._start_time = float(samples.times[0])
        step_time = station.context.timing.step_time or 0.0
        self._next_step_time = samples.times[0] - station.mode.lead_time + step_time
        arrays = samples.values, samples.flags, samples.times - self._start_time
        return Readings(*(array.reshape(slots.shape)[:, self._guard_slots :] for array in arrays))

    def run(self, reservoir: Reservoir, inputs: ArrayLike, *, record_states: bool = False) -> Trajectory:
        self._validate_run(reservoir, inputs)  # invalid arguments must not switch the outputs off
        with self.neurons.station.shut_down_on_error():
            return super().run(reservoir, inputs, record_states=record_states)
