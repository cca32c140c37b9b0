"""The append-only log of an array's writes and readings, from which a resumed run replays them.

A run file's size is fixed before its run, but the number of pulses is not, so this is a separate SQLite file.
"""

import contextlib
import hashlib
import json
import math
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hwnoise.core.errors import RunFileError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key

type Arrays = Mapping[str, Array]

FORMAT_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS operations
    (id INTEGER PRIMARY KEY, time REAL, kind TEXT, key TEXT, shapes TEXT, data BLOB);
CREATE INDEX IF NOT EXISTS operations_by_key ON operations (key);
PRAGMA user_version = {FORMAT_VERSION};
"""
_RUN_START = "start"
"""The kind of the row that begins a run. Earlier rows belong to a deleted run file of the same name."""


@dataclass(frozen=True)
class Operation:
    """One entry of the log; `docs/guides/array-benches.md` lists the arrays of each kind."""

    kind: str
    time: float
    """Unix time."""
    arrays: Arrays


def get_journal_path(run_path: Path) -> Path:
    return run_path.with_name(f"{run_path.name}.readings.db")


def derive_content_key(key: Key, *arrays: Array) -> Key:
    """Return a child of `key` that also depends on `arrays`, so that other values are never replayed."""
    digests = (hashlib.blake2b(np.ascontiguousarray(array, float)).hexdigest() for array in arrays)
    return derive_key(key, *digests)


def _decode_arrays(shapes: str, data: bytes) -> Arrays:
    values, arrays, start = np.frombuffer(data, "<f8"), {}, 0
    for name, shape in json.loads(shapes).items():
        arrays[name] = values[start : (start := start + math.prod(shape))].reshape(shape).copy()
    return arrays


class Journal:
    """With `path=None`, the log is a temporary file that is deleted with this object."""

    def __init__(self, path: Path | None = None, *, is_read_only: bool = False) -> None:
        self.path, self._replayed_ids = path, set[int]()
        self._first_id = self._last_replayable_id = 0
        address = f"{path.resolve().as_uri()}?mode={'rw' if is_read_only else 'rwc'}" if path else ""
        with self._translate_errors():
            self._database = sqlite3.connect(address, uri=True, autocommit=True, check_same_thread=False)
            self.close = weakref.finalize(self, self._database.close)
            if (version := self._database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise RunFileError(f"{path} has format version {version}, which needs a newer hwnoise.")
            if not is_read_only:
                self._database.executescript(_SCHEMA)
            self._first_id = self._query_last_id(_RUN_START)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise RunFileError(
                f"Cannot use the array log {self.path or 'in the temporary directory'}: {error}."
            ) from None

    def _query_last_id(self, kind_pattern: str) -> int:
        query = "SELECT id FROM operations WHERE kind LIKE ? ORDER BY id DESC LIMIT 1"
        return int((self._database.execute(query, (kind_pattern,)).fetchone() or (0,))[0])

    def start_run(self, is_resumed: bool) -> None:
        """Begin a new run, or make the entries of the latest run available for replay."""
        if not is_resumed:
            self.append_entry(_RUN_START, 0, {})
        with self._translate_errors():
            self._first_id, self._last_replayable_id = map(self._query_last_id, (_RUN_START, "%"))

    def append_entry(self, kind: str, key: Key, values: Mapping[str, Any]) -> Arrays:
        """Commit one entry, and return `values` as float arrays."""
        arrays = {name: np.array(value, "<f8") for name, value in values.items()}
        shapes = json.dumps({name: array.shape for name, array in arrays.items()})
        row = time.time(), kind, f"{key:016x}", shapes, b"".join(array.tobytes() for array in arrays.values())
        with self._translate_errors():
            self._database.execute("INSERT INTO operations VALUES (NULL, ?, ?, ?, ?, ?)", row)
        return arrays

    def replay_entry(self, kind: str, key: Key) -> Arrays | None:
        """Return the next entry with this `kind` and `key` from before the interruption, if there is one."""
        if self._last_replayable_id <= self._first_id:
            return None
        query = "SELECT id, shapes, data FROM operations WHERE key = ? AND kind = ? AND id BETWEEN ? AND ?"
        arguments = f"{key:016x}", kind, self._first_id, self._last_replayable_id
        with self._translate_errors():
            for row_id, shapes, data in self._database.execute(f"{query} ORDER BY id", arguments).fetchall():
                if row_id not in self._replayed_ids:
                    self._replayed_ids.add(row_id)
                    return _decode_arrays(shapes, data)
        return None

    def run_once(self, kind: str, key: Key, operate: Callable[[], Mapping[str, Any]]) -> Arrays:
        """Return the logged result of an operation, or else call `operate` and log its result."""
        return self.replay_entry(kind, key) or self.append_entry(kind, key, operate())

    @property
    def replay_count(self) -> int:
        return len(self._replayed_ids)

    def count_entries(self, kind: str) -> int:
        with self._translate_errors():
            query = "SELECT COUNT(*) FROM operations WHERE kind = ? AND id > ?"
            return int(self._database.execute(query, (kind, self._first_id)).fetchone()[0])

    def iterate_operations(self, kind: str | None = None) -> Iterator[Operation]:
        """Yield the latest run's entries of `kind`, or of all kinds, in order."""
        query = "SELECT kind, time, shapes, data FROM operations WHERE kind LIKE ? AND id > ? ORDER BY id"
        with self._translate_errors():
            for row in self._database.execute(query, (kind or "%", self._first_id)):
                yield Operation(row[0], row[1], _decode_arrays(*row[2:]))
