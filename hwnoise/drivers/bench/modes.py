"""The three acquisition modes, in which a source and a meter produce one reading for each level of a list."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.neurons import Flag
from hwnoise.drivers.roles import Meter, ModeName, Recorder, Samples, Source, Sweeper, WaveformSource
from hwnoise.drivers.slots import Alignment, AlignmentError, MarkerFrame, average_slots, read_slots


class Mode[S: Source, M: Meter](ABC):
    name: ClassVar[ModeName]
    batch_overhead: ClassVar[float]
    """The approximate seconds that real instruments add to each batch."""
    slot_overhead = 0.0
    """The approximate seconds that they add to each slot."""
    capacity: int
    """The maximum number of slots in one batch."""
    lead_time = 0.0
    """The seconds from the start of a batch to its first slot."""

    def __init__(self, source: S, meter: M) -> None:
        self.source, self.meter = source, meter
        self.timing, self.clock = source.context.timing, source.context.clock
        self.idle_level = self.timing.rest_level
        """The source's level between batches."""

    @abstractmethod
    def _play_batch(self, levels: Array) -> Samples:
        """Return readings with the clock's times, and leave the source at `idle_level`."""

    def play_levels(self, levels: Array, period: int = 1) -> Samples:
        """Play `levels` in as few batches as the instruments' memory allows.

        The levels form independent groups of `period` slots. If a group must be split, its batches overlap
        by a few slots, so that each reading is preceded by the same levels as without the split.
        """
        if len(levels) <= self.capacity:
            return self._play_batch(levels)
        if period <= self.capacity:
            size, overlap = self.capacity // period * period, 0
        else:
            overlap = min(max(self.timing.guard_slots, 4), self.capacity // 8)
            size = self.capacity - overlap
        batches = []
        for start in range(0, len(levels), size):
            replay_count = min(start, overlap)
            batches.append(self._play_batch(levels[start - replay_count : start + size])[replay_count:])
        return Samples.concatenate_batches(batches)

    def read_idle(self, count: int) -> Samples:
        """Return `count` readings, acquired as in `play_levels`, without driving the source."""
        return self.meter.read_samples(count)

    def estimate_duration(self, slot_count: int) -> float:
        """Return the approximate wall-clock seconds of `slot_count` slots."""
        batch_count = math.ceil(slot_count / self.capacity)
        if self.clock.is_virtual:
            return slot_count * (5e-4 if self.name == "point" else 2e-6) + batch_count * 1e-3
        batch_time = self.batch_overhead + 2 * self.lead_time
        return slot_count * (self.timing.slot_time + self.slot_overhead) + batch_count * batch_time


class WaveformMode(Mode[WaveformSource, Recorder]):
    name = "waveform"
    batch_overhead = 0.1
    delay = math.nan
    """The seconds from the trigger to the response, in the last capture."""

    def __init__(self, source: WaveformSource, meter: Recorder) -> None:
        super().__init__(source, meter)
        self._frame = MarkerFrame(self.timing)
        self.lead_time = self._frame.lead_slots * self.timing.slot_time
        self.capacity = self._frame.compute_capacity(source.waveform_memory, meter.record_memory)
        if self.capacity < 16:
            raise InputError(
                f"The markers and max_delay leave fewer than 16 slots in the memory of {meter.name}; "
                "reduce marker_slots, max_delay or samples_per_slot."
            )

    def capture_levels(self, levels: Array) -> tuple[Samples, Alignment, float]:
        """Play at most `capacity` levels in one upload and one capture.

        Return the whole record, the position of the levels in it, and the clock's time of the first level.
        """
        count = self._frame.count_samples(len(levels))
        interval = self.timing.slot_time / self.timing.samples_per_slot
        self.source.load_waveform(self._frame.wrap_levels(levels))
        self.meter.arm_trigger(count, interval)
        trigger_time = self.clock.get_time()
        self.source.start_waveform()
        record = self.meter.fetch_record(count, interval)
        try:
            alignment = self._frame.align_record(record, len(levels))
        except AlignmentError as error:
            raise self.meter.build_error(str(error)) from None
        self.delay = alignment.delay
        return record, alignment, trigger_time + self.lead_time

    def _play_batch(self, levels: Array) -> Samples:
        record, alignment, start_time = self.capture_levels(levels)
        return average_slots(record, alignment, len(levels), self.timing).shift_times(start_time)

    def read_idle(self, count: int) -> Samples:
        return read_slots(self.meter, count)


class ListMode(Mode[Sweeper, Sweeper]):
    name = "list"
    batch_overhead = 0.02

    def __init__(self, sweeper: Sweeper) -> None:
        super().__init__(sweeper, sweeper)
        limits, rest_level = sweeper.context.limits, self.timing.rest_level
        if not sweeper.stays_on:
            self.idle_level = 0.0  # each sweep then includes its ramps
        self._prefix = limits.compute_ramp(self.idle_level, rest_level)
        self._suffix = [rest_level, *limits.compute_ramp(rest_level, self.idle_level)]
        self.lead_time, self.slot_overhead = len(self._prefix) * self.timing.slot_time, sweeper.point_overhead
        self.capacity = sweeper.sweep_memory - len(self._prefix) - len(self._suffix)
        if self.capacity < 1:
            raise InputError(
                f"The ramps to {rest_level:g} and back fill all {sweeper.sweep_memory} slots of a sweep of "
                f"{sweeper.name}; increase limits.ramp_step, or reduce neurons.slot_time."
            )

    def _play_batch(self, levels: Array) -> Samples:
        start_time = self.clock.get_time()
        samples = self.source.run_sweep(np.concatenate((self._prefix, levels, self._suffix)))
        return samples.shift_times(start_time)[len(self._prefix) : -len(self._suffix)]


class PointMode(Mode[Source, Meter]):
    name = "point"
    batch_overhead = 0.0
    slot_overhead = 0.01
    capacity = 2**62

    def _play_batch(self, levels: Array) -> Samples:
        timing, clock = self.timing, self.clock
        samples = Samples(np.empty(len(levels)), np.empty(len(levels), np.uint8), np.empty(len(levels)))
        for index, level in enumerate(levels.tolist()):
            start_time = samples.times[index] = clock.get_time()
            self.source.set_level(level)
            clock.wait_until(clock.get_time() + timing.settle * timing.slot_time)
            reading = self.meter.read_samples(1)
            samples.values[index], samples.flags[index] = reading.values[0], reading.flags[0]
            samples.flags[index] |= np.uint8(Flag.COMPLIANCE * self.source.is_in_compliance())
            clock.wait_until(start_time + timing.slot_time)
        self.source.set_level(timing.rest_level)
        return samples


def select_fastest_mode(source: Source, meter: Meter) -> ListMode | WaveformMode | PointMode:
    if isinstance(source, Sweeper) and meter is source:
        return ListMode(source)
    if isinstance(source, WaveformSource) and isinstance(meter, Recorder):
        return (WaveformMode if source.waveform_memory and meter.record_memory else PointMode)(source, meter)
    return PointMode(source, meter)
