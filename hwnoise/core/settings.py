"""The base of all validated settings, and the TOML files that hold them."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error

NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Bits = Annotated[int, Field(ge=1, le=24)]

MAX_TOML_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Unit:
    """The unit of a setting, as `Annotated[float, Unit("s")]`."""

    symbol: str


class Settings(BaseModel):
    """Immutable settings that reject unknown names, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, arbitrary_types_allowed=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would parse `compliance = true` as one ampere."""
        if bool in map(type, value if isinstance(value, list | tuple) else [value]):
            annotation = cls.model_fields[str(info.field_name)].annotation
            if not {bool, Any} & {annotation, *get_args(annotation)}:
                raise ValueError(f"true and false are not values of this setting, but it is {value!r}")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise an `InputError` of one sentence."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A misspelt name also makes its field missing, and the spelling is the cause.
            detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        name = ".".join(str(part) for part in detail["loc"])
        if detail["type"] == "extra_forbidden":
            if len(detail["loc"]) == 1:
                raise build_unknown_name_error("setting", name, cls.model_fields)
            raise InputError(f"Unknown setting {name!r}.")
        if detail["type"] == "tuple_type":
            raise InputError(f"{name} must be a list in square brackets, not {detail['input']!r}.")
        if detail["type"] == "missing":
            raise InputError(f"The setting {name} is missing.")
        if detail["type"] == "value_error":
            reason = str(detail["ctx"]["error"]).rstrip(".")
            raise InputError(f"{name}: {reason}." if name else f"{reason}.")
        requirement = detail["msg"].removeprefix("Input ").replace("should", "must", 1)
        raise InputError(f"{name} {requirement}, not {detail['input']!r}.")

    @classmethod
    def get_units(cls) -> dict[str, str]:
        """Return the unit symbol of each setting that declares one."""
        return {name: unit.symbol for name, unit in collect_markers(cls, Unit).items()}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed.

        Parameters
        ----------
        **changes
            The new values, by name.

        Returns
        -------
        Settings
            The validated copy.

        Raises
        ------
        InputError
            If a name is unknown or a value is invalid.
        """
        return self.parse(self.to_dict() | changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, as plain JSON and TOML values."""
        return self.model_dump(mode="json", exclude_defaults=True)


@functools.cache  # every validation of a model calls this
def collect_markers[Marker](settings_type: type[Settings], marker_type: type[Marker]) -> dict[str, Marker]:
    """Return the marker of each field that has one of `marker_type`, in field order."""
    fields = settings_type.model_fields.items()
    return {name: item for name, field in fields for item in field.metadata if isinstance(item, marker_type)}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_TOML_BYTES >> 20} MB, the limit for a settings file."
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
