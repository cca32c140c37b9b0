"""A microcontroller board that runs the sketch in `drivers/hwnoise_board`."""

import contextlib
import logging
import math
import re
import secrets
import struct
import threading
import time
from typing import Annotated, Any

import numpy as np
import serial
from pydantic import Field, field_validator

from hwnoise.core.errors import InputError, InstrumentError
from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.neurons import Flag
from hwnoise.drivers.bench_file import BenchFile, Span
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchContext, BenchTemplate, ModeName, ReadBack, Samples, Sweeper
from hwnoise.drivers.transport import board_protocol as protocol

logger = logging.getLogger("hwnoise")

_KEEPALIVES_PER_TIMEOUT = 10
_READ_TIMEOUT = 0.02
_IDENTIFY_INTERVAL = 0.1
_BOOT_TIME = 2.5
"""Opening the port resets many boards, whose boot loader discards the bytes received in these seconds."""
_MAX_BUFFERED_BYTES = 2**16
_MAX_FRAME_BYTES = 1024
_TEMPLATE = """\
address = ""  # such as "COM3" or "/dev/ttyACM0"
dac_range = [0.0, 5.0]  # volts at the device for the lowest and the highest code
adc_range = [0.0, 5.0]
"""


class BoardSettings(Settings):
    address: str
    baud: Annotated[int, Field(ge=2400, le=4_000_000)] = 115_200
    timeout: Annotated[float, Field(ge=0.01, le=600)] = 2.0
    dac_range: Span = (0.0, 5.0)
    """The volts at the device for the lowest and the highest code, after any amplifier."""
    adc_range: Span = (0.0, 5.0)
    watchdog_timeout: Annotated[float, Field(ge=0.5, le=60)] = 10.0
    """The seconds without a frame after which the board ramps down and switches off."""

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str) -> str:
        address = address.strip()
        if not address or ("://" in address and not re.fullmatch(r"socket://[\w.-]+:\d+", address)):
            raise ValueError(f"must be a serial port such as COM3 or socket://<host>:<port>, not {address!r}")
        return address


class _UnknownCommandError(InstrumentError):
    """The sketch predates the command."""


