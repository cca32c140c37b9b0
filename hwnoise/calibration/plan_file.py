"""The `plan` file of a sweep that calibrates a delay loop or an array."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.core.paths import resolve_path
from hwnoise.experiments.base import check_not_axes


def merge_plan_file(
    merge_settings: Callable[[Any, float | None, Mapping[str, Any]], dict[str, Any]],
    fixed: dict[str, Any],
    axes: Mapping[str, Sequence[Any]],
    base_directory: Path,
) -> dict[str, Any]:
    """Return `fixed` with `plan` replaced by the settings in that file, which `fixed` and `axes` override."""
    check_not_axes(["plan"], axes)
    if "dark" in axes:
        raise InputError("dark cannot be an axis, because the dark level of a loop or an array is fitted.")
    settings = dict(fixed)
    plan, dark = resolve_path(base_directory, settings.pop("plan", None)), settings.pop("dark", None)
    return {name: value for name, value in merge_settings(plan, dark, settings).items() if name not in axes}
