"""Reading of a directory that holds one scan, spectrum or camera frame per step."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.channels import Channels, Query
from hwnoise.experiments.recordings.result import format_names
from hwnoise.runfile.storage import check_memory

_NUMBER = re.compile(r"[-+]?\d[\d.]*")


def list_scans(directory: Path, pattern: str | None) -> list[Path]:
    """Return the scans in natural order: the files that match `pattern`, or the one numbered series."""
    paths = [path for path in directory.iterdir() if path.is_file() and not path.name.startswith(".")]
    if pattern is not None:
        paths = [path for path in paths if path.match(pattern)]
    else:
        templates = {path: _NUMBER.sub("*", path.stem) + path.suffix.lower() for path in paths}
        series = [name for name, count in Counter(templates.values()).items() if count > 1]
        if len(series) > 1:
            raise InputError(f"{directory} holds the series {format_names(sorted(series))}; set pattern.")
        paths = [path for path in paths if templates[path] in series]
    if len(paths) < 2:
        description = "numbered files" if pattern is None else f"files that match pattern={pattern!r}"
        raise InputError(f"{directory} needs one scan per step, but has {len(paths)} {description}.")
    paths.sort(key=lambda path: [int(part) if part.isdecimal() else part for part in _split_digits(path)])
    _check_numbering(paths)
    return paths


def _split_digits(path: Path) -> list[str]:
    return re.split(r"(\d+)", path.name.casefold())


def _check_numbering(paths: list[Path]) -> None:
    """Reject a gap in a counter, which would shift every later step."""
    fields = zip(*(_split_digits(path)[1::2] for path in paths), strict=False)
    counters = [field for field in fields if len(set(field)) > 1]
    if counters and len(counters[0][-1]) < 8:  # a longer number is a timestamp
        increments = np.diff(list(map(int, counters[0])))
        if increments.min() >= 1 and np.mean(increments == 1) > 0.5 and increments.max() > 1:
            index = int(np.argmax(increments > 1))
            raise InputError(
                f"A scan is missing between {paths[index].name} and {paths[index + 1].name}; "
                "a recording needs every step."
            )


class Scans:
    """The arrays that every scan has, stacked as [step, value]."""

    def __init__(self, paths: list[Path], decimal: str | None, sheet: str | None) -> None:
        self._paths, self.first = paths, Channels(paths[0], decimal, sheet)
        size = sum(values.nbytes for values in self.first.arrays.values())
        check_memory(2 * size * len(paths), f"The directory {paths[0].parent}", "set pattern to fewer scans")
        self._scans = [self.first, *(Channels(path, decimal, sheet) for path in paths[1:])]

    def stack_values(self, name: str) -> Array:
        shape = self.first.get_values(name).shape
        for scan in self._scans:
            if name not in scan.arrays or scan.arrays[name].shape != shape:
                content = f"shape {scan.arrays[name].shape}" if name in scan.arrays else "no numbers"
                raise InputError(f"{name!r} has {content} in {scan.name}, but {shape} in {self.first.name}.")
        return np.stack([scan.get_values(name).ravel() for scan in self._scans])

    def _list_varying(self, exclude: list[str]) -> list[str]:
        return [
            name
            for name in self.first.list_signals(exclude)
            if not all(
                np.array_equal(scan.arrays.get(name, ()), self.first.get_raw_values(name))
                for scan in self._scans
            )
        ]

    def select_names(self, role: str, query: Query | None, exclude: list[str]) -> list[str]:
        """Return the names for `role`. By default an input is constant within a scan, and a state is not."""
        if query is not None:
            return self.first.resolve_names(query, exclude)
        if names := self.first.find_role(role):
            return names
        varying = self._list_varying(exclude)
        names = [name for name in varying if (np.ptp(self.first.arrays[name]) == 0) == (role == "inputs")]
        if len(names) != 1:
            hint = ", or to a file or an array with one value per scan" * (role == "inputs")
            candidates = self.first.format_candidates(names or self.first.list_signals(exclude))
            raise InputError(f"For {self._paths[0].parent}, set {role} to one of {candidates}{hint}.")
        return names

    def read_inputs(self, name: str) -> Array:
        """Return the mean over each scan, because a setting may be read back at every point of a scan."""
        values = self.stack_values(name)
        return np.asarray(values[:, 0] + np.mean(values - values[:, :1].astype(np.float64), axis=1))

    def label_nodes(self, name: str) -> list[str]:
        """Return a label for each value of `name`, from the scan's axis if it has exactly one."""
        values, varying = self.first.arrays[name], self._list_varying([])
        axes = [
            axis_name
            for axis_name, axis in self.first.arrays.items()
            if axis_name not in varying and axis.shape == values.shape and len(np.unique(axis)) == axis.size
        ]
        if len(axes) == 1 and values.size > 1:
            return [f"{name} at {axes[0]} = {value:.8g}" for value in self.first.arrays[axes[0]].flat]
        return label_columns(name, values.size)


def label_columns(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name} {index}" for index in range(count)]
