"""The actions that a guard process runs after its parent has died, and the keys that identify instruments."""

import contextlib
import functools
import pickle
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.drivers.bench.parser import BenchSpec, Table, parse_bench
from hwnoise.drivers.bench.station import CONTROL_PREFIX, Station, get_output
from hwnoise.drivers.guard.ownership import find_taken_keys
from hwnoise.drivers.roles import VIRTUAL_SERIAL, BenchContext, Clock

_RETRY_DURATION = 30.0
"""In seconds. An instrument may answer only after its sweep, or once it has dropped the old connection."""
_RETRY_INTERVAL = 0.1


def _build_instrument_keys(table: Table, identity: str = "") -> list[str]:
    """Return the normalised address and, since one instrument has several addresses, a unique identity."""
    keys = []
    if "address" in table:
        address = str(table["address"]).strip().lower().replace("localhost", "127.0.0.1")
        address = re.sub(r"^(tcpip|usb|gpib)0?::|(::inst0)?::instr$", r"\1", address)
        keys.append(f"{address} {table.get('prologix_gpib', '')}".strip())
    serial_number = [*identity.split(","), "", ""][2].strip()
    if len(serial_number) >= 5 and re.search("[1-9]", serial_number) and VIRTUAL_SERIAL not in identity:
        keys.append(identity)
    return keys


def list_address_keys(spec: BenchSpec) -> list[str]:
    return [key for item in spec.instruments.values() for key in _build_instrument_keys(item.table)]


class _BenchShutdown:
    """Reconnects to the instruments of a bench file, and switches the listed outputs off."""

    def __init__(self, name: str, content: Table, overrides: Table, identities: Mapping[str, str]) -> None:
        self._spec, self._identities = parse_bench(name, content, overrides), identities
        limits = self._spec.limits
        self._context = BenchContext(limits, self._spec.kind.get_timing(limits), Clock())

    def __call__(self, token: str, outputs: list[str]) -> Iterator[str]:
        deadline, errors = time.monotonic() + _RETRY_DURATION, dict.fromkeys(outputs, "")
        # One attempt for each output in turn, so that an unreachable instrument does not block the others.
        while errors and time.monotonic() < deadline:
            for output in list(errors):
                try:
                    message = self._switch_off(token, output)
                except Exception as error:  # another package's driver can raise any exception
                    errors[output] = str(error)
                else:
                    del errors[output]
                    yield message
            time.sleep(_RETRY_INTERVAL if errors else 0)
        yield from (f"{output} may still be on: {error}" for output, error in errors.items())

    def _switch_off(self, token: str, output_name: str) -> str:
        spec, control_name = self._spec, output_name.removeprefix(CONTROL_PREFIX)
        is_control = control_name != output_name
        name = spec.controls[control_name].instrument if is_control else output_name
        item, identity = spec.instruments[name], self._identities[name]
        with contextlib.suppress(OSError):  # without a readable claim, switching off is the safe choice
            if find_taken_keys(token) & set(_build_instrument_keys(item.table, identity)):
                return f"Skipped {output_name}, because another run has taken {item.label}."
        with contextlib.closing(spec.connect_instrument(name, self._context)) as instrument:
            if instrument.identity != identity:
                return f"Skipped {output_name}, because {item.label} is now {instrument.identity!r}."
            output = (
                spec.create_control(control_name, instrument)
                if is_control
                else get_output(instrument, item.role)
            )
            assert output is not None
            output.switch_off()
        return f"Switched off {output_name} on {item.label}."


def build_shutdown_task(
    name: str, content: Table, overrides: Table, spec: BenchSpec, station: Station
) -> tuple[list[str], bytes]:
    """Return the keys of a bench file's instruments, and the task of its `Guard`."""
    identities = {key: instrument.identity for key, instrument in station.instruments.items()}
    tables = {key: item.table for key, item in spec.instruments.items()}
    keys = [
        entry for key, table in tables.items() for entry in _build_instrument_keys(table, identities[key])
    ]
    return keys, pickle.dumps(functools.partial(_BenchShutdown, name, content, overrides, identities))


class _EmergencyStop:
    def __init__(self, key: str, pickled_function: bytes) -> None:
        self._key, self._pickled_function = key, pickled_function

    def __call__(self, token: str, outputs: list[str]) -> Iterator[str]:
        with contextlib.suppress(OSError):
            if self._key in find_taken_keys(token):
                yield f"Skipped {self._key}, because another run has taken the bench."
                return
        # Unpickled only now, because importing the function's module may connect to the instruments.
        pickle.loads(self._pickled_function)()
        yield f"Called {self._key}."


def build_emergency_task(name: str, function: Any) -> tuple[list[str], bytes]:
    """Return the key of a bench of callables, and the task of a `Guard` that calls `function`."""
    import cloudpickle

    if not callable(function):
        raise InputError(f"emergency_stop must be a function, not {function!r}.")
    try:
        pickled_function = cloudpickle.dumps(function)
    except Exception as error:  # a __reduce__ method can raise any exception
        raise InputError(
            f"emergency_stop cannot be pickled ({error}); it must open its own connection to the instrument."
        ) from None
    key = f"{getattr(function, '__qualname__', 'emergency_stop')} of the bench {name}"
    return [key], pickle.dumps(functools.partial(_EmergencyStop, key, pickled_function))
