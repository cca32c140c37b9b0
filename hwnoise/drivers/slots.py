"""Slot synchronisation: markers give a record's delay and rate, and each slot is averaged once settled."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import generator
from hwnoise.drivers.bench_file import NeuronSettings
from hwnoise.drivers.roles import Recorder, Samples

_FALSE_POSITIVE_RATE = 5e-4
"""The probability that noise alone is detected as the marker at one start index."""
_MIN_EXPLAINED_VARIANCE = 0.15
"""Above the fraction of variance that a long marker explains in a shifted copy of itself."""
_ROUNDING_TOLERANCE = 1e-9
_PADDING_SLOTS = 4
"""The slots at the rest level between a marker and the levels, and before the first marker."""
_SEARCH_MARGIN_SLOTS = 2
_MAX_RESPONSE_CHANGE = 0.75
"""The maximum relative difference between the responses to the two markers."""
MAX_CLOCK_ERROR_PPM = 1000
"""The maximum difference between the clocks of a source and a meter that `MarkerFrame` fits."""


@functools.cache
def _select_marker_indices(slot_count: int) -> Array:
    """Return the level indices, of 256 random permutations, with the lowest self-similarity at any shift."""
    candidates = generator(0).permuted(np.tile(np.arange(slot_count) % 3, (256, 1)), axis=1)
    similarity = np.zeros(len(candidates))
    for shift in range(1, slot_count):
        # A shifted copy may match under any permutation of the levels, since the transfer curve is unknown.
        pairs = 3 * candidates[:, shift:] + candidates[:, :-shift]
        counts = (pairs[:, :, None] == np.arange(9)).sum(axis=1)
        similarity = np.maximum(similarity, ((counts - (slot_count - shift) / 9) ** 2).sum(axis=1))
    return np.asarray(candidates[similarity.argmin()])


def build_marker(slot_count: int) -> Array:
    """Return normalised drives of -1, 0 and 1. An even transfer curve cannot distinguish -1 from 1."""
    return _select_marker_indices(slot_count) - 1.0


@dataclass(frozen=True)
class Alignment:
    """The position of a waveform's slots in a record, in samples.

    Attributes
    ----------
    start : float
        The index of the first sample of slot 0.
    pitch : float
        The fitted number of samples per slot.
    nominal_pitch : float
        The number of samples per slot if both clocks were exact.
    delay : float
        The seconds from the trigger to the response.
    """

    start: float
    pitch: float
    nominal_pitch: float
    delay: float = 0.0

    def locate_samples(self, slot_count: int, offsets: Array) -> Array:
        """Return the record's indices, [slot, offset], that lie `offsets` samples into each slot."""
        slot_starts = np.rint(self.start + np.arange(slot_count) * self.pitch).astype(np.intp)
        return np.asarray(slot_starts[:, None] + offsets)


def _compute_pitch(record: Samples, timing: NeuronSettings) -> float:
    """Return the samples per slot at the record's actual interval, which the meter may have rounded."""
    return round(timing.slot_time / float(record.times[1] - record.times[0]), 9)


def get_settled_indices(pitch: float, settle: float) -> Array:
    """Return the sample indices to average in a slot. Its first and last samples may be a neighbour's."""
    end = math.floor(pitch) - max(1, math.floor(pitch / 10))
    return np.arange(min(max(1, math.ceil(settle * pitch)), end - 1), end)


def average_slots(record: Samples, alignment: Alignment, slot_count: int, timing: NeuronSettings) -> Samples:
    """Return, for each of `slot_count` slots, the mean and the combined flags of its settled samples."""
    index = alignment.locate_samples(slot_count, get_settled_indices(alignment.nominal_pitch, timing.settle))
    flags = np.bitwise_or.reduce(record.flags[index], axis=1)
    return Samples(record.values[index].mean(axis=1), flags, np.arange(slot_count) * timing.slot_time)


