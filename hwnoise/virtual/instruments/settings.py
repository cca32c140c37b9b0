"""Declarations of the settings of a virtual SCPI instrument, and their data types."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from hwnoise.virtual.server import scpi_syntax
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError, parse_number, strip_quotes


class DataType(Protocol):
    def parse_value(self, argument: Argument) -> Any: ...
    def format_value(self, value: Any) -> str: ...


@dataclass(frozen=True)
class Number:
    minimum: float = -1e30
    maximum: float = 1e30
    integer: bool = False
    steps: tuple[float, ...] = ()
    """If not empty, the valid values in ascending order. A magnitude is rounded up to one of them."""

    def parse_value(self, argument: Argument) -> float:
        minimum, maximum = (self.steps[0], self.steps[-1]) if self.steps else (self.minimum, self.maximum)
        if isinstance(argument, str) and argument.upper() in ("MIN", "MINIMUM", "MAX", "MAXIMUM"):
            value = minimum if argument.upper().startswith("MIN") else maximum
        else:
            value = parse_number(argument)
        if self.steps:
            value = next((step for step in self.steps if step >= abs(value) * (1 - 1e-9)), 1e99)
        if not minimum <= value <= maximum:
            raise ScpiError(-222, "Data out of range")
        return round(value) if self.integer else value

    def format_value(self, value: float) -> str:
        return str(int(value)) if self.integer else f"{value:+.9E}"


@dataclass(frozen=True)
class Boolean:
    false_keywords: tuple[str, ...] = ("OFF",)

    def parse_value(self, argument: Argument) -> bool:
        text = strip_quotes(argument).upper()
        return text == "ON" or (text not in self.false_keywords and parse_number(argument) != 0)

    def format_value(self, value: bool) -> str:
        return str(int(value))


@dataclass(frozen=True)
class Keyword:
    """One of the space-separated `choices`, in a manual's notation. The value is its short form."""

    choices: str
    quoted: bool = False

    def parse_value(self, argument: Argument) -> str:
        text = strip_quotes(argument)
        if (text != argument) == self.quoted:
            for choice in self.choices.split():
                if match := scpi_syntax.compile_notation(choice).fullmatch(text.upper()):
                    short_form = re.sub(r"[\[\]#]", "", scpi_syntax.get_short_form(choice))
                    return short_form + "".join(match.groups(""))
        raise ScpiError(-224, "Illegal parameter value")

    def format_value(self, value: str) -> str:
        return f'"{value}"' if self.quoted else value


BOOLEAN = Boolean()
AUTO_MODE = Boolean(("OFF", "ONCE"))
"""For automatic functions: ONCE runs the function one time and leaves it off."""


@dataclass(frozen=True)
class Setting:
    """A value that the header `notation` sets, and that the corresponding query returns."""

    notation: str
    data_type: DataType
    reset_value: Any
    initial_value: Any = None
    """The value before the first *RST, as a previous user might leave it. None means `reset_value`."""
    disables: str | None = None
    """The name of a boolean setting, such as auto-ranging, that setting this value switches off."""


def declare_inert(data_type: DataType, reset_value: Any, *notations: str) -> dict[str, Setting]:
    """Return settings that are validated, stored and read back, but affect no reading."""
    return {notation: Setting(notation, data_type, reset_value) for notation in notations}