class Board(Sweeper):
    settings_type = BoardSettings
    settings: BoardSettings
    template = BenchTemplate(_TEMPLATE, output=(0.0, 0.5))

    def __init__(self, name: str, settings: BoardSettings, context: BenchContext) -> None:
        super().__init__(name, settings, context)
        self.timeout = settings.timeout
        self._port: Any = None
        self._lock = threading.RLock()
        self._keepalive_stop: threading.Event | None = None
        """None unless this driver has switched the output on."""
        self._last_reply_time, self._may_have_expired = 0.0, False
        self._sequence, self._busy_until = secrets.randbits(16), 0.0
        try:
            self._board = self._query_status()
        except BaseException:
            self.close()
            raise
        slot_time, (low, high) = context.timing.slot_time, settings.dac_range
        self.sweep_memory = max(2, min(self._board.capacity, int(self.max_sweep_duration / slot_time)))
        self._slot_us, self._dac_step = round(slot_time * 1e6), (high - low) / self._board.dac_top
        # Rounding to a DAC code must not exceed a limit.
        min_code, max_code = ((limit - low) / self._dac_step for limit in context.limits.output)
        codes = np.clip((math.ceil(min_code - 1e-9), math.floor(max_code + 1e-9)), 0, self._board.dac_top)
        self._code_range = int(codes[0]), int(codes[1])

    @classmethod
    def check_bench(cls, settings: BoardSettings, file: BenchFile) -> None:
        (low, high), output = settings.dac_range, file.limits.output
        is_source = file.source.get("address", "").strip() == settings.address
        if is_source and (output[0] < low or output[1] > high):
            raise InputError(f"limits.output={list(output)} must lie within dac_range={[low, high]}.")
        if file.neurons.slot_time > 60:
            raise InputError(f"slot_time must be at most 60 s for a board, not {file.neurons.slot_time:g}.")

    def close(self) -> None:
        self._stop_keepalive()
        self._close_port()

    def _close_port(self) -> None:
        with self._lock:
            port, self._port = self._port, None
        if port is not None:
            with contextlib.suppress(OSError):
                port.close()

    def _stop_keepalive(self) -> None:
        stop_event, self._keepalive_stop = self._keepalive_stop, None
        if stop_event is not None:
            stop_event.set()

    def _run_keepalive(self, stop_event: threading.Event) -> None:
        """Reset the board's watchdog while this program lives, however long it is idle."""
        interval = self.settings.watchdog_timeout / _KEEPALIVES_PER_TIMEOUT
        while not stop_event.wait(interval):
            # The next step reports a fault of the link.
            with self._lock, contextlib.suppress(InstrumentError):
                is_idle = time.monotonic() - self._last_reply_time > interval
                if is_idle and self._port is not None and not stop_event.is_set():
                    self._query_status()

    def _connect(self) -> None:
        address, baud = self.settings.address, self.settings.baud
        write_timeout = self.settings.timeout + _MAX_FRAME_BYTES * 10 / baud
        self._port = serial.serial_for_url(
            address, baud, timeout=_READ_TIMEOUT, write_timeout=write_timeout, exclusive=True
        )
        deadline = time.monotonic() + _BOOT_TIME + self.timeout
        while not (reply := self._exchange_frame(protocol.IDENTIFY, b"", 16, _IDENTIFY_INTERVAL)):
            if time.monotonic() > deadline:
                self._close_port()
                raise self.build_error("does not identify as an hwnoise board; check its sketch and baud")
        identity = reply.payload.decode("latin-1")
        if not re.fullmatch(r"hwnoise,board,[^,]*,1", identity) or self.identity not in ("", identity):
            self._close_port()
            raise self.build_error(f"is another board or protocol version: its identity is {identity[:80]!r}")
        self.identity, self._may_have_expired = identity, True  # opening the port may have reset the board

    def _exchange_frame(self, code: bytes, data: bytes, size: int, timeout: float) -> protocol.Frame | None:
        """Send one frame without retrying, and return its reply of `size` payload bytes, or None on timeout.

        Late replies and noise are skipped by sequence number and checksum.
        """
        self._sequence = (self._sequence + 1) % 2**16
        request = protocol.encode_frame(protocol.Frame(self._sequence, code, data))
        deadline = time.monotonic() + timeout + (len(request) + size) * 10 / self.settings.baud
        self._port.write(request)
        buffer = b""
        while not (match := protocol.find_frame(buffer, request[:3])):
            if time.monotonic() > deadline:
                return None
            missing_count = max(1, protocol.OVERHEAD + size - len(buffer))
            buffer = buffer[-_MAX_BUFFERED_BYTES:] + self._port.read(missing_count)
        return match[0]

    def _send_request(self, code: bytes, payload: bytes, reply_size: int = 0, duration: float = 0.0) -> bytes:
        """Return the payload of the reply to a request whose execution takes `duration` seconds."""
        try:
            with self._lock:
                if self._port is None:
                    self._connect()
                # An interrupted sweep continues, and the board replies only after it.
                self._busy_until = max(self._busy_until, time.monotonic()) + duration
                timeout = self._busy_until - time.monotonic() + self.timeout
                reply = self._exchange_frame(code, payload, reply_size, timeout)
                self._busy_until = 0.0
                if reply is not None:
                    idle_time = time.monotonic() - self._last_reply_time - duration
                    self._may_have_expired |= idle_time > self.settings.watchdog_timeout / 2
                    self._last_reply_time = time.monotonic()
        except (OSError, ValueError) as error:
            self._close_port()
            raise self.build_error(f"cannot be reached: {error}") from None
        if reply is None:
            raise self.build_error(f"sent no complete reply within {self.timeout:g} s")
        if reply.code == protocol.REJECTED:
            error_code = int.from_bytes(reply.payload)
            error_type = _UnknownCommandError if error_code == protocol.UNKNOWN_COMMAND else InstrumentError
            reason = protocol.ERROR_REASONS.get(error_code, "the error code is unknown")
            raise error_type(str(self.build_error(f"rejected a command: {reason}")))
        if reply.code != code or len(reply.payload) != reply_size:
            raise self.build_error(f"replied with {len(reply.payload)} bytes instead of {reply_size}")
        return reply.payload

    def _query_status(self) -> protocol.Status:
        payload = self._send_request(protocol.STATUS, b"", protocol.STATUS_FIELDS.size)
        return protocol.Status(*protocol.STATUS_FIELDS.unpack(payload))

    def configure(self, mode: ModeName) -> ReadBack:
        status = self._query_status()
        if self._slot_us < status.shortest_slot:
            raise InputError(
                f"slot_time must be at least {status.shortest_slot}e-6 s for {self.name}, "
                f"not {self._slot_us}e-6 s."
            )
        return status._asdict() | self._apply_protection()

    def _apply_protection(self) -> ReadBack:
        limits, (min_code, max_code) = self.context.limits, self._code_range
        ramp_step = limits.ramp_step or (limits.output[1] - limits.output[0]) / 20
        protection = protocol.Protection(
            min_code,
            max_code,
            zero_code=int.from_bytes(self._encode_levels(np.zeros(1)), "little"),
            ramp_step_codes=min(max(1, int(ramp_step / self._dac_step)), self._board.dac_top),
            ramp_wait_ms=round(1000 * limits.ramp_wait),
            watchdog_ms=round(1000 * self.settings.watchdog_timeout),
        )
        request = protocol.PROTECTION_FIELDS.pack(*protection)
        try:
            reply = self._send_request(protocol.PROTECT, request, len(request))
        except _UnknownCommandError:
            logger.warning("The sketch on %s has no watchdog; upload drivers/hwnoise_board again.", self.name)
            return {"watchdog_ms": "not in this sketch"}
        if reply != request:
            raise self.build_error(f"did not store its limits {protection}")
        return protection._asdict()

    def _encode_levels(self, levels: Array) -> bytes:
        codes = np.rint((levels - self.settings.dac_range[0]) / self._dac_step)
        return bytes(codes.clip(*self._code_range).astype("<u2").tobytes())

    def is_on(self) -> bool:
        return self._query_status().on

    def abort_sweep(self) -> float:
        self._stop_keepalive()  # a ramp down follows; if that fails, the watchdog must expire
        return self.settings.dac_range[0] + self._query_status().level * self._dac_step

    def _send_level(self, level: float) -> None:
        self._send_request(protocol.LEVEL, self._encode_levels(np.array([level])))
        # The board accepts a level while it is off, and a separate meter would not notice.
        if self._may_have_expired and self._keepalive_stop is not None:
            if not self.is_on():
                timeout = self.settings.watchdog_timeout
                raise self.build_error(
                    f"was switched off by a reset or by its watchdog; watchdog_timeout is {timeout:g} s"
                )
            self._may_have_expired = False

    def _send_output(self, on: bool) -> None:
        self._stop_keepalive()
        self._send_request(protocol.OUTPUT, bytes([on]))
        if on:
            self._keepalive_stop = threading.Event()
            threading.Thread(target=self._run_keepalive, args=(self._keepalive_stop,), daemon=True).start()

    def _acquire_samples(self, code: bytes, slot_us: int, data: bytes, count: int) -> Samples:
        reply = self._send_request(code, struct.pack("<I", slot_us) + data, 2 * count, count * slot_us * 1e-6)
        codes, max_code = np.frombuffer(reply, "<u2"), self._board.adc_top
        low, high = self.settings.adc_range
        flags = ((codes == 0) | (codes >= max_code)) * np.uint8(Flag.CLIPPED)
        return Samples(low + codes * ((high - low) / max_code), flags, np.arange(count) * (slot_us * 1e-6))

    def _send_sweep(self, levels: Array) -> Samples:
        return self._acquire_samples(protocol.SWEEP, self._slot_us, self._encode_levels(levels), len(levels))

    def read_samples(self, count: int) -> Samples:
        def read_batch(size: int) -> Samples:
            slot_us = self._slot_us if count > 1 else self._board.shortest_slot
            return self._acquire_samples(protocol.READ, slot_us, struct.pack("<H", size), size)

        return self.read_batches(count, self.sweep_memory, read_batch)


DRIVER = Driver(source=Board, meter=Board)
