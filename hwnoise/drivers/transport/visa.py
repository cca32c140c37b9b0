"""Byte streams over pyvisa, with a deadline on every operation."""

import contextlib
import math
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from threading import Event, Thread
from typing import Annotated, Any, Literal, Self

import pyvisa
from pydantic import AfterValidator, Field, model_validator
from pyvisa import rname
from pyvisa.constants import ControlFlow

from hwnoise.core.settings import Settings

MAX_REPLY_BYTES = 2**26
_MAX_SHORT_READ_BYTES = 16
_CHUNK_BYTES = 2**18
_LINE_TERMINATORS = {"LF": b"\n", "CR": b"\r"}
FlowControl = Literal["none", "xon_xoff", "rts_cts"]
_CLOSE_TIMEOUT = 0.25
_WATCHDOG_DELAY = 0.25
"""The seconds after VISA's timeout at which the watchdog shuts the socket down."""


def _validate_address(address: str) -> str:
    address = address.strip()
    if not address:
        raise ValueError("fill in the instrument's VISA resource name; see `hwnoise bench list`")
    # A URL would be passed to pyserial's handlers, one of which writes files.
    if address.isprintable() and "://" not in address:
        with contextlib.suppress(rname.InvalidResourceName):
            rname.parse_resource_name(address)
            return address
    examples = "TCPIP0::<host>::5025::SOCKET or GPIB0::24::INSTR"
    raise ValueError(f"{address!r} is not a VISA resource name, such as {examples}")


class VisaSettings(Settings):
    address: Annotated[str, AfterValidator(_validate_address)]
    visa: Literal["pyvisa-py", "vendor"] = "pyvisa-py"
    timeout: Annotated[float, Field(ge=0.01, le=600)] = 5.0
    prologix_gpib: Annotated[int, Field(ge=0, le=30)] | None = None
    """The instrument's GPIB address, if `address` is that of a Prologix adapter."""
    baud: Annotated[int, Field(ge=300, le=4_000_000)] = 9600
    line_end: Literal["LF", "CR"] | None = None
    """The default is LF, unless the driver's `SerialProfile` says otherwise."""
    flow_control: FlowControl | None = None
    """For RS-232. The default is that of the driver's `SerialProfile`."""

    @model_validator(mode="after")
    def _check_adapter(self) -> Self:
        if self.address.upper().startswith("PRLGX"):
            raise ValueError(
                f"address={self.address!r} is not supported; for a Prologix adapter, set address to "
                "ASRL<port>::INSTR or TCPIP0::<host>::1234::SOCKET, and prologix_gpib to the GPIB address"
            )
        return self


@dataclass(frozen=True)
class SerialProfile:
    """The requirements of a model's RS-232 interface, which has no device clear and no end of message."""

    requires_cr: bool = False
    """Whether a command runs only after CR. Without `line_end`, the replies' terminator is then detected."""
    flow_control: FlowControl = "none"
    clear_sequence: bytes = b""
    """Sent after each connection, to cancel a pending operation and an incomplete command."""


def _find_socket(session: object) -> socket.socket | None:
    """Return the data socket of a pyvisa-py session over a raw socket, VXI-11 or HiSLIP."""
    interface = getattr(session, "interface", None)
    candidates = interface, getattr(interface, "sock", None), getattr(interface, "_sync", None)
    return next((item for item in candidates if isinstance(item, socket.socket)), None)


def get_resource_manager(visa: str) -> pyvisa.ResourceManager:
    return pyvisa.ResourceManager("@py" if visa == "pyvisa-py" else "@ivi")


