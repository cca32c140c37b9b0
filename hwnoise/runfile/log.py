"""The log that an experiment writes to block by block: in memory, and in a run file if there is one."""

import contextlib
import functools
import json
import logging
import platform
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import DivergenceError, HwnoiseError, InputError, RunFileError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.kernels.pool import map_blocks
from hwnoise.runfile.progress import report_progress
from hwnoise.runfile.record import MAX_EVENTS, MAX_IN_MEMORY_BYTES, Input, Label, Output, Plan, Record
from hwnoise.runfile.storage import METADATA_BYTES, check_disk, check_memory, check_new_file

if TYPE_CHECKING:
    from hwnoise.runfile.writer import RunFile

OutPath = str | PathLike[str] | None
_COPY_PART_COUNT = 8
_logger = logging.getLogger("hwnoise")


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the software versions and the processor type, on which bitwise reproducibility depends."""
    from llvmlite.binding import get_host_cpu_name

    packages = {name: metadata.version(name) for name in ("hwnoise", "numpy", "numba", "scipy", "h5py")}
    machine = f"{platform.machine()} {get_host_cpu_name()}"
    return packages | {"python": platform.python_version(), "machine": machine}


def check_storage_capacity(size: int, out: OutPath) -> None:
    """Raise unless `size` bytes fit in the new file `out`, or in memory if `out` is None."""
    if out is None:
        check_memory(size, "This run", "reduce its size, or set out to a run file")
    else:
        path = Path(out).expanduser()
        check_new_file(path)
        check_disk(size + METADATA_BYTES, path)


def build_empty_record(kind: str, plan: Plan, key: Key, device: dict[str, Any]) -> Record:
    """Return a record with no block done. Its inputs are not copied, and its outputs use no memory."""
    arrays = {name: np.asarray(entry.values) for name, entry in plan.inputs.items()}
    arrays |= {name: output.build_placeholder() for name, output in plan.outputs.items()}
    declarations: dict[str, Input | Output] = {**plan.inputs, **plan.outputs}
    labels = {
        name: Label(tuple(entry.dims), entry.unit, entry.description, name in plan.outputs)
        for name, entry in declarations.items()
    }
    created = datetime.now(UTC).isoformat(timespec="seconds")
    check_memory(2 * plan.blocks, "This run's block list")
    done = np.zeros(plan.blocks, bool)
    # The JSON round trip gives a new run the same value types as a loaded one.
    settings, device = json.loads(json.dumps([plan.settings, device], default=lambda value: value.tolist()))
    return Record(kind, key, settings, device, arrays, labels, done, created, get_versions())


def _copy_array(array: Array) -> Array:
    """Copy a large array in parts on the thread pool, because one core does not saturate the memory."""
    if array.nbytes <= MAX_IN_MEMORY_BYTES:
        return array.copy()
    copy, row_count = np.empty(array.shape, array.dtype), -(-len(array) // _COPY_PART_COUNT)
    parts = (slice(start, start + row_count) for start in range(0, len(array), row_count))
    map_blocks(lambda rows: np.copyto(copy[rows], array[rows]), parts)
    return copy


class RunLog:
    """Write a block's outputs with `write`, then `finish` it. Use it from one thread, in a `with` block."""

    def __init__(self, record: Record, file: RunFile | None, *, is_new: bool) -> None:
        self.record = record
        self._file = file
        self._done_count = int(np.count_nonzero(record.done))
        self._is_empty = is_new
        self.attachments: dict[str, Any] = {}
        """The plan's attachments, or those that were restored for a resume."""
        self.resume_arguments: Sequence[str] = ()
        """The experiment's arguments that a resume needs again, because the run file cannot hold them."""

    @classmethod
    def create(cls, kind: str, plan: Plan, key: Key, device: dict[str, Any], out: OutPath) -> Self:
        check_storage_capacity(plan.nbytes, out)
        record = build_empty_record(kind, plan, key, device)
        for name, array in record.arrays.items():
            # The caller may modify an input later. A large one needs no copy if it is read-only or on disk.
            needs_copy = out is None and (name in plan.outputs or array.flags.writeable)
            if needs_copy or array.nbytes <= MAX_IN_MEMORY_BYTES:
                record.arrays[name] = _copy_array(array)
        file = None
        if out is not None:
            from hwnoise.runfile.writer import RunFile

            record.path = Path(out).expanduser()
            file = RunFile.create(record.path, record)
        log = cls(record, file, is_new=True)
        log.attachments = plan.attachments
        return log

    @classmethod
    def reopen(cls, path: Path) -> Self:
        """Open an existing run file for resumption."""
        from hwnoise.runfile.writer import RunFile

        file = RunFile.reopen(path)
        return cls(file.record, file, is_new=False)

    @property
    def key(self) -> Key:
        """The run's root key, from which every block derives its noise."""
        return self.record.key

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.settings

    def __getitem__(self, name: str) -> Array:
        """Return an input, or an output's current values. Modify an output only through `write`."""
        return self.record.arrays[name]

    def is_done(self, block: int) -> bool:
        return bool(self.record.done[block])

    def pending(self) -> list[int]:
        """Return the indices of the unfinished blocks."""
        return list(np.flatnonzero(~self.record.done).tolist())

    def write(self, name: str, index: Any, values: ArrayLike) -> None:
        """Set `output[index] = values`; `index` holds integers and slices."""
        self._is_empty = False
        if self._file:
            self._file.write(name, index, values)
        else:
            self.record.arrays[name][index] = values

    def finish(self, *blocks: int) -> None:
        """Mark `blocks` as done. All values written before this call survive a crash."""
        if not blocks:
            return
        self._is_empty = False
        self.record.updated = time.time()
        if self._file:
            self._file.mark_done(blocks, self.record.updated)
        self._done_count += sum(not self.is_done(block) for block in set(blocks))
        self.record.done[list(blocks)] = True
        if self._done_count == len(self.record.done):
            self._set_status()
        report_progress(self.record.kind, self._done_count, len(self.record.done))

    def restart(self, *blocks: int) -> None:
        """Mark `blocks` as unfinished. Call this before overwriting their values."""
        if self._file and blocks:
            self._file.clear_done(blocks)
        self._done_count -= sum(self.is_done(block) for block in set(blocks))
        self.record.done[list(blocks)] = False

    def add_event(self, text: str) -> None:
        """Append `text` to the bounded event log."""
        record, timestamp = self.record, time.time()
        if self._file:
            self._file.add_event(record.event_count, timestamp, text)
        record.events.append((timestamp, text))
        record.event_count += 1
        if len(record.events) > MAX_EVENTS:
            del record.events[MAX_EVENTS // 2]

    def _set_status(self, stop_reason: str = "") -> None:
        self.record.stop_reason = stop_reason
        if self._file:
            self._file.set_status(bool(self.record.done.all()), stop_reason)

    def close(self) -> None:
        """Close and unlock the file without changing its status."""
        if self._file:
            self._file.close()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self._set_status()
            report_progress(self.record.kind, self._done_count, len(self.record.done))
            on_error.pop_all()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._file is None:
            return
        if error is None:
            with contextlib.closing(self):
                self._set_status()
            return
        # A second write error, such as from the same full disk, must not mask `error`.
        with contextlib.suppress(RunFileError), contextlib.closing(self):
            self._set_status(_format_stop_reason(error))
            self.add_event(f"Stopped: {self.record.stop_reason}")
        if not isinstance(error, InputError | DivergenceError | RunFileError):
            progress = self._file.path, self._done_count, len(self.record.done)
            _logger.warning("%s holds %d of %d blocks; %s finishes it.", *progress, self._describe_resume())
        elif isinstance(error, InputError) and self._is_empty:
            # The empty file of an invalid request would block the corrected request.
            with contextlib.suppress(OSError):
                self._file.path.unlink()

    def _describe_resume(self) -> str:
        """Return the command that resumes the run, or the Python call if the run file is not sufficient."""
        devices = self.record.device.get("members", {"": self.record.device}).values()
        has_recipes = all(
            (recipe := item.get("recipe")) and not recipe.get("is_external") for item in devices
        )
        names = [*["device"] * (not has_recipes), *self.resume_arguments]
        keywords = ", ".join(f"{name}=..." for name in names)
        return f"hwnoise.resume(path, {keywords}) in Python" if names else "`hwnoise resume`"


def _format_stop_reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted with Ctrl-C."
    if isinstance(error, SystemExit):
        return "The process was terminated."
    return str(error) if isinstance(error, HwnoiseError) else f"{type(error).__name__}: {error}"
