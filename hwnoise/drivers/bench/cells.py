"""A bench's synapse cells. One physical cell stores each weight in turn, and is read back immediately."""

from dataclasses import dataclass

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.synapses import Cells, StoredValues, validate_time
from hwnoise.drivers.bench.neurons import BenchNeurons
from hwnoise.drivers.bench.write_verify import TYPICAL_PULSE_COUNT, program_level
from hwnoise.drivers.bench_file import CellSettings, MemristorSettings, TransmissionSettings
from hwnoise.drivers.roles import Sweeper

_CURVE_POINTS = 65
_HOLD_SLOTS = 3
"""The slots for which a transmission is held. Only the last is read, once the previous level has decayed."""


def validate_levels(levels: Array) -> Array:
    array = validate_array("levels", levels)
    if array.min() < 0 or array.max() > 1:
        raise InputError(f"levels must lie between 0 and 1, not {array.min():g} to {array.max():g}.")
    return array


def select_rising_branch(drives: Array, responses: Array) -> tuple[Array, Array]:
    """Return the drives from the minimum to the maximum response, and their responses in ascending order."""
    min_index, max_index = int(responses.argmin()), int(responses.argmax())
    branch = np.linspace(min_index, max_index, abs(max_index - min_index) + 1).round().astype(int)
    return drives[branch], np.sort(responses[branch])


@dataclass(frozen=True)
class MeasuredLevels(StoredValues):
    """Levels as read just after writing. They are unknown at any later time."""

    levels: Array
    note: str = ""

    def values(self, time: float = 0.0) -> Array:
        validate_time(time, 0.0)
        return self.levels


class TransmissionCells(Cells):
    """Stores weights as transmissions of the neurons' element, by inverting its transfer curve."""

    max_time = 0.0

    def __init__(self, neurons: BenchNeurons, settings: TransmissionSettings) -> None:
        self._neurons, self._curve_reads, self.capacity = neurons, settings.curve_reads, settings.capacity
        self._curve: tuple[Array, Array] | None = None
        self.write_time = neurons.station.mode.estimate_duration(_HOLD_SLOTS * self.capacity) / self.capacity

    def _read_responses(self, drive: Array, key: Key) -> Array:
        self._neurons.station.on_key(key)
        samples = self._neurons.play_drive(np.repeat(drive, _HOLD_SLOTS), _HOLD_SLOTS)
        samples = samples[_HOLD_SLOTS - 1 :: _HOLD_SLOTS]
        if flag_count := np.count_nonzero(samples.flags):
            raise self._neurons.station.meter.build_error(
                f"was clipped, overloaded or in compliance for {flag_count:,} of {len(drive):,} "
                "transmissions; increase its range or reduce neurons.drive"
            )
        return samples.values

    def _measure_curve(self) -> tuple[Array, Array]:
        key = derive_key(self._neurons.keys.seed, "transfer curve")
        drives = np.linspace(-1, 1, _CURVE_POINTS)
        order = generator(key).permutation(np.arange(_CURVE_POINTS * self._curve_reads) % _CURVE_POINTS)
        responses = np.bincount(order, self._read_responses(drives[order], key)) / self._curve_reads
        if not np.ptp(responses):
            raise self._neurons.station.meter.build_error("reads the same response at every drive")
        return select_rising_branch(drives, responses)

    def write(self, levels: Array, key: Key) -> StoredValues:
        targets = validate_levels(levels)
        drives, responses = self._curve = self._curve or self._measure_curve()
        minimum, span = responses[0], responses[-1] - responses[0]
        values = self._read_responses(np.interp(minimum + span * targets.ravel(), responses, drives), key)
        return MeasuredLevels(((values - minimum) / span).reshape(targets.shape))


class MemristorCells(Cells):
    """One cell on a source-measure unit, which is programmed by write-and-verify."""

    max_time = 0.0
    pulse_count = 0
    """The number of write pulses sent to the cell."""

    def __init__(self, neurons: BenchNeurons, settings: MemristorSettings) -> None:
        assert isinstance(neurons.station.source, Sweeper)
        self._neurons, self._unit, self._settings = neurons, neurons.station.source, settings
        self.capacity = settings.capacity
        pulse_time = neurons.station.mode.estimate_duration(settings.pulse_slots)
        self.write_time = min(TYPICAL_PULSE_COUNT, settings.max_pulses) * pulse_time

    def write(self, levels: Array, key: Key) -> StoredValues:
        targets, station = validate_levels(levels), self._neurons.station
        station.on_key(key)
        with station.enable_source(station.source_name, 0.0, "cell", self._settings.terminals):
            results = [program_level(x, self._settings, self._send_pulse) for x in targets.ravel().tolist()]
        stored, is_verified = np.array(results).T
        miss_count = int(np.count_nonzero(is_verified == 0))
        note = f"{miss_count:,} of {targets.size:,} writes missed their level within max_pulses."
        return MeasuredLevels(stored.reshape(targets.shape), note if miss_count else "")

    def _send_pulse(self, volts: float) -> Array:
        """Send one pulse without retrying, and return two independent readings of the level.

        The first is for verification, which biases it; the second is the stored value.
        """
        read_voltage, (low, high) = self._settings.read_voltage, self._settings.conductance
        self.pulse_count += 1
        levels = np.array([volts, 0.0, *[read_voltage] * (2 * self._settings.reads), 0.0])
        reads = self._unit.run_sweep(levels)[2:-1]
        if reads.flags.any():
            raise self._unit.build_error("is in compliance or overloaded at read_voltage; check for a short")
        return np.asarray((reads.values.reshape(2, -1).mean(axis=1) / read_voltage - low) / (high - low))


def build_cells(neurons: BenchNeurons, settings: CellSettings) -> Cells:
    if isinstance(settings, MemristorSettings):
        return MemristorCells(neurons, settings)
    return TransmissionCells(neurons, settings)