class VisaPort:
    """Operations raise `TimeoutError` or `ConnectionError`, after which `reconnect` must be called first."""

    max_reply_delay = math.inf
    """The maximum seconds between a query and the start of its reply."""

    def __init__(self, settings: VisaSettings, serial_profile: SerialProfile | None = None) -> None:
        is_serial = settings.address.upper().startswith("ASRL")
        self._settings = settings
        self._profile = serial_profile if is_serial and serial_profile else SerialProfile()
        self.byte_time = 10 / settings.baud if is_serial else 0.0
        """The seconds per byte on a serial line; 0 on any other link."""
        self._line_end = _LINE_TERMINATORS[settings.line_end or ("CR" if self._profile.requires_cr else "LF")]
        self._command_end = (
            b"\r\n" if self._profile.requires_cr and settings.line_end == "LF" else self._line_end
        )
        self._is_line_end_known = True
        self._chunk_size = _CHUNK_BYTES
        self._has_failed = False
        self._resource: Any = None
        self._timeout: float | None = None
        self._deadline = math.inf
        self._line_busy_until = 0.0
        self._closed = Event()
        self.socket: socket.socket | None = None
        """The underlying socket of a pyvisa-py session, if it has one."""

    def reconnect(self) -> None:
        """Open a new connection, which is the only way to discard a socket's late replies."""
        self.close()
        settings = self._settings
        with self._guard_operation(None):
            self._resource = resource = get_resource_manager(settings.visa).open_resource(
                settings.address, open_timeout=math.ceil(settings.timeout * 1000)
            )
            self._timeout = None
            self._resource.read_termination = self._line_end.decode()
            if isinstance(resource, pyvisa.resources.SerialInstrument):
                resource.baud_rate = settings.baud
                resource.flow_control = ControlFlow[settings.flow_control or self._profile.flow_control]
            self._is_line_end_known = bool(settings.line_end) or not self._profile.requires_cr
            session = getattr(resource.visalib, "sessions", {}).get(resource.session)
            # Over VXI-11, pyvisa-py's timeout shrinks quadratically with the chunks of one read.
            self._chunk_size = min(getattr(session, "max_recv_size", _CHUNK_BYTES), _CHUNK_BYTES)
            # pyvisa-py leaves Nagle's algorithm on (40 ms per command), and cannot set its VISA attribute.
            if interface := _find_socket(session):
                interface.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.socket, self._closed = interface, Event()
                # Starting a thread can fail at interpreter exit, when an output must still be switched off.
                with contextlib.suppress(RuntimeError):
                    Thread(target=self._run_watchdog, args=(interface, self._closed), daemon=True).start()
        if resource.resource_class == "INSTR" and not isinstance(resource, pyvisa.resources.SerialInstrument):
            with self._guard_operation(settings.timeout), contextlib.suppress(pyvisa.VisaIOError):
                resource.clear()  # not every backend has a device clear; the handshake follows anyway
        if self._profile.clear_sequence:
            with self._guard_operation(settings.timeout):
                self._resource.write_raw(self._profile.clear_sequence)

    def _run_watchdog(self, connection: socket.socket, closed: Event) -> None:
        """Enforce the deadline: pyvisa-py times out neither a blocked write nor an endless slow reply."""
        while not closed.wait(_WATCHDOG_DELAY):
            if time.monotonic() > self._deadline + _WATCHDOG_DELAY:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                # Its HiSLIP and VXI-11 clients can spin at the end of the stream until the socket is closed.
                if not closed.wait(_WATCHDOG_DELAY / 10):
                    connection.close()
                return

    @contextlib.contextmanager
    def _guard_operation(self, timeout: float | None) -> Iterator[None]:
        try:
            if timeout is not None:
                if timeout != self._timeout:
                    self._resource.timeout, self._timeout = math.ceil(timeout * 1000), timeout
                self._deadline = time.monotonic() + timeout
            yield
        except Exception as error:  # the backends raise arbitrary types, from Exception to RPCError
            timed_out = getattr(error, "error_code", None) == pyvisa.constants.StatusCode.error_timeout
            self._has_failed = True
            if timed_out or isinstance(error, TimeoutError) or time.monotonic() > self._deadline:
                raise TimeoutError from error
            raise ConnectionError(" ".join(str(getattr(error, "strerror", None) or error).split())) from error
        finally:
            self._deadline = math.inf

    def _reserve_line_time(self, byte_count: int) -> float:
        """Return the seconds, rounded down, until a serial line has sent its queue and `byte_count` more."""
        now = time.monotonic()
        self._line_busy_until = max(self._line_busy_until, now) + byte_count * self.byte_time
        return math.floor(self._line_busy_until - now)

    def write(self, message: bytes, timeout: float) -> None:
        message += self._command_end
        with self._guard_operation(timeout + self._reserve_line_time(len(message))):
            if self._resource.write_raw(message) < len(message):
                raise ConnectionError(f"a message of {len(message):,} bytes was only partly written")

    def read_line(self, timeout: float) -> bytes:
        with self._guard_operation(timeout + self._reserve_line_time(0)):
            if self._is_line_end_known:
                line = self._resource.read_bytes(MAX_REPLY_BYTES, self._chunk_size, break_on_termchar=True)
            else:
                line = self._detect_line_end()
        self._line_busy_until = 0.0  # a reply implies that all queued bytes have arrived
        return bytes(line)

    def _detect_line_end(self) -> bytes:
        """Read a line that ends in CR or LF, as set on the instrument's panel, and keep that terminator."""
        line = bytearray()
        while not (line.strip() and line.endswith((b"\r", b"\n"))):
            line += self._read_exactly(1)
        self._line_end, self._is_line_end_known = bytes(line[-1:]), True
        self._resource.read_termination = self._line_end.decode()
        return bytes(line)

    def _read_exactly(self, count: int) -> bytes:
        """Read `count` bytes. After the end of a HiSLIP message, pyvisa would repeat empty reads forever."""
        data = bytearray()
        while len(data) < count:
            chunk = self._resource.read_bytes(count - len(data), self._chunk_size, break_on_termchar=True)
            if not chunk or time.monotonic() > self._deadline + _WATCHDOG_DELAY:
                raise TimeoutError
            data += chunk
        return bytes(data)

    def read_bytes(self, count: int, timeout: float) -> bytes:
        with self._guard_operation(timeout + self._reserve_line_time(count)):
            if count <= _MAX_SHORT_READ_BYTES:
                return self._read_exactly(count)
            # With the terminator enabled, every line feed in a block would cost a call.
            self._resource.read_termination = None
            data = self._read_exactly(count)
            self._resource.read_termination = self._line_end.decode()
            return data

    def close(self) -> None:
        resource, self._resource = self._resource, None
        if resource is not None:
            # Closing a VXI-11 link awaits a reply, which the watchdog must bound.
            if self._has_failed and self.socket:
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(OSError), self._guard_operation(None):
                self._deadline = time.monotonic() + _CLOSE_TIMEOUT
                resource.close()
        self._closed.set()
        self.socket, self._has_failed = None, False
