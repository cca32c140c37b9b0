"""GPIB through a Prologix adapter, which can serve several instruments.

It is layered on any VISA port, so it also works with a vendor's VISA, and can reconnect after a fault.
"""

import re
from collections.abc import Callable
from typing import Any

from hwnoise.drivers.transport.visa import VisaPort, VisaSettings

_INIT_COMMANDS = b"++savecfg 0\n++mode 1\n++auto 0\n++eoi 1\n++eos 3\n++eot_enable 0\n++read_tmo_ms 3000"
_RESERVED_BYTES = re.compile(rb"[\n\r\x1b+]")


class _Adapter:
    def __init__(self, settings: VisaSettings) -> None:
        self.port = VisaPort(
            settings.model_copy(update={"baud": 115_200, "line_end": "LF", "flow_control": "none"})
        )
        self.clients: set[PrologixPort] = set()
        self.is_connected = False
        self.gpib_address: int | None = None


class PrologixPort:
    """One GPIB address on an adapter, with the interface of `VisaPort`."""

    max_reply_delay = 2.5
    """In seconds. The adapter's read timeout is 3 s."""

    def __init__(self, settings: VisaSettings, adapters: dict[str, Any]) -> None:
        self._adapter: _Adapter = adapters.setdefault(settings.address, _Adapter(settings))
        self._adapter.clients.add(self)
        self.byte_time = self._adapter.port.byte_time
        self._gpib_address, self._timeout = settings.prologix_gpib, settings.timeout
        self._is_listening = False

    def reconnect(self) -> None:
        self._adapter.is_connected = False
        self._select_address(self._timeout).write(b"++clr", self._timeout)

    def _select_address(self, timeout: float) -> VisaPort:
        adapter = self._adapter
        if not adapter.is_connected:
            adapter.gpib_address = None
            adapter.port.reconnect()
            adapter.port.write(_INIT_COMMANDS, timeout)
            adapter.is_connected = True
        if adapter.gpib_address != self._gpib_address:
            adapter.port.write(f"++addr {self._gpib_address}".encode(), timeout)
            adapter.gpib_address = self._gpib_address
        return adapter.port

    def _read_reply(self, read: Callable[[VisaPort], bytes], timeout: float) -> bytes:
        port = self._select_address(timeout)
        if not self._is_listening:
            port.write(b"++read eoi", timeout)
            self._is_listening = True
        # If the read fails, the reply may still arrive, and must not be read for another GPIB address.
        self._adapter.is_connected = False
        data = read(port)
        self._adapter.is_connected = True
        return data

    def write(self, message: bytes, timeout: float) -> None:
        self._is_listening = False
        self._select_address(timeout).write(_RESERVED_BYTES.sub(b"\x1b\\g<0>", message), timeout)

    def read_line(self, timeout: float) -> bytes:
        return self._read_reply(lambda port: port.read_line(timeout), timeout)

    def read_bytes(self, count: int, timeout: float) -> bytes:
        return self._read_reply(lambda port: port.read_bytes(count, timeout), timeout)

    def close(self) -> None:
        self._adapter.clients.discard(self)
        if not self._adapter.clients:
            self._adapter.is_connected = False
            self._adapter.port.close()
