"""A single-threaded server that exposes virtual instruments on loopback ports."""

import contextlib
import selectors
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from hwnoise.virtual.server.hislip import HislipSession
from hwnoise.virtual.server.session import Delivery, MessageInstrument, Session, StreamInstrument
from hwnoise.virtual.server.vxi11 import Vxi11Session

HOST = "127.0.0.1"
TRANSPORTS = {
    "socket": "TCPIP0::{host}::{port}::SOCKET",
    "hislip": "TCPIP0::{host}::hislip0,{port}::INSTR",
    "vxi11": "TCPIP0::{host},{port}::inst0::INSTR",
}
"""The VISA resource name of each transport. A SCPI instrument's port serves all of them."""
_SEND_RETRY_INTERVAL = 0.001


@dataclass
class Endpoint:
    """The port of one instrument. Like most real instruments, it accepts one client at a time."""

    instrument: StreamInstrument
    listener: socket.socket
    schedule_reply: Callable[[bytes], Delivery] = lambda reply: [(0.0, reply)]
    """Schedules the transmission of a reply. Replace it to inject faults."""
    connections: list[socket.socket] = field(default_factory=list)
    """The client's connections, by channel."""
    session: Session | None = None
    """None until the client's first bytes show its transport."""

    def get_resource(self, transport: str) -> str:
        """Return the VISA resource name for one of `TRANSPORTS`."""
        return TRANSPORTS[transport].format(host=HOST, port=self.listener.getsockname()[1])

    @property
    def resource(self) -> str:
        """The VISA resource name of the raw socket."""
        return self.get_resource("socket")

    @property
    def client(self) -> socket.socket | None:
        """The client's first connection, if a client is connected."""
        return next(iter(self.connections), None)

    def open_session(self, first_bytes: bytes) -> Session:
        session_types = (
            (HislipSession, Vxi11Session) if isinstance(self.instrument, MessageInstrument) else ()
        )
        session_type = next((item for item in session_types if item.is_opening_request(first_bytes)), Session)
        self.session = session_type(self.instrument, lambda reply: self.schedule_reply(reply))
        return self.session

    @property
    def url(self) -> str:
        """The pyserial URL."""
        return f"socket://{HOST}:{self.listener.getsockname()[1]}"


class Server:
    """A context manager that serves each instrument on a separate port."""

    def __init__(self, instruments: Mapping[str, StreamInstrument]) -> None:
        self.endpoints = {
            name: Endpoint(instrument, socket.create_server((HOST, 0)))
            for name, instrument in instruments.items()
        }
        self._selector = selectors.DefaultSelector()
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._selector.register(self._stop_receiver, selectors.EVENT_READ)
        for endpoint in self.endpoints.values():
            self._selector.register(endpoint.listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run_event_loop, name="virtual instruments", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_sender.close()
        self._thread.join()

    def _run_event_loop(self) -> None:
        instruments = (endpoint.instrument for endpoint in self.endpoints.values())
        timers = [item.poll_timer for item in instruments if hasattr(item, "poll_timer")]
        try:
            while True:
                delays = [*map(self._send_due_output, self.endpoints.values()), *(poll() for poll in timers)]
                timeout = min(filter(None, delays), default=None)
                ready = {key.fileobj for key, _ in self._selector.select(timeout)}
                if self._stop_receiver in ready:
                    return
                # Sources come first, so that a trigger is processed before the query of the trigger status.
                for endpoint in self.endpoints.values():
                    if ready.intersection(endpoint.connections):
                        self._read_client(endpoint)
                    if endpoint.listener in ready:
                        self._accept_client(endpoint)
        finally:
            for key in list(self._selector.get_map().values()):
                assert isinstance(key.fileobj, socket.socket)
                key.fileobj.close()
            self._selector.close()

    def _accept_client(self, endpoint: Endpoint) -> None:
        connection, _ = endpoint.listener.accept()
        # A reconnecting client has closed its old connection, but the EOF may still be unread.
        while self._read_client(endpoint):
            pass
        if len(endpoint.connections) >= (endpoint.session or Session).channel_count:
            connection.close()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        endpoint.connections.append(connection)
        self._selector.register(connection, selectors.EVENT_READ)
        if endpoint.session is None and (banner := endpoint.instrument.start_session()):
            endpoint.open_session(b"").output[0] += banner

    def _read_client(self, endpoint: Endpoint) -> bool:
        """Pass the available input to the session, and return whether there was any."""
        for channel, connection in enumerate(endpoint.connections):
            try:
                if not (data := connection.recv(2**18)):
                    raise ConnectionAbortedError
                (endpoint.session or endpoint.open_session(data)).receive_bytes(channel, data)
            except BlockingIOError:
                continue
            except OSError:
                self._drop_client(endpoint)
                return False
            return True
        return False

    def _drop_client(self, endpoint: Endpoint) -> None:
        connections, endpoint.connections, endpoint.session = endpoint.connections, [], None
        for connection in connections:
            self._selector.unregister(connection)
            connection.close()

    def _send_due_output(self, endpoint: Endpoint) -> float | None:
        """Send what is due, and return the positive delay until the next attempt, if any."""
        if (session := endpoint.session) is None:
            return None
        try:
            try:
                delay = session.emit_due_output()
            finally:  # the bytes before an injected disconnection still arrive
                for connection, output in zip(endpoint.connections, session.output, strict=False):
                    if output:
                        with contextlib.suppress(BlockingIOError):
                            del output[: connection.send(output)]
        except OSError:
            self._drop_client(endpoint)
            return None
        return _SEND_RETRY_INTERVAL if any(session.output) else delay
