"""Resolution of a task that names a file, for commands and sweeps."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.core.paths import resolve_path
from hwnoise.experiments.base import check_not_axes
from hwnoise.experiments.esn.tasks.series import is_builtin_task

LOADER_SETTINGS = ("inputs", "targets", "decimal", "sheet")


def resolve_task_file(
    settings: Mapping[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path, name: str = "task"
) -> dict[str, Any]:
    """Return `settings` without the `LOADER_SETTINGS`, and with the setting `name` loaded if it is a file."""
    task, remaining = settings.get(name), dict(settings)
    options = {key: value for key in LOADER_SETTINGS if (value := remaining.pop(key, None)) is not None}
    is_path = isinstance(task, PathLike) or (isinstance(task, str) and not is_builtin_task(task))
    path = resolve_path(base_directory, settings[name]) if is_path else None
    if path is None or not (path.suffix or path.is_file()):
        if unused := [key for key in LOADER_SETTINGS if key in options or key in axes]:
            raise InputError(f"{unused[0]} applies only if {name} is one fixed file, not {task!r}.")
        return remaining
    from hwnoise.experiments.esn.tasks.series_file import load_task

    check_not_axes((*LOADER_SETTINGS, "horizon"), axes)
    horizon = remaining.pop("horizon", None)
    return remaining | {name: load_task(path, horizon=horizon, **options)}
