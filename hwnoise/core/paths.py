"""Paths in settings files."""

from os import PathLike
from pathlib import Path
from typing import Any


def resolve_path(base_directory: Path, value: Any) -> Any:
    """Resolve a path against `base_directory`. Any other `value` is returned unchanged."""
    return base_directory / Path(value).expanduser() if isinstance(value, str | PathLike) else value
