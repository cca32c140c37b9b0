"""The core channel of a VXI-11 server: link, write, read and clear. There is no port mapper."""

import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from hwnoise.virtual.server.session import Delivery, MessageSession, StreamInstrument

_CORE_PROGRAM = (0x0607AF).to_bytes(4)
_CREATE_LINK, _WRITE, _READ, _CLEAR, _DESTROY_LINK = 10, 11, 12, 15, 23
_LAST_FRAGMENT_BIT = 1 << 31
_END_FLAG, _TERMINATOR_FLAG = 8, 128
_COUNT_REASON, _TERMINATOR_REASON, _END_REASON = 1, 2, 4
_NOT_SUPPORTED, _IO_TIMEOUT = 8, 15
_MAX_DATA_BYTES = 2**18
_CALL_HEADER = struct.Struct("!10I")
"""The transaction ID, type, RPC version, program, version, procedure, and two empty authenticators."""


class _ReadRequest(NamedTuple):
    transaction_id: int
    size: int
    terminator: bytes | None
    deadline: float


class Vxi11Session(MessageSession):
    def __init__(self, instrument: StreamInstrument, schedule_reply: Callable[[bytes], Delivery]) -> None:
        super().__init__(instrument, schedule_reply)
        self._input, self._record, self._reply = bytearray(), bytearray(), bytearray()
        self._is_reply_complete = False
        self._read: _ReadRequest | None = None

    @staticmethod
    def is_opening_request(data: bytes) -> bool:
        """Return whether `data`, the first bytes of a connection, open a session of this type."""
        return data[16:20] == _CORE_PROGRAM

    def receive_bytes(self, channel: int, data: bytes) -> None:
        self._input += data
        while len(self._input) >= 4:
            mark = int.from_bytes(self._input[:4])
            end = 4 + (mark & ~_LAST_FRAGMENT_BIT)
            if len(self._record) + end > 2 * _MAX_DATA_BYTES:
                raise ConnectionAbortedError
            if len(self._input) < end:
                return
            self._record += self._input[4:end]
            del self._input[:end]
            if mark & _LAST_FRAGMENT_BIT:
                record, self._record = bytes(self._record), bytearray()
                try:
                    self._handle_call(record)
                except struct.error:
                    raise ConnectionAbortedError from None

    def _send_result(self, transaction_id: int, *words: int, data: bytes = b"") -> None:
        accepted_reply = transaction_id, 1, 0, 0, 0, 0
        record = struct.pack(f"!{6 + len(words)}I", *accepted_reply, *words) + data + bytes(-len(data) % 4)
        self.output[0] += (_LAST_FRAGMENT_BIT | len(record)).to_bytes(4) + record

    def _handle_call(self, record: bytes) -> None:
        header, arguments = _CALL_HEADER.unpack_from(record), record[_CALL_HEADER.size :]
        transaction_id, procedure = header[0], header[5]
        if procedure == _CREATE_LINK:
            self._send_result(transaction_id, 0, 1, 0, _MAX_DATA_BYTES)
        elif procedure == _WRITE:
            flags, size = struct.unpack_from("!2I", arguments, 12)
            self._execute_data(arguments[20 : 20 + size], bool(flags & _END_FLAG), bool(self._reply))
            self._send_result(transaction_id, 0, size)
        elif procedure == _READ:
            size, timeout_ms, _, flags, character = struct.unpack_from("!5I", arguments, 4)
            terminator = bytes([character & 0xFF]) if flags & _TERMINATOR_FLAG else None
            self._read = _ReadRequest(transaction_id, size, terminator, time.monotonic() + timeout_ms / 1000)
        elif procedure in (_CLEAR, _DESTROY_LINK):
            self._clear_device()
            self._send_result(transaction_id, 0)
        else:
            self._send_result(transaction_id, _NOT_SUPPORTED, 0)

    def _clear_reply(self) -> None:
        super()._clear_reply()
        self._reply, self._is_reply_complete = bytearray(), False

    def _emit_chunk(self, chunk: bytes, is_end: bool) -> None:
        self._reply += chunk
        self._is_reply_complete = is_end

    def emit_due_output(self) -> float | None:
        chunk_delay = super().emit_due_output()
        if (read := self._read) is None:
            return chunk_delay
        line_length = self._reply.find(read.terminator, 0, read.size) + 1 if read.terminator else 0
        size = line_length or min(read.size, len(self._reply))
        reason = (
            _COUNT_REASON * (size == read.size)
            | _TERMINATOR_REASON * bool(line_length)
            | _END_REASON * (self._is_reply_complete and 0 < size == len(self._reply))
        )
        if not reason and (read_delay := read.deadline - time.monotonic()) > 0:
            return min(read_delay, chunk_delay or read_delay)
        data, self._read = bytes(self._reply[:size]), None
        del self._reply[:size]
        self._send_result(read.transaction_id, 0 if reason else _IO_TIMEOUT, reason, size, data=data)
        return chunk_delay
