"""Synchronised SCPI sessions: each reply belongs to its query, or an error is raised."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from hwnoise.core.errors import InstrumentError
from hwnoise.core.types import Array
from hwnoise.drivers.roles import BenchContext, BenchTemplate, Instrument, ReadBack, Source
from hwnoise.drivers.transport.prologix import PrologixPort
from hwnoise.drivers.transport.visa import MAX_REPLY_BYTES, SerialProfile, VisaPort, VisaSettings

Value = str | float | bool
ADDRESS_TEMPLATE = 'address = ""  # such as "TCPIP0::<host>::5025::SOCKET" or "USB0::...::INSTR"\n'
MIN_LINE_FREQUENCY, MAX_LINE_FREQUENCY = 50, 60
"""In hertz. They bound an integration time before the instrument has been asked."""
_ERROR_ENTRY = re.compile(r"([+-]?\d+)\s*,\s*[\"A-Za-z].*")
_UNSUPPORTED_COMMAND_CODES = (-113, -114, -241)
"""Undefined header, header suffix out of range, and hardware missing."""
_MAX_SKIPPED_LINES = 64
_BUSY_POLL_DURATION = 0.002
"""The seconds for which a poll is repeated without sleeping."""


def format_value(value: Value) -> str:
    """Return `value` as a SCPI argument. A number keeps nine significant digits at any magnitude."""
    if isinstance(value, bool):
        return "ON" if value else "OFF"
    return value if isinstance(value, str) else f"{value:.9g}"


def is_matching_reply(expected: Value, reply: str) -> bool:
    text = reply.strip("\"'").upper()
    if isinstance(expected, bool):
        return text in (("1", "ON") if expected else ("0", "OFF"))
    if isinstance(expected, str):
        return text.startswith(expected.strip('"').upper())
    try:
        return math.isclose(float(text), expected, rel_tol=1e-3, abs_tol=1e-15 if expected else 1e-6)
    except ValueError:
        return False


class ScpiInstrument(Instrument):
    settings_type: ClassVar[type[VisaSettings]] = VisaSettings
    template = BenchTemplate(ADDRESS_TEMPLATE)
    model_pattern: str
    """A regular expression for the reply to *IDN?."""
    fence_query: str | None = "*OPC?"
    serial_profile: ClassVar = SerialProfile()
    usb_hint = 'on Windows it needs a WinUSB driver or visa = "vendor", and on Linux a udev rule'
    """Appended to the error if it cannot be reached over USB."""

    def __init__(self, name: str, settings: VisaSettings, context: BenchContext) -> None:
        super().__init__(name, settings, context)
        is_direct = settings.prologix_gpib is None
        self.port = (
            VisaPort(settings, self.serial_profile) if is_direct else PrologixPort(settings, context.adapters)
        )
        self.timeout = settings.timeout
        self._is_synced = self._is_wrong_instrument = False
        self._busy_until = 0.0
        try:
            with self._guard_exchange("*IDN?"):
                pass
            self._initialize_model()
        except BaseException:
            self.close()
            raise

    def _initialize_model(self) -> None:
        """Set the attributes that depend on `settings` or `identity`. It may query, but must not set."""

    def close(self) -> None:
        self._is_synced = False
        self.port.close()

    @contextlib.contextmanager
    def _guard_exchange(self, label: str) -> Iterator[None]:
        """Synchronise if needed. Any exception in the block, or an interrupt, leaves the link unsynced."""
        was_synced, self._is_synced = self._is_synced, False
        pending = "*IDN?"
        try:
            if not was_synced:
                self._sync_link()
            pending = label if len(label) <= 60 else f"{label[:57]}..."
            yield
        except TimeoutError:
            raise self.build_error(f"sent no complete reply to {pending} within {self.timeout:g} s") from None
        except ConnectionError as error:
            hint = f"; {self.usb_hint}" if self.settings.address.upper().startswith("USB") else ""
            raise self.build_error(f"cannot be reached: {str(error).rstrip('.')}{hint}") from None
        self._is_synced = True

    def _sync_link(self) -> None:
        """Reconnect, and skip boot messages and late replies up to the reply to *IDN?."""
        # An interrupted sweep continues, and the instrument replies only after it.
        timeout = self.timeout + max(0.0, self._busy_until - time.monotonic())
        self.port.reconnect()
        self.port.write(b"*IDN?", timeout)
        identity = self._skip_until(self._is_plausible_identity, timeout)
        self._is_wrong_instrument = True
        if not re.search(self.model_pattern, identity, re.IGNORECASE):
            raise self.build_error(f"is another instrument: its identity is {identity[:120]!r}")
        if self.identity not in ("", identity):
            raise self.build_error(f"changed its identity from {self.identity!r} to {identity[:120]!r}")
        self.identity, self._is_wrong_instrument = identity, False
        if self.fence_query:
            # On a serial line, `identity` may be a late reply to an earlier *IDN?, with one more to follow.
            self.port.write(self.fence_query.encode(), timeout)
            self._skip_until(lambda line: line != identity, timeout)

    def _is_plausible_identity(self, line: str) -> bool:
        match = re.fullmatch(r"[A-Za-z][^,]*(,[^,]*){3,}", line) or re.search(self.model_pattern, line, re.I)
        return bool(match) and line.isascii() and line.isprintable()

    def _skip_until(self, predicate: Callable[[str], bool], timeout: float) -> str:
        deadline = time.monotonic() + timeout
        for _ in range(_MAX_SKIPPED_LINES):
            if predicate(line := self._read_line(timeout)):
                return line
            if time.monotonic() > deadline:
                break
        raise TimeoutError

    def _read_line(self, timeout: float) -> str:
        # An empty line is the second byte of a two-byte line ending.
        line = self.port.read_line(timeout).strip() or self.port.read_line(timeout).strip()
        return line.decode("latin-1")

    def _reject_reply(self, query: str, reply: object) -> InstrumentError:
        """Mark the link as unsynced, and return the error for an invalid `reply`."""
        self._is_synced = False
        return self.build_error(f"sent the invalid reply {str(reply)[:60]!r} to {query[:60]}")

    def write(self, *messages: str | bytes) -> None:
        """Send commands without waiting. The next `check_errors` reports their errors."""
        with self._guard_exchange("a command"):
            for message in messages:
                self.port.write(message.encode() if isinstance(message, str) else message, self.timeout)

    def send_commands(self, *messages: str | bytes) -> None:
        """Send commands, and block until the instrument has accepted them."""
        self.write(*messages)
        self.check_errors(messages[0] if len(messages) == 1 and isinstance(messages[0], str) else "")

    def set_value(self, header: str, value: Value) -> None:
        """Send one setting, and block until the instrument has accepted it. It is not read back."""
        self.send_commands(f"{header} {format_value(value)}")

    def query(self, query: str, duration: float = 0.0) -> str:
        """Return the reply to `query`, whose execution takes `duration` seconds beyond the timeout."""
        with self._guard_exchange(query):
            self._busy_until = time.monotonic() + duration
            self.port.write(query.encode(), self.timeout)
            reply = self._read_line(self.timeout + duration)
            self._busy_until = 0.0
        return reply

    def query_numbers(self, query: str, count: int, duration: float = 0.0) -> Array:
        reply = self.query(query, duration)
        try:
            values = np.array(reply.split(","), float)
        except ValueError:
            raise self._reject_reply(query, reply) from None
        if len(values) != count:
            self._is_synced = False
            raise self.build_error(f"sent {len(values):,} numbers instead of {count:,} for {query[:60]}")
        return values

    def query_number(self, query: str) -> float:
        """Return the value of a setting. An overload code is an invalid reply."""
        if not abs(value := float(self.query_numbers(query, 1)[0])) < 1e30:
            raise self._reject_reply(query, value)
        return value

    def query_boolean(self, query: str) -> bool:
        reply = self.query(query)
        if not (is_matching_reply(True, reply) or is_matching_reply(False, reply)):
            raise self._reject_reply(query, reply)
        return is_matching_reply(True, reply)

    def query_block(self, query: str) -> bytes:
        """Return the payload of a definite-length block."""
        read, timeout = self.port.read_bytes, self.timeout
        with self._guard_exchange(query):
            self.port.write(query.encode(), timeout)
            header = read(2, timeout)
            digits = read(int(header[1:]), timeout) if re.fullmatch(rb"#[1-9]", header) else b""
            if not digits.isdigit() or int(digits) > MAX_REPLY_BYTES:
                raise self._reject_reply(query, header + digits)
            payload = read(int(digits), timeout + int(digits) / 100_000)
            # An unread terminator would make the next command a query error (-410), except on a raw socket.
            if self.port.read_line(timeout) not in (b"\n", b"\r\n", b"\r"):
                raise self.build_error(f"sent more than the declared {len(payload):,} bytes for {query}")
        return payload

    def check_errors(self, command: str = "", ignored_codes: Container[int] = ()) -> bool:
        """Raise `InstrumentError`, naming `command`, if an error is queued or the link is unsynced.

        Return False after an error in `ignored_codes`, and True after no error.
        """
        entry = self.query(":SYST:ERR?")
        if not (match := _ERROR_ENTRY.fullmatch(entry)):
            raise self._reject_reply(":SYST:ERR?", entry)
        if code := int(match[1]):
            self.write("*CLS")
            if code not in ignored_codes:
                raise self.build_error(f"reports error {entry[:200]}{command and f' after {command[:60]}'}")
        return not code

    def poll_until(self, predicate: Callable[[], object], duration: float, timeout_message: str) -> None:
        """Poll until `predicate()` is true, for at most `duration` seconds plus the timeout."""
        start_time = time.monotonic()
        while not predicate():
            if (elapsed := time.monotonic() - start_time) > duration + self.timeout:
                self.check_errors()
                raise self.build_error(timeout_message)
            if elapsed > _BUSY_POLL_DURATION:
                time.sleep(min(elapsed / 10, 0.05))

    def apply(self, settings: Mapping[str, Value], *extra_headers: str) -> ReadBack:
        """Send `settings`, confirm them, and return their replies and those of `extra_headers`."""
        for header, value in settings.items():
            self.set_value(header, value)
        return self.confirm_settings(settings) | {key: self.query(f"{key}?") for key in extra_headers}

    def undo(self, defaults: Mapping[str, Value]) -> ReadBack:
        """Restore `defaults` that a previous user may have changed, skipping commands this model lacks."""
        read_back = {}
        for header, value in defaults.items():
            self.write(command := f"{header} {format_value(value)}")
            is_supported = self.check_errors(command, _UNSUPPORTED_COMMAND_CODES)
            read_back[header] = f"{format_value(value)} accepted" if is_supported else "not on this model"
        return read_back

    def apply_option(self, header: str, value: Value, default: Value) -> ReadBack:
        """Send a setting that this model must support only if `value` differs from `default`."""
        return (self.undo if value == default else self.apply)({header: value})

    def query_line_frequency(self) -> float:
        """Return the hertz that convert an integration time in power line cycles to seconds."""
        if (frequency := self.query_number(":SYST:LFR?")) not in (MIN_LINE_FREQUENCY, MAX_LINE_FREQUENCY):
            raise self._reject_reply(":SYST:LFR?", frequency)
        return frequency

    def compute_batch_size(self, memory: int, point_time: float) -> int:
        """Return the maximum number of points that one query may wait for."""
        return max(1, min(memory, int(min(self.max_sweep_duration, self.port.max_reply_delay) / point_time)))

    def confirm_settings(self, settings: Mapping[str, Value]) -> ReadBack:
        """Read `settings` back and return the replies. Raise `InstrumentError` if one differs."""
        replies = {header: self.query(f"{header}?") for header in settings}
        self.check_errors()
        for header, value in settings.items():
            if not is_matching_reply(value, reply := replies[header]):
                raise self.build_error(f"has {header} at {reply[:60]}, expected {format_value(value)}")
        return replies

    def write_unconfirmed(self, commands: Sequence[str]) -> None:
        """Reconnect and send `commands` to an instrument that may not reply, unless it is the wrong one."""
        if self._is_wrong_instrument:
            return
        self._is_synced = False
        with contextlib.suppress(OSError):
            self.port.reconnect()
            for command in commands:
                self.port.write(command.encode(), self.timeout)


class ScpiSource(ScpiInstrument, Source):
    off_commands: Sequence[str] = (":OUTP OFF",)
    """The commands that are sent, without awaiting a reply, if ramping down fails."""

    def _force_off(self) -> None:
        self.write_unconfirmed(self.off_commands)
