"""The host's side of the board protocol. `drivers/hwnoise_board/protocol.h` is the board's side.

A frame is 0xA5, a sequence number (2 bytes), a code, the payload's length (2 bytes), the payload, and a
CRC-16/CCITT-FALSE of all but the first byte. Numbers are little-endian. A reply repeats the sequence number.
"""

import binascii
import struct
from typing import NamedTuple

START = b"\xa5"
HEADER = struct.Struct("<cHcH")
OVERHEAD = HEADER.size + 2

IDENTIFY, STATUS, LEVEL, OUTPUT, SWEEP, READ, REJECTED = b"I", b"S", b"L", b"O", b"W", b"R", b"E"
PROTECT = b"P"
PROTECTION_FIELDS = struct.Struct("<6H")
UNKNOWN_COMMAND = 1
STATUS_FIELDS = struct.Struct("<?HHHHH")
ERROR_REASONS = {1: "the command is unknown", 2: "a value is out of range", 3: "its output is off"}


class Frame(NamedTuple):
    sequence: int
    code: bytes
    payload: bytes


class Status(NamedTuple):
    """The reply to STATUS. Run files store these field names."""

    on: bool
    level: int
    capacity: int
    dac_top: int
    adc_top: int
    shortest_slot: int
    """In microseconds."""


class Protection(NamedTuple):
    """The request and the reply of PROTECT: the firmware's limits, and how its watchdog ramps down."""

    min_code: int
    max_code: int
    zero_code: int
    ramp_step_codes: int
    ramp_wait_ms: int
    watchdog_ms: int


def _compute_checksum(data: bytes) -> bytes:
    return binascii.crc_hqx(data[1:], 0xFFFF).to_bytes(2, "little")


def encode_frame(frame: Frame) -> bytes:
    data = HEADER.pack(START, frame.sequence, frame.code, len(frame.payload)) + frame.payload
    return data + _compute_checksum(data)


def find_frame(data: bytes, prefix: bytes = START) -> tuple[Frame, int] | None:
    """Return the first complete frame with `prefix` and a valid checksum, and its end offset in `data`."""
    start = -1
    while 0 <= (start := data.find(prefix, start + 1)) <= len(data) - OVERHEAD:
        _, sequence, code, length = HEADER.unpack_from(data, start)
        end = start + HEADER.size + length
        if data[end : end + 2] == _compute_checksum(data[start:end]):
            return Frame(sequence, code, data[start + HEADER.size : end]), end + 2
    return None
