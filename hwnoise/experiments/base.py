"""The base class of every experiment that can be swept, compared and started by name."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Self, get_type_hints, is_typeddict

from pydantic import create_model

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings
from hwnoise.device.device import Device
from hwnoise.experiments.comparison import ComparisonMethod
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.record import Plan, Record
from hwnoise.runfile.result import Result


class Experiment(Result):
    """A result that also declares its settings, and builds its plan from them."""

    settings_type: ClassVar[type] = Settings
    """A `Settings` class, or a TypedDict with `Field` annotations, which `Unpack` can show to an editor."""
    headline_metrics: ClassVar[tuple[str, ...]] = ()
    """The keys of the summary or the arrays that a sweep shows first. `compare` uses the first."""
    metric_units: ClassVar[Mapping[str, str]] = {}
    comparison_method: ClassVar[type[ComparisonMethod]] = ComparisonMethod
    loader_settings: ClassVar[tuple[str, ...]] = ()
    """Settings that only control how `resolve_fixed_settings` reads a file."""
    device_valued_settings: ClassVar[tuple[str, ...]] = ()
    """Settings whose value is a `Device`. A sweep stores its recipe, and opens it for each point."""

    @classmethod
    @abstractmethod
    def build_plan(cls, device: Device, settings: Any) -> Plan:
        """Declare a run's inputs, outputs and blocks, without driving `device`.

        `settings` is a dict with a validated value for every field of `settings_type`.
        """

    @classmethod
    def start(cls, device: Device, settings: Mapping[str, Any], out: OutPath = None) -> Self:
        """Validate `settings` and run the experiment, logging to the new run file `out`."""
        if not isinstance(device, Device):
            raise InputError(f"device must be a device from open_device, not {device!r}.")
        return cls.run(device, cls.build_plan(device, cls.parse_settings(settings)), out)

    @classmethod
    def select_kind(cls, device: Device, settings: Mapping[str, Any], base_directory: Path) -> str | None:
        """Return the kind of the experiment that `sweep` and `compare` run on `device` instead, if any.

        `settings` are not validated yet, and their paths are relative to `base_directory`.
        """
        return None

    @classmethod
    def restore_attachments(cls, record: Record, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return `Plan.attachments` from the further keyword `arguments` of `resume`.

        An override raises `InputError` if an argument is missing, or is not that of the run in `record`.
        """
        if arguments:
            raise InputError(f"A run of the kind {cls.kind} resumes without {', '.join(arguments)}.")
        return {}

    @classmethod
    def parse_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return dict(cls.get_settings_model().parse(settings))

    @classmethod
    def get_settings_model(cls) -> type[Settings]:
        return _build_settings_model(cls.settings_type)

    @classmethod
    def list_setting_names(cls) -> list[str]:
        return [*cls.get_settings_model().model_fields, *cls.loader_settings]

    @classmethod
    def load_setting(cls, name: str, value: Any, base_directory: Path) -> Any:
        """Read the file that a sweep's setting names, if any, so that workers and resumes need no files."""
        return value

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        """Return a sweep's `fixed` settings with the `loader_settings` replaced by the data they select."""
        return fixed

    @classmethod
    def measure_shared_settings(
        cls,
        open_nominal_device: Callable[[], AbstractContextManager[Device]],
        names: Collection[str],
        device_axes: Collection[str],
    ) -> dict[str, Any]:
        """Return JSON settings common to all points of a sweep over the device settings `device_axes`.

        `names` are the settings that the sweep passes itself. An experiment that adapts to its device fixes
        that adaptation here, because it would otherwise cancel the effect of the swept setting.
        """
        return {}


@functools.cache
def _build_settings_model(settings_type: type) -> type[Settings]:
    if not is_typeddict(settings_type):
        return settings_type
    fields = get_type_hints(settings_type, include_extras=True)
    return create_model(settings_type.__name__, __base__=Settings, **fields)


def check_not_axes(names: Sequence[str], axes: Mapping[str, Any]) -> None:
    if varied := [name for name in names if name in axes]:
        raise InputError(f"{varied[0]} cannot be an axis, because the file that it applies to is read once.")
