"""Direct writes to the byte offsets that `hdf5.write_structure` allocated.

HDF5 has no journal, so the library closes the file before the run starts. After that only values change,
through unbuffered writes: a kill at any time leaves a valid file, and a write takes microseconds.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Sequence
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.types import Array
from hwnoise.runfile import hdf5
from hwnoise.runfile.lock import acquire_write_lock
from hwnoise.runfile.record import MAX_EVENTS, MAX_IN_MEMORY_BYTES, Record
from hwnoise.runfile.storage import METADATA_BYTES, check_disk, create_file_atomically, translate_write_errors

_CHUNK_BYTES = 2**20
_SYSCALL_COST_BYTES = 16384
"""Writing this many extra bytes takes about as long as one more system call."""
_MAX_SYNC_FRACTION = 0.01
"""The maximum fraction of a run's time that is spent in fsync."""
_SIMULATION_SYNC_DELAY_SECONDS = 10.0
"""A shorter run without a physical bench is cheap to repeat, so it never calls fsync."""
_RESUME_HINT = "the finished blocks are intact, and the run can be resumed"


def _write_bytes(stream: FileIO, offset: int, values: Array) -> None:
    remaining = values.reshape(-1).view(np.uint8).data
    stream.seek(offset)
    while remaining:
        remaining = remaining[stream.write(remaining) :]


