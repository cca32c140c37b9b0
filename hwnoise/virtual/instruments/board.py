"""A virtual board with a 12-bit DAC and a 10-bit ADC, which reboots whenever its port is opened."""

import time

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.roles import VIRTUAL_SERIAL
from hwnoise.drivers.transport import board_protocol as protocol
from hwnoise.virtual.circuit import Burst, Circuit

_DAC_MAX_CODE = 4095
_DAC_VOLTS = 5.0
_MAX_POINTS = 256
_MIN_SLOT_US = 250
_DEFAULT_PROTECTION = protocol.Protection(0, _DAC_MAX_CODE, 0, _DAC_MAX_CODE, 0, 10_000)
_UNKNOWN_COMMAND, _OUT_OF_RANGE, _OUTPUT_OFF = 1, 2, 3
_BOOTLOADER_OUTPUT = b"\x00\xf8\xa5\x80optiboot\r\n\xa5"


class _RequestError(Exception):
    """A rejected request. The argument is the error code to reply with."""


class VirtualBoard:
    identity = f"hwnoise,board,{VIRTUAL_SERIAL},1"

    def __init__(
        self, circuit: Circuit, adc_range: tuple[float, float] = (0.0, 5.0), meter_only: bool = False
    ) -> None:
        """A meter-only board measures the circuit while another source drives it."""
        self.circuit = circuit
        self.boot_time = 0.03
        self.on, self.level = False, 0
        self.history: list[tuple[bytes, bytes]] = []
        """The code and payload of every change of level or output."""
        self._adc_range = adc_range
        self._adc_max_code = 2 ** min(circuit.chain.adc_bits or 10, 16) - 1
        self._is_source = not meter_only
        self._buffer = b""
        self._boot_end_time = self._last_frame_time = 0.0
        self._protection = _DEFAULT_PROTECTION

    def start_session(self) -> bytes:
        self._buffer, self._boot_end_time = b"", time.monotonic() + self.boot_time
        self.on, self.level, self._protection = False, 0, _DEFAULT_PROTECTION
        self._update_outputs()
        return _BOOTLOADER_OUTPUT

    def poll_timer(self) -> float | None:
        """Run the watchdog on the wall clock, and return the positive delay until it expires, if it runs."""
        if not self.on:
            return None
        protection = self._protection
        if (delay := self._last_frame_time + protection.watchdog_ms / 1000 - time.monotonic()) > 0:
            return delay
        while distance := protection.zero_code - self.level:
            self.level += max(-protection.ramp_step_codes, min(distance, protection.ramp_step_codes))
            self.history.append((protocol.LEVEL, self.level.to_bytes(2, "little")))
        self._execute_request(protocol.OUTPUT, b"\0")
        return None

    def _is_within_limits(self, *codes: int) -> bool:
        return all(self._protection.min_code <= code <= self._protection.max_code for code in codes)

    def _set_protection(self, payload: bytes) -> bytes:
        if len(payload) != protocol.PROTECTION_FIELDS.size:
            raise _RequestError(_OUT_OF_RANGE)
        new = protocol.Protection(*protocol.PROTECTION_FIELDS.unpack(payload))
        is_ordered = new.min_code <= new.zero_code <= new.max_code <= _DAC_MAX_CODE
        if not (is_ordered and new.ramp_step_codes and new.watchdog_ms):
            raise _RequestError(_OUT_OF_RANGE)
        self._protection = new
        return protocol.PROTECTION_FIELDS.pack(*new)

    def _update_outputs(self) -> None:
        if self._is_source:
            self.circuit.is_enabled = self.on
            self.circuit.level = self.on * self.level * _DAC_VOLTS / _DAC_MAX_CODE

    def receive_bytes(self, data: bytes) -> list[bytes]:
        if time.monotonic() < self._boot_end_time:
            return []
        self._buffer = self._buffer[-4 * _MAX_POINTS :] + data
        replies = []
        while match := protocol.find_frame(self._buffer):
            (sequence, code, payload), self._buffer = match[0], self._buffer[match[1] :]
            try:
                reply_payload = self._execute_request(code, payload)
            except _RequestError as error:
                code, reply_payload = protocol.REJECTED, bytes(error.args)
            self._last_frame_time = time.monotonic()
            replies.append(protocol.encode_frame(protocol.Frame(sequence, code, reply_payload)))
        return replies

    def _execute_request(self, code: bytes, payload: bytes) -> bytes:
        if code == protocol.IDENTIFY:
            return self.identity.encode()
        if code == protocol.STATUS:
            limits = _MAX_POINTS, _DAC_MAX_CODE, self._adc_max_code, _MIN_SLOT_US
            return protocol.STATUS_FIELDS.pack(self.on, self.level, *limits)
        if code == protocol.PROTECT:
            return self._set_protection(payload)
        if code in (protocol.SWEEP, protocol.READ):
            return self._acquire_readings(code, payload)
        level = int.from_bytes(payload, "little")
        if code == protocol.LEVEL and len(payload) == 2 and self._is_within_limits(level):
            self.level = level
        elif code == protocol.OUTPUT and payload in (b"\0", b"\1"):
            self.on = payload == b"\1"
        else:
            is_known = code in (protocol.LEVEL, protocol.OUTPUT)
            raise _RequestError(_OUT_OF_RANGE if is_known else _UNKNOWN_COMMAND)
        self.history.append((code, payload))
        self._update_outputs()
        return b""

    def _acquire_readings(self, code: bytes, payload: bytes) -> bytes:
        if len(payload) < 6 or len(payload) % 2:
            raise _RequestError(_OUT_OF_RANGE)
        slot_us, words = int.from_bytes(payload[:4], "little"), np.frombuffer(payload, "<u2", offset=4)
        point_count = int(words[0]) if code == protocol.READ else len(words)
        if slot_us < _MIN_SLOT_US or not 0 < point_count <= _MAX_POINTS:
            raise _RequestError(_OUT_OF_RANGE)
        dwell = self.circuit.chain.convert_meter_time(slot_us * 1e-6)
        if code == protocol.READ:
            return self._digitize_volts(self.circuit.sample_steady_state(point_count, dwell))
        if not self._is_within_limits(words.min(), words.max()):
            raise _RequestError(_OUT_OF_RANGE)
        if not self.on:
            raise _RequestError(_OUTPUT_OFF)
        burst = Burst(words * (_DAC_VOLTS / _DAC_MAX_CODE), dwell)
        volts = self.circuit.sample_burst(burst, np.arange(1, point_count + 1) * dwell - 120e-6)
        self.level = int(words[-1])
        self._update_outputs()
        return self._digitize_volts(volts)

    def _digitize_volts(self, volts: Array) -> bytes:
        low, high = self._adc_range
        codes = np.rint((volts - low) / (high - low) * self._adc_max_code).clip(0, self._adc_max_code)
        return bytes(codes.astype("<u2").tobytes())
