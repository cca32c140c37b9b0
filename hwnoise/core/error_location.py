"""Prefixing of validation errors with the file or table that caused them."""

import contextlib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings, read_toml


@contextlib.contextmanager
def prefix_errors(location: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error.__cause__


def load_settings[T: Settings](settings_type: type[T], path: str | PathLike[str]) -> T:
    """Parse a TOML file, and name `path` in any validation error."""
    content = read_toml(Path(path))
    with prefix_errors(path):
        return settings_type.parse(content)
