"""A station that plays a list of levels without a pause, and reads all channels in each slot."""

import logging
import math
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from hwnoise.core.errors import InputError, InstrumentError
from hwnoise.core.types import Array
from hwnoise.device.neurons import Flag
from hwnoise.drivers.bench.modes import PointMode, WaveformMode
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.reservoirs.resampling import refine_alignment, resample_slots
from hwnoise.drivers.roles import Meter, Recorder, Samples, Source, WaveformSource
from hwnoise.drivers.slots import Alignment, AlignmentError, MarkerFrame

_MAX_OVERRUN = 0.1
"""The fraction by which the slots of point mode may exceed `slot_time` on average."""


@runtime_checkable
class ChannelRecorder(Protocol):
    """A `Recorder` that records several channels at one trigger."""

    channel_count: int

    def fetch_channels(self, count: int, interval: float) -> list[Samples]:
        """Return the result of `fetch_record` for each channel."""


@runtime_checkable
class ChannelScanner(Protocol):
    """A `Meter` that reads several channels in one query."""

    channel_count: int

    def scan_channels(self) -> Samples:
        """Return one reading of each channel."""


def _count_channels(meter: Meter) -> int:
    return meter.channel_count if isinstance(meter, ChannelRecorder | ChannelScanner) else 1


class ReservoirStation(Station):
    """Uses one upload and one capture if all instruments support that, or else queries in each slot."""

    def __init__(self, source_name: str, source: Source, meters: Sequence[Meter]) -> None:
        super().__init__(source.context)
        self.source_name, self.source, self.meters = source_name, source, meters
        self.channel_count = sum(map(_count_channels, meters))
        self._frame = MarkerFrame(self.context.timing)
        self._recorders = [meter for meter in meters if isinstance(meter, Recorder) and meter.record_memory]
        self._end_time = -math.inf
        self.capacity = PointMode.capacity
        """The maximum number of levels and rest slots in one capture."""
        if isinstance(source, WaveformSource) and source.waveform_memory and self._recorders == list(meters):
            self.mode_name = "waveform"
            record_memory = min(recorder.record_memory for recorder in self._recorders)
            self.capacity = self._frame.compute_capacity(source.waveform_memory, record_memory)
            return
        for meter in meters:
            if _count_channels(meter) > 1 and not isinstance(meter, ChannelScanner):
                raise InputError(
                    f"The channels of {meter.name} need a waveform generator as the source, and an "
                    "oscilloscope for every meter."
                )

    def describe_setup(self) -> dict[str, Any]:
        timing = self.context.timing.model_dump(mode="json")
        return super().describe_setup() | {"mode": self.mode_name, "timing": timing}

    def estimate_duration(self, slot_count: int, rest_slots: int) -> float:
        """Return the approximate wall-clock seconds of one call of `play_levels`."""
        is_waveform, slot_time = self.mode_name == "waveform", self.context.timing.slot_time
        if self.context.clock.is_virtual:
            return slot_count * (2e-6 * self.channel_count if is_waveform else 1e-3)
        transfer_time = is_waveform * WaveformMode.batch_overhead * self.channel_count
        return (slot_count + (3 if is_waveform else 1) * rest_slots) * slot_time + transfer_time

    def play_levels(self, levels: Array, rest_slots: int) -> tuple[Array, Array]:
        """Return the readings and their flags, as [slot, channel], starting after `rest_slots` at rest."""
        timing, clock = self.context.timing, self.context.clock
        self.context.limits.check_levels("The drive", levels.min(), levels.max())
        was_on = self.source_name in self._active_loads
        with self.enable_source(self.source_name, timing.rest_level, "reservoir"):
            clock.wait_until((self._end_time if was_on else clock.get_time()) + rest_slots * timing.slot_time)
            if self.mode_name == "waveform":
                readings = self._capture_levels(levels, rest_slots)
            else:
                readings = self._scan_levels(levels)
            self._end_time = clock.get_time()
            return readings

    def _capture_levels(self, levels: Array, rest_slots: int) -> tuple[Array, Array]:
        # The markers pass through the reservoir. Their response decays before the levels, and vice versa.
        timing = self.context.timing
        padded_levels = np.pad(levels, rest_slots, constant_values=timing.rest_level)
        count = self._frame.count_samples(len(padded_levels))
        interval = timing.slot_time / timing.samples_per_slot
        assert isinstance(self.source, WaveformSource)
        self.source.load_waveform(self._frame.wrap_levels(padded_levels))
        for recorder in self._recorders:
            recorder.arm_trigger(count, interval)
        self.source.start_waveform()
        channels = []
        for recorder in self._recorders:
            if isinstance(recorder, ChannelRecorder):
                records = recorder.fetch_channels(count, interval)
            else:
                records = [recorder.fetch_record(count, interval)]
            # Each recorder has its own clock.
            alignment = self._align_records(recorder, records, len(padded_levels))
            slots = range(rest_slots, rest_slots + len(levels))
            channels += [resample_slots(record, alignment, slots, timing) for record in records]
        values, flags = zip(*channels, strict=True)
        return np.column_stack(values), np.column_stack(flags)

    def _align_records(self, recorder: Recorder, records: list[Samples], slot_count: int) -> Alignment:
        """Align on the strongest channel that has both markers. An electrode may be disconnected."""
        errors = []
        for record in sorted(records, key=lambda record: -record.values.var()):
            try:
                alignment = self._frame.align_record(record, slot_count)
                return refine_alignment(
                    record, alignment, self.context.timing, self._frame.lead_slots, slot_count
                )
            except AlignmentError as error:
                errors.append(error)
        raise recorder.build_error(
            f"{errors[0]}; or washout is too short for the reservoir to return to rest"
        )

    def _scan_levels(self, levels: Array) -> tuple[Array, Array]:
        timing, clock = self.context.timing, self.context.clock
        values = np.empty((len(levels), self.channel_count))
        flags, late_count = np.empty(values.shape, np.uint8), 0
        scanners = [meter if isinstance(meter, ChannelScanner) else None for meter in self.meters]
        start_time = slot_start = clock.get_time()
        for index, level in enumerate(levels.tolist()):
            self.source.set_level(level)
            clock.wait_until(clock.get_time() + timing.settle * timing.slot_time)
            readings = Samples.concatenate_batches(
                [
                    scanner.scan_channels() if scanner else meter.read_samples(1)
                    for scanner, meter in zip(scanners, self.meters, strict=True)
                ]
            )
            values[index] = readings.values
            flags[index] = readings.flags | np.uint8(Flag.COMPLIANCE * self.source.is_in_compliance())
            late_count += clock.get_time() > slot_start + (1 + _MAX_OVERRUN) * timing.slot_time
            slot_start = max(slot_start + timing.slot_time, clock.get_time())
            clock.wait_until(slot_start)
            mean_time = (slot_start - start_time) / (index + 1)
            if late_count >= 10 and mean_time > (1 + _MAX_OVERRUN) * timing.slot_time:
                raise InstrumentError(
                    f"A slot takes {mean_time:.3g} s, but slot_time={timing.slot_time:g}; "
                    "increase slot_time, or reduce settle."
                )
        self.source.set_level(timing.rest_level)
        if late_count:
            logging.getLogger("hwnoise").warning(
                "%d of %d slots lasted longer than slot_time=%g.", late_count, len(levels), timing.slot_time
            )
        return values, flags
