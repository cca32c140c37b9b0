"""The addresses that VISA and pyserial report. No instrument is opened."""

import warnings

from serial.tools import list_ports

from hwnoise.core.errors import InstrumentError
from hwnoise.drivers.transport.visa import get_resource_manager


def list_visa_resources(visa: str) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # pyvisa-py warns about every missing optional package
            return list(get_resource_manager(visa).list_resources("?*"))
    except Exception as error:  # the backends raise arbitrary exception types
        reason = " ".join(str(error).split())
        raise InstrumentError(f"VISA ({visa}) cannot list its resources: {reason}") from None


def list_unavailable_transports(visa: str) -> dict[str, str]:
    """Return the reason why pyvisa-py cannot use each transport that lacks a package or a library."""
    if visa != "pyvisa-py":
        return {}
    from pyvisa_py.sessions import Session

    issues = Session.iter_session_classes_issues()
    return {interface.name.upper(): " ".join(reason.split()) for (interface, _), reason in issues}


def list_serial_ports() -> dict[str, str]:
    """Return the description of each serial port, sorted by device name."""
    return dict(sorted((port.device, port.description) for port in list_ports.comports()))
