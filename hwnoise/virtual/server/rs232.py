"""The RS-232 interface of a virtual Keithley 2400."""

import re

from hwnoise.virtual.server.session import StreamInstrument

_BREAK_CHARACTERS = re.compile(rb"[\x03\x18]")


class VirtualRs232:
    """Executes a message after CR, clears on ^C or ^X, and ends replies with `reply_terminator`."""

    def __init__(self, instrument: StreamInstrument, reply_terminator: bytes = b"\r") -> None:
        self._instrument, self._reply_terminator = instrument, reply_terminator
        self._buffer = b""

    def start_session(self) -> bytes:
        """Keep an incomplete message: a serial line does not signal a new client."""
        return b""

    def receive_bytes(self, data: bytes) -> list[bytes]:
        *lines, self._buffer = (self._buffer + data).split(b"\r")
        messages = [_BREAK_CHARACTERS.split(line)[-1].replace(b"\n", b" ") + b"\n" for line in lines]
        return [
            reply[:-1] + self._reply_terminator
            for reply in self._instrument.receive_bytes(b"".join(messages))
        ]
