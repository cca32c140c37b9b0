"""`read_array_log`: every write, reading and fault of an array bench."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.drivers.arrays.journal import Journal, Operation, get_journal_path
from hwnoise.drivers.arrays.logged_crossbar import FAULT_CAUSES, LoggedCrossbar

if TYPE_CHECKING:
    from pandas import DataFrame


class ArrayLog:
    """The log of an array bench's writes, readings and faults, from `read_array_log`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> with hw.open_device("sim:crossbar", seed=1) as bench:
    ...     matrix = hw.program_matrix(bench, [[1.0, -0.5]])
    ...     list(hw.read_array_log(bench).tabulate_faults().columns)
    ['time', 'output', 'input', 'cause', 'level', 'stored']
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def __repr__(self) -> str:
        return f"<ArrayLog of {self.write_count:,} writes>"

    @property
    def write_count(self) -> int:
        """The number of calls of `program`, or of sweeps with pulses. Write-verify has one per pulse."""
        return self._journal.count_entries("write")

    def iterate_operations(self, kind: str | None = None) -> Iterator[Operation]:
        """Iterate over the entries of the log, in order.

        Parameters
        ----------
        kind : {"write", "read", "tile"}, optional
            The kind of entry. The default is all.

        Yields
        ------
        Operation
            An entry with its `time` and its `arrays`, which the manual's page "Array benches" lists.
        """
        return self._journal.iterate_operations(kind)

    def tabulate_faults(self) -> DataFrame:
        """Return one row for each programming of a faulty cell, with its target and its stored level."""
        import pandas as pd

        rows = []
        for tile in self.iterate_operations("tile"):
            faults, levels, stored = (tile.arrays[name] for name in ("faults", "levels", "stored"))
            for cell in np.argwhere(faults).tolist():
                rows.append(
                    (tile.time, *cell, FAULT_CAUSES[int(faults[*cell])], levels[*cell], stored[*cell])
                )
        return pd.DataFrame(rows, columns=["time", "output", "input", "cause", "level", "stored"])

    def close(self) -> None:
        """Release the file, which Windows requires before it is moved or deleted."""
        if self._journal.path is not None:
            self._journal.close()


def read_array_log(source: Device | str | PathLike[str]) -> ArrayLog:
    """Return the log of an array bench's writes, readings and faults.

    Parameters
    ----------
    source : Device, str or path-like
        The run file of an experiment on the bench, or the open device for operations that had no run file.

    Returns
    -------
    ArrayLog
        The log, which can list its entries and tabulate the faulty cells.

    Raises
    ------
    InputError
        If `source` is not an array bench, or its directory has no log.

    Examples
    --------
    >>> import hwnoise as hw
    >>> with hw.open_device("sim:crossbar", seed=1) as bench:
    ...     outputs = hw.program_matrix(bench, [[1.0, -0.5]]).multiply_inputs([[1.0, 0.0]])
    ...     hw.read_array_log(bench).write_count > 0
    True
    """
    if isinstance(source, Device):
        if not isinstance(source.crossbar, LoggedCrossbar):
            raise InputError(f"The device {source.name} is not an array bench, so it has no array log.")
        return ArrayLog(source.crossbar.device_journal)
    if not isinstance(source, str | PathLike):
        raise InputError(f"source must be a device or the path of a run file, not {source!r}.")
    if not (path := get_journal_path(Path(source).expanduser())).is_file():
        raise InputError(f"There is no array log {path}; it belongs beside the run file.")
    return ArrayLog(Journal(path, is_read_only=True))
