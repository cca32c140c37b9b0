"""Loading of the entry points through which devices, drivers and experiments are registered."""

import functools
import sys
from importlib import metadata
from typing import Any

from hwnoise.core.errors import InputError


@functools.cache  # a scan reads the metadata of every installed package
def _scan_entry_points(search_path: tuple[str, ...]) -> metadata.EntryPoints:
    return metadata.entry_points()


def _select_entry_points(category: str) -> metadata.EntryPoints:
    return _scan_entry_points(tuple(sys.path)).select(group=f"hwnoise.{category}s")


def list_entry_points(category: str) -> list[str]:
    """Return the names in the group of `category`: "driver" stands for `hwnoise.drivers`."""
    return sorted(_select_entry_points(category).names)


def load_entry_point(category: str, name: str, expected_type: type = object) -> Any:
    """Import the entry `name`, and no other, and return its target; None if it is not registered."""
    entry_points = _select_entry_points(category).select(name=name)
    targets = sorted({entry_point.value for entry_point in entry_points})
    if len(targets) > 1:
        raise InputError(f"The {category} {name!r} has conflicting entry points: {', '.join(targets)}.")
    if not targets:
        return None
    try:
        if not isinstance(target := entry_points[name].load(), expected_type):
            raise TypeError(f"expected a {expected_type.__name__}, not {target!r}")
    except Exception as error:  # importing another package can raise any exception
        raise InputError(f"Cannot load the {category} {name!r} from {targets[0]}: {error!r}.") from error
    return target
