"""Driver lookup through the entry-point group `hwnoise.drivers`, which includes the built-in drivers."""

import inspect
from dataclasses import dataclass
from typing import Any

from hwnoise.core.entry_points import list_entry_points, load_entry_point
from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.drivers.roles import Instrument, Meter, Source


@dataclass(frozen=True)
class Driver:
    """The target of an entry point: the class for each role that the instrument supports."""

    source: type[Source] | None = None
    meter: type[Meter] | None = None
    instrument: type[Instrument] | None = None
    """For any other use, such as a camera, a switch matrix, or the instrument behind a control."""

    def __post_init__(self) -> None:
        for value, base in ((self.source, Source), (self.meter, Meter), (self.instrument, Instrument)):
            if value is not None and (not issubclass(value, base) or inspect.isabstract(value)):
                raise TypeError(f"{value.__name__} must subclass {base.__name__} and implement its methods")


def load_driver_class(name: str, role: str) -> Any:
    """Import the driver `name`, and no other, and return its class for `role`, a field of `Driver`."""
    if (driver := load_entry_point("driver", name, Driver)) is None:
        raise build_unknown_name_error("driver", name, list_entry_points("driver"))
    if getattr(driver, role) is None:
        raise InputError(f"The driver {name!r} does not support the {role} role.")
    return getattr(driver, role)
