"""Weights as transmissions of a parallel bench's channels, one frame at a time."""

from typing import Annotated

import numpy as np
from pydantic import Field

from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.synapses import Cells, StoredValues
from hwnoise.drivers.bench.cells import MeasuredLevels, select_rising_branch, validate_levels
from hwnoise.drivers.bench_file import TransmissionSettings
from hwnoise.drivers.parallel.neurons import FrameNeurons

_DRIVES = np.linspace(-1, 1, 65)
_MIN_RELATIVE_SPAN = 0.25
"""A channel whose response spans less than this fraction of the median span stores no weight."""


class FrameCellSettings(TransmissionSettings):
    curve_reads: Annotated[int, Field(ge=1, le=10_000)] = 16


class FrameCells(Cells):
    """Consecutive weights go to consecutive live channels, each through the inverse of its curve."""

    max_time = 0.0

    def __init__(self, neurons: FrameNeurons, settings: FrameCellSettings) -> None:
        self._neurons, self._curve_reads, self.capacity = neurons, settings.curve_reads, settings.capacity
        self._branches: dict[int, tuple[Array, Array]] = {}
        self.write_time = neurons.estimate_step_duration(1, 1) / neurons.channel_count

    def _read_responses(self, drive: Array, key: Key | None) -> Array:
        samples = self._neurons.play_frames(drive, key)
        if flag_count := np.count_nonzero(samples.flags):
            with self._neurons.station.shut_down_on_error():
                raise self._neurons.station.instrument.build_error(
                    f"was clipped or overloaded for {flag_count:,} of {drive.size:,} transmissions; "
                    "reduce the light or channels.drive"
                )
        return samples.values

    def _measure_branches(self) -> dict[int, tuple[Array, Array]]:
        key, count = derive_key(self._neurons.keys.seed, "transfer curve"), self._neurons.channel_count
        curves, rng = np.zeros((len(_DRIVES), count)), generator(key)
        for index in range(self._curve_reads):
            order = rng.permutation(len(_DRIVES))
            drive = _DRIVES[order, None].repeat(count, axis=1)
            curves[order] += self._read_responses(drive, derive_key(key, index)) / self._curve_reads
        spans = np.ptp(curves, axis=0)
        if not (channels := np.flatnonzero(spans > _MIN_RELATIVE_SPAN * np.median(spans)).tolist()):
            raise self._neurons.station.instrument.build_error("reads the same response at every drive")
        return {channel: select_rising_branch(_DRIVES, curves[:, channel]) for channel in channels}

    def write(self, levels: Array, key: Key) -> StoredValues:
        targets = validate_levels(levels)
        branches = self._branches = self._branches or self._measure_branches()
        # The last frame is filled up with repeated weights, so that its crosstalk is typical.
        rows = np.resize(targets, (-(-targets.size // len(branches)), len(branches)))
        drive = np.zeros((len(rows), self._neurons.channel_count))
        minimum, maximum = np.array([responses[[0, -1]] for _, responses in branches.values()]).T
        expected = minimum + (maximum - minimum) * rows
        for column, (channel, (drives, responses)) in enumerate(branches.items()):
            drive[:, channel] = np.interp(expected[:, column], responses, drives)
        values = (self._read_responses(drive, key)[:, list(branches)] - minimum) / (maximum - minimum)
        return MeasuredLevels(values.ravel()[: targets.size].reshape(targets.shape))