def _write_array(stream: FileIO, offset: int, array: Array) -> None:
    """Write an array of any size and memory layout in C order, one chunk at a time."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for chunk in np.nditer(array, flags, buffersize=_CHUNK_BYTES // array.itemsize + 1, order="C"):
        values = np.ascontiguousarray(chunk)
        _write_bytes(stream, offset, values)
        offset += values.nbytes


def _compute_byte_ranges(array: Array, index: Any) -> list[range]:
    """Return, for each axis of the C-ordered `array`, the byte offsets that `index` selects."""
    indexers = list(index) if isinstance(index, tuple) else [index]
    ellipsis = next((axis for axis, indexer in enumerate(indexers) if indexer is Ellipsis), len(indexers))
    missing_count = array.ndim - len(indexers) + (ellipsis < len(indexers))
    indexers[ellipsis : ellipsis + 1] = [slice(None)] * missing_count
    ranges = []
    for indexer, size, stride in zip(indexers, array.shape, array.strides, strict=True):
        offsets = range(0, size * stride, stride)[indexer]
        ranges.append(offsets if isinstance(offsets, range) else range(offsets, offsets + 1))
    return ranges


class RunFile:
    """A run file that is locked for writing. It keeps `record.arrays` equal to the data on disk."""

    def __init__(self, path: Path, record: Record, offsets: dict[str, int], stack: contextlib.ExitStack):
        """Take over the resources in `stack`, which holds the write lock."""
        self.path, self.record, self._offsets = path, record, offsets
        self._log = hdf5.build_initial_log(len(record.done))
        self._log["log/done"][:] = record.done
        self._stream = stack.enter_context(path.open("r+b", buffering=0))
        self._resources = stack.pop_all()
        delay = 0 if "bench" in record.device["origin"].split(" and ") else _SIMULATION_SYNC_DELAY_SECONDS
        self._first_sync_time = self._next_sync_time = time.monotonic() + delay

    @classmethod
    def create(cls, path: Path, record: Record) -> Self:
        """Write every byte of a temporary file, then rename it to `path`."""
        arrays = record.arrays | hdf5.build_initial_log(len(record.done))
        size = sum(array.nbytes for array in arrays.values()) + METADATA_BYTES
        with translate_write_errors(path, "the run has not started"), contextlib.ExitStack() as stack:
            stack.enter_context(acquire_write_lock(path))
            with create_file_atomically(path) as temporary_path:
                # HDF5 recovers badly from a failed write, so detect a lack of space before calling it.
                check_disk(size, path)
                with temporary_path.open("wb") as stream:
                    stream.truncate(size)
                offsets = hdf5.write_structure(temporary_path, record)
                with temporary_path.open("r+b", buffering=0) as raw_stream:
                    for name, offset in offsets.items():
                        _write_array(raw_stream, offset, arrays[name])
            for name, array in record.arrays.items():
                if array.nbytes > MAX_IN_MEMORY_BYTES and name in offsets:
                    label = record.labels[name]
                    record.arrays[name] = hdf5.map_array(path, offsets[name], array.shape, array.dtype, label)
            return cls(path, record, offsets, stack)

    @classmethod
    def reopen(cls, path: Path) -> Self:
        with translate_write_errors(path, "it is unchanged"), contextlib.ExitStack() as stack:
            stack.enter_context(acquire_write_lock(path))
            record = hdf5.read_record(path)
            return cls(path, record, hdf5.read_offsets(path, record), stack)

    def _write_at(self, offset: int, values: Array) -> None:
        try:
            _write_bytes(self._stream, offset, values)
        except OSError:
            # Entered only on failure, because the context manager costs as much as the write.
            with translate_write_errors(self.path, _RESUME_HINT):
                raise

    def _sync_to_disk(self) -> None:
        with translate_write_errors(self.path, _RESUME_HINT):
            os.fsync(self._stream.fileno())

    def write(self, name: str, index: Any, values: ArrayLike) -> None:
        array, offset = self.record.arrays[name], self._offsets[name]
        if array.size == 0 or not all(ranges := _compute_byte_ranges(array, index)):
            return
        # The selection is one contiguous segment of the file for each index of its outer axes.
        outer_ndim, segment_bytes = len(ranges), array.itemsize
        while outer_ndim and (len(inner := ranges[outer_ndim - 1]) == 1 or inner.step == segment_bytes):
            outer_ndim, segment_bytes = outer_ndim - 1, segment_bytes * len(inner)
        segment_count = math.prod(map(len, ranges[:outer_ndim]))
        if array.flags.writeable:
            array[index] = values
            start = sum(min(axis[0], axis[-1]) for axis in ranges)
            stop = sum(max(axis[0], axis[-1]) for axis in ranges) + array.itemsize
            # One write that spans the gaps may be cheaper than one write per segment.
            if stop - start <= segment_count * (segment_bytes + _SYSCALL_COST_BYTES):
                self._write_at(offset + start, array.reshape(-1).view(np.uint8)[start:stop])
                return
        selection = np.ascontiguousarray(np.broadcast_to(values, np.shape(array[index])), array.dtype)
        offset += sum(axis[0] for axis in ranges[outer_ndim:])
        segments = selection.reshape(segment_count, -1)
        for outer_offsets, segment in zip(itertools.product(*ranges[:outer_ndim]), segments, strict=True):
            self._write_at(offset + sum(outer_offsets), segment)

    def _write_log_entry(self, name: str, value: Any, index: int = 0) -> None:
        entry = np.array(value, self._log[name].dtype)
        self._write_at(self._offsets[name] + index * entry.itemsize, entry)

    def mark_done(self, blocks: Sequence[int], timestamp: float) -> None:
        """Set the done flags. Writes already survive a kill; a rate-limited fsync covers power loss."""
        if (start_time := time.monotonic()) >= self._next_sync_time:
            self._sync_to_disk()
            self._next_sync_time = start_time + (time.monotonic() - start_time) / _MAX_SYNC_FRACTION
        self._write_done_flags(blocks, 1)
        self._write_log_entry("log/updated", timestamp)

    def clear_done(self, blocks: Sequence[int]) -> None:
        self._write_done_flags(blocks, 0)
        self._sync_to_disk()

    def _write_done_flags(self, blocks: Sequence[int], value: int) -> None:
        flags, first_block = self._log["log/done"], min(blocks)
        flags[list(blocks)] = value
        self._write_at(self._offsets["log/done"] + first_block, flags[first_block : max(blocks) + 1])

    def add_event(self, event_index: int, timestamp: float, text: str) -> None:
        """Write an event. The first half of the slots is written once; the second half is a ring buffer."""
        half = MAX_EVENTS // 2
        slot = event_index if event_index < half else half + event_index % half
        self._write_log_entry("log/event_text", text.encode(errors="replace"), slot)
        self._write_log_entry("log/event_time", timestamp, slot)
        self._write_log_entry("log/event_count", event_index + 1)

    def set_status(self, is_complete: bool, stop_reason: str) -> None:
        self._write_log_entry("log/stop_reason", stop_reason.encode(errors="replace"))
        self._write_log_entry("status", b"complete" if is_complete else b"partial")

    def close(self) -> None:
        with translate_write_errors(self.path, _RESUME_HINT), self._resources:
            if not self._stream.closed and time.monotonic() >= self._first_sync_time:
                self._sync_to_disk()
