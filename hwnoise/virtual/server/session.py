"""The server's side of one client's session, which frames messages for a transport."""

import time
from collections import deque
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from hwnoise.virtual.server.scpi_syntax import ScpiError

type Delivery = list[tuple[float, bytes | None]]
"""The chunks of a reply, each with its delay in seconds after the previous one. None drops the connection."""


class StreamInstrument(Protocol):
    def start_session(self) -> bytes:
        """Prepare for a new client, and return any unsolicited bytes to send to it."""

    def receive_bytes(self, data: bytes) -> list[bytes]:
        """Buffer `data` from the client, and return the replies to the messages that it completes."""


@runtime_checkable
class MessageInstrument(StreamInstrument, Protocol):
    """An IEEE 488.2 instrument, which can also be served over HiSLIP and VXI-11."""

    def queue_error(self, error: ScpiError) -> None: ...


class Session:
    """A raw byte stream. Raising `ConnectionAbortedError` ends a session."""

    channel_count = 1
    """The number of TCP connections that the client opens."""

    def __init__(self, instrument: StreamInstrument, schedule_reply: Callable[[bytes], Delivery]) -> None:
        self.instrument, self._schedule_reply = instrument, schedule_reply
        self.output = [bytearray() for _ in range(self.channel_count)]
        """For each channel, the bytes to transmit."""
        self._scheduled: deque[tuple[float, bytes | None, bool]] = deque()
        """The due time of each chunk, its data, and whether it ends a reply."""

    def receive_bytes(self, channel: int, data: bytes) -> None:
        for reply in self.instrument.receive_bytes(data):
            due_time, chunks = time.monotonic(), self._schedule_reply(reply)
            for count, (delay, chunk) in enumerate(chunks, 1):
                due_time += delay
                self._scheduled.append(
                    (due_time, chunk, count == len(chunks) and (chunk or b"")[-1:] == b"\n")
                )

    def _emit_chunk(self, chunk: bytes, is_end: bool) -> None:
        self.output[0] += chunk

    def emit_due_output(self) -> float | None:
        """Append what is due to `output`, and return the positive delay until the next call, if any."""
        while self._scheduled:
            due_time, chunk, is_end = self._scheduled[0]
            if (delay := due_time - time.monotonic()) > 0:
                return delay
            if chunk is None:
                raise ConnectionAbortedError
            self._scheduled.popleft()
            self._emit_chunk(chunk, is_end)
        return None


class MessageSession(Session):
    """A transport that marks the end of each message, and so detects an unread reply."""

    instrument: MessageInstrument

    def _clear_reply(self) -> None:
        self._scheduled.clear()

    def _execute_data(self, data: bytes, is_end: bool, has_unread_reply: bool) -> None:
        if has_unread_reply or self._scheduled:
            self._clear_reply()
            self.instrument.queue_error(ScpiError(-410, "Query INTERRUPTED"))
        super().receive_bytes(0, data + b"\n" if is_end and not data.endswith(b"\n") else data)

    def _clear_device(self) -> None:
        self._clear_reply()
        self.instrument.start_session()
