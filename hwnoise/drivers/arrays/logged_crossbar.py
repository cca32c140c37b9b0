"""The base of physical arrays: reuse for many tiles, the write estimate, faults, and resumption."""

import contextlib
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwnoise.core.errors import InputError, RunFileError
from hwnoise.core.formatting import format_list
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.crossbar import Crossbar, ProductReadings, ProgrammedTile
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.crossbar_synapses import fit_mapping
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.synapses import validate_time
from hwnoise.drivers.arrays.journal import Journal, derive_content_key, get_journal_path
from hwnoise.drivers.bench.station import Station

FAULT_CAUSES = ("", "missed its level", "is shorted", "reads a negative resistance")
"""By fault code."""
MISSED, SHORTED, NEGATIVE = 1, 2, 3
_MAX_LISTED_FAULTS = 4
_logger = logging.getLogger("hwnoise")


@dataclass
class LoggedTile(ProgrammedTile):
    crossbar: LoggedCrossbar
    levels: Array
    key: Key
    stored: Array
    """The levels that were read back after programming."""
    faults: Array
    """[output, input]: indices into `FAULT_CAUSES`."""
    pulse_count: int | None = None
    needs_check: bool = False
    """Whether its programming was replayed, so that the array may have changed since."""

    def is_loaded(self) -> bool:
        return self.crossbar.loaded_key == self.key

    def ensure_loaded(self) -> None:
        """Call this before each reading that is not replayed."""
        if not self.is_loaded():
            raise InputError("The array holds another tile; program this one again before reading it.")
        if self.needs_check:
            self.needs_check = False
            self.crossbar.restore_tile(self)

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        validate_time(time, self.crossbar.max_time)
        vectors = _validate_matrix("inputs", inputs, self.crossbar.has_signed_inputs)
        if vectors.shape[1] != self.levels.shape[1]:
            raise InputError(f"inputs must have shape [batch, {self.levels.shape[1]}], not {vectors.shape}.")
        return self.crossbar.read_products(
            self, vectors, derive_content_key(derive_key(self.key, key), vectors)
        )


def _validate_matrix(name: str, values: Array, is_signed: bool) -> Array:
    matrix, low = validate_array(name, values), -1 if is_signed else 0
    if matrix.ndim != 2:
        raise InputError(f"{name} must be a matrix, not of shape {matrix.shape}.")
    if matrix.min() < low - 1e-6 or matrix.max() > 1 + 1e-6:
        raise InputError(f"{name} must lie between {low} and 1, not {matrix.min():g} to {matrix.max():g}.")
    return matrix.clip(low, 1)


def describe_faults(faults: dict[tuple[int, ...], int]) -> str:
    """Return a sentence on the fault code of each (output, input); an empty string if there are none."""
    items = [f"{list(cell)} {FAULT_CAUSES[code]}" for cell, code in sorted(faults.items())]
    listed = format_list(items, _MAX_LISTED_FAULTS)
    return f"Faulty cells [output, input], {len(items):,} in all: {listed}." if items else ""


class LoggedCrossbar(Crossbar):
    """A subclass sends each write and each reading through `journal.run_once`, with a unique key."""

    retains_tiles = False
    max_time = 0.0

    def __init__(self, station: Station) -> None:
        self.station = station
        self.journal = self.device_journal = Journal()
        """`journal` is the present run's log, and `device_journal` that of all operations without a file."""
        self.loaded_key: Key | None = None
        self.faults: dict[tuple[int, ...], int] = {}
        """The latest fault code of each (output, input), since the start of the latest run."""
        self.session_hooks: list[Callable[[Journal], contextlib.AbstractContextManager[None]]] = []
        """Each is entered for the duration of a run that has a file."""
        self.add_event: Callable[[str], None] = lambda text: None
        self._last_estimate = ""

    @abstractmethod
    def write_tile(self, levels: Array, key: Key) -> LoggedTile:
        """Program and read back validated `levels`."""

    @abstractmethod
    def restore_tile(self, tile: LoggedTile) -> None:
        """Read `tile` back, and write what has changed since its logged programming."""

    @abstractmethod
    def read_products(self, tile: LoggedTile, inputs: Array, key: Key) -> ProductReadings: ...

    @abstractmethod
    def describe_cost(self, tile_count: int, cell_count: int) -> str:
        """Return the number and duration of the writes of `tile_count` tiles of `cell_count` cells in all."""

    def extract_mapping(self, settings: MappingSettings) -> MappingSettings:
        """Return the mapping's part of `settings`, or raise `InputError` if its tiles are too large."""
        mapping = MappingSettings.parse(
            {name: getattr(settings, name) for name in MappingSettings.model_fields}
        )
        fit_mapping(mapping, self)
        return mapping

    def program_tile(self, levels: Array, key: Key) -> LoggedTile:
        targets = _validate_matrix("levels", levels, self.has_signed_weights)
        if (np.array(targets.shape) > self.max_shape).any():
            raise InputError(f"A tile of shape {targets.shape} is too large for the array, {self.max_shape}.")
        self.station.check_open()
        self.loaded_key, replay_count = None, self.journal.replay_count
        tile = self.write_tile(targets, derive_content_key(key, targets))
        self.loaded_key, tile.needs_check = tile.key, self.journal.replay_count > replay_count
        summary = {"levels": targets, "stored": tile.stored, "faults": tile.faults}
        self.journal.run_once("tile", tile.key, lambda: summary)
        faults = {tuple(cell): int(tile.faults[*cell]) for cell in np.argwhere(tile.faults).tolist()}
        if new_faults := {cell: code for cell, code in faults.items() if cell not in self.faults}:
            self.report_event(describe_faults(new_faults))
        self.faults |= faults
        tile.note = describe_faults(faults)
        return tile

    def report_event(self, text: str) -> None:
        _logger.warning("%s", text)
        self.add_event(text)

    def log_write_estimate(self, shapes: list[tuple[int, int]]) -> None:
        if not shapes:
            return
        message = self.describe_cost(len(shapes), sum(outputs * inputs for outputs, inputs in shapes))
        if self.journal.path and (logged_count := self.journal.count_entries("write")):
            message += f" The {logged_count:,} writes from before the interruption are not repeated."
        # A training loop programs the same shapes at every step.
        if message != self._last_estimate:
            self._last_estimate = message
            self.report_event(message)

    @contextlib.contextmanager
    def attach_run(
        self, path: Path | None, is_resumed: bool, add_event: Callable[[str], None]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in ("journal", "add_event"):
                stack.callback(setattr, self, name, getattr(self, name))
            self.add_event, self.faults, self._last_estimate = add_event, {}, ""
            if path is not None:
                journal_path = get_journal_path(path)
                if is_resumed and not journal_path.exists():
                    self.report_event(
                        f"{journal_path.name} is missing, so unfinished blocks are written again."
                    )
                self.journal = Journal(journal_path)
                stack.callback(self.journal.close)
                self.journal.start_run(is_resumed)
                for hook in self.session_hooks:
                    stack.enter_context(hook(self.journal))
            try:
                yield
            finally:
                with contextlib.suppress(RunFileError):  # it must not replace the error that stopped the run
                    if self.faults:
                        add_event(describe_faults(self.faults))
