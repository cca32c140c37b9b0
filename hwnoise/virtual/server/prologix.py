"""A virtual Prologix GPIB-Ethernet adapter, with virtual instruments on its bus."""

import re
from collections import deque

from hwnoise.virtual.server.session import StreamInstrument

_LINE = re.compile(rb"((?:\x1b.|[^\x1b\r\n])*+)[\r\n]", re.DOTALL)
_ESCAPE_OR_PLUS = re.compile(rb"\x1b(.)|\+", re.DOTALL)


class VirtualPrologix:
    def __init__(self, bus: dict[int, StreamInstrument]) -> None:
        self.bus = bus
        self.options = {"addr": 5, "auto": 1, "mode": 0, "eoi": 0, "eos": 0, "eot_enable": 1}
        self.options |= {"read_tmo_ms": 500, "savecfg": 1}
        self._buffer = b""
        self._pending_replies: dict[int, deque[bytes]] = {address: deque() for address in bus}

    def start_session(self) -> bytes:
        """Clear the adapter's input buffer. The instruments on the bus keep their unread replies."""
        self._buffer = b""
        return b""

    def receive_bytes(self, data: bytes) -> list[bytes]:
        self._buffer += data
        replies = []
        while line := _LINE.match(self._buffer):
            self._buffer = self._buffer[line.end() :]
            if line[1].startswith(b"++"):
                replies += self._execute_command(*line[1][2:].decode("latin-1").split() or [""])
            elif line[1] and self.options["mode"] and (address := self.options["addr"]) in self.bus:
                # Like the real adapter, drop unescaped plus signs.
                message = _ESCAPE_OR_PLUS.sub(lambda match: match[1] or b"", line[1])
                self._pending_replies[address] = deque(self.bus[address].receive_bytes(message + b"\n"))
                replies += self._execute_command("read") if self.options["auto"] else []
        return replies

    def _execute_command(self, name: str, *arguments: str) -> list[bytes]:
        address = self.options["addr"]
        if name == "ver":
            return [b"Prologix GPIB-ETHERNET Controller version 01.06.06.00\r\n"]
        if name == "read" and self._pending_replies.get(address):
            return [self._pending_replies[address].popleft()]
        if name == "clr" and address in self.bus:
            self._pending_replies[address].clear()
            self.bus[address].start_session()
        if name in self.options:
            if not arguments:
                return [f"{self.options[name]}\r\n".encode()]
            if arguments[0].isdigit():
                self.options[name] = int(arguments[0])
        return []