def read_slots(meter: Recorder, count: int) -> Samples:
    """Read `count` slots of a constant signal, with the same averaging as the slots of a waveform."""
    timing, per_slot = meter.context.timing, meter.context.timing.samples_per_slot

    def read_batch(slot_count: int) -> Samples:
        sample_count, interval = slot_count * per_slot, timing.slot_time / per_slot
        meter.arm_trigger(sample_count, interval, triggered=False)
        record = meter.fetch_record(sample_count, interval)
        pitch = _compute_pitch(record, timing)
        return average_slots(record, Alignment(0, pitch, pitch), slot_count, timing)

    return meter.read_batches(count, meter.record_memory // per_slot, read_batch)


def find_marker(
    values: Array, max_start: int, timing: NeuronSettings, pitch: float | None = None
) -> int | None:
    """Return the index, between 1 and `max_start`, at which the response to the marker starts, or None.

    Each start is scored by a fit of y[i] = a y[i - 1] + c(level). A cross-correlation would peak late on a
    slow detector, and each slot's averaging window would then overlap the next slot. `pitch` is the
    number of samples per slot, if it differs from `timing.samples_per_slot`.
    """
    pitch, levels = pitch or timing.samples_per_slot, _select_marker_indices(timing.marker_slots)
    edges = np.rint(np.arange(len(levels) + 1) * pitch).astype(np.intp)
    length = int(edges[-1])
    head = values[: max_start + length] - values[0]
    x, y = head[:-1], head[1:]
    cumulative = np.zeros((5, len(head)))
    np.cumsum((y, x, y * y, x * x, y * x), axis=1, out=cumulative[:, 1:])
    one_hot = (levels[:, None] == np.arange(3)).astype(float)
    level_sums = np.diff(cumulative[:2, np.arange(max_start)[:, None] + edges]) @ one_hot
    totals = cumulative[:, length : length + max_start] - cumulative[:, :max_start]

    def compute_residual(sums: Array, counts: Array | int) -> Array:
        yy, xx, xy = totals[2:] - (sums[[0, 1, 0]] * sums[[0, 1, 1]] / counts).sum(axis=-1)
        return np.asarray(yy - xy**2 / xx)

    with np.errstate(divide="ignore", invalid="ignore"):
        null_residual = compute_residual(totals[:2, :, None], length)
        score = compute_residual(level_sums, np.diff(edges) @ one_hot) / null_residual
    # Over a constant signal, both residuals are the rounding errors of the cumulative sums.
    is_valid = np.isfinite(score) & (null_residual > _ROUNDING_TOLERANCE * cumulative[2, -1])
    start = int(np.where(is_valid, score, np.inf).argmin()) + 1
    # At either end of the search range, the true start may be outside it. No finite score also gives 1.
    if start in (1, max_start):
        return None
    means = _compute_marker_response(head, start, timing, pitch)
    # A long record widens the search for the trailing marker, which must not raise the false positive rate.
    false_positive_rate = _FALSE_POSITIVE_RATE / max(1.0, max_start / pitch / 16)
    threshold = max(_MIN_EXPLAINED_VARIANCE, 1 - false_positive_rate ** (2 / (len(levels) - 3)))
    explained_variance = ((means @ one_hot) ** 2 / one_hot.sum(axis=0)).sum()
    return start if explained_variance > threshold * (means @ means) else None


def _compute_marker_response(values: Array, start: int, timing: NeuronSettings, pitch: float) -> Array:
    """Return the mean of each slot of the marker at `start`, minus their common mean."""
    offsets = get_settled_indices(pitch, timing.settle)
    means = values[Alignment(start, pitch, pitch).locate_samples(timing.marker_slots, offsets)].mean(axis=1)
    return np.asarray(means - means.mean())


class AlignmentError(Exception):
    """A record without both markers. The message is a predicate for `Instrument.build_error`."""


class MarkerFrame:
    """A leading and a trailing marker around a list of levels, which locate every slot in a record.

    The leading marker gives the delay, and the distance between the two gives the ratio of the clocks.

    Parameters
    ----------
    timing : NeuronSettings
        Its `drive`, `slot_time`, `samples_per_slot`, `settle`, `marker_slots` and `max_delay` are used.

    Examples
    --------
    >>> frame = MarkerFrame(timing)
    >>> source.load_waveform(frame.wrap_levels(levels))
    >>> record = meter.fetch_record(frame.count_samples(len(levels)), interval)
    >>> readings = average_slots(record, frame.align_record(record, len(levels)), len(levels), timing)
    """

    def __init__(self, timing: NeuronSettings) -> None:
        self._timing = timing
        marker = np.interp(build_marker(timing.marker_slots), (-1, 1), timing.drive)
        self._padded_marker = np.pad(marker, _PADDING_SLOTS, constant_values=timing.rest_level)
        self.lead_slots = len(self._padded_marker)
        """The slots before the first level, and also after the last."""
        self._delay_slots = 1 + (
            8 if timing.max_delay is None else math.ceil(timing.max_delay / timing.slot_time)
        )
        self._overhead_slots = 2 * self.lead_slots + self._delay_slots
        self._samples_per_slot = timing.samples_per_slot * (1 + 1e-6 * MAX_CLOCK_ERROR_PPM)

    def wrap_levels(self, levels: Array) -> Array:
        """Return the waveform to play for `levels`. It starts and ends at the rest level."""
        return np.concatenate((self._padded_marker, levels, self._padded_marker))

    def count_samples(self, slot_count: int) -> int:
        """Return the length of the record that `slot_count` levels and their markers need."""
        return math.ceil((slot_count + self._overhead_slots) * self._samples_per_slot)

    def compute_capacity(self, waveform_memory: int, record_memory: int) -> int:
        """Return the maximum number of levels for a source's memory in slots and a meter's in samples."""
        record_slots = math.floor((record_memory - 1) / self._samples_per_slot) - self._overhead_slots
        return min(waveform_memory - 2 * self.lead_slots, record_slots)

    def align_record(self, record: Samples, slot_count: int) -> Alignment:
        """Return the position of the `slot_count` levels in `record`, or raise `AlignmentError`."""
        timing, values, pitch = self._timing, record.values, _compute_pitch(record, self._timing)
        leading = find_marker(values, round((_PADDING_SLOTS + self._delay_slots) * pitch), timing, pitch)
        if leading is None:
            raise AlignmentError(
                "recorded no response to the marker; check the cables, the light and the meter's range, "
                "or increase max_delay or marker_slots"
            )
        distance = self.lead_slots + slot_count
        radius = math.ceil((1e-6 * MAX_CLOCK_ERROR_PPM * distance + _SEARCH_MARGIN_SLOTS) * pitch)
        offset = leading + round(distance * pitch) - radius
        start = find_marker(values[offset:], 2 * radius, timing, pitch)
        if start is None or not self._is_same_response(values, leading, offset + start, pitch):
            raise AlignmentError(
                "recorded no response to the trailing marker; the signal was lost, its clock is over "
                f"{MAX_CLOCK_ERROR_PPM} ppm from the source's, or max_delay or marker_slots is too small"
            )
        fitted_pitch = (offset + start - leading) / distance
        # Each marker was fitted at the nominal pitch, so its estimate is exact at its centre.
        centre = leading + timing.marker_slots / 2 * pitch
        first_sample = centre + (timing.marker_slots / 2 + _PADDING_SLOTS) * fitted_pitch
        return Alignment(
            first_sample, fitted_pitch, pitch, (leading / pitch - _PADDING_SLOTS) * timing.slot_time
        )

    def _is_same_response(self, values: Array, leading: int, trailing: int, pitch: float) -> bool:
        """Return whether both markers give the same response per level, unlike a chance match."""
        one_hot = _select_marker_indices(self._timing.marker_slots)[:, None] == np.arange(3)
        first, last = (
            _compute_marker_response(values, start, self._timing, pitch) @ one_hot
            for start in (leading, trailing)
        )
        return bool(np.linalg.norm(last - first) < _MAX_RESPONSE_CHANGE * np.linalg.norm(first))
