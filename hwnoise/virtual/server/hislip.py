"""A HiSLIP server (IVI-6.1) in synchronized mode: messages and device clear, without locks."""

import struct
from collections.abc import Callable
from enum import IntEnum

from hwnoise.virtual.server.session import Delivery, MessageSession, StreamInstrument

_HEADER = struct.Struct("!2sBBIQ")
_MAX_MESSAGE_BYTES = 2**20
_VERSION_AND_SESSION_ID = 0x0100_0001
_UNRECOGNIZED_MESSAGE_TYPE = 1
_RMT_DELIVERED_BIT = 1


class _Type(IntEnum):
    INITIALIZE = 0
    INITIALIZE_RESPONSE = 1
    ERROR = 3
    DATA = 6
    DATA_END = 7
    DEVICE_CLEAR_COMPLETE = 8
    DEVICE_CLEAR_ACKNOWLEDGE = 9
    ASYNC_MAX_SIZE = 15
    ASYNC_MAX_SIZE_RESPONSE = 16
    ASYNC_INITIALIZE = 17
    ASYNC_INITIALIZE_RESPONSE = 18
    ASYNC_DEVICE_CLEAR = 19
    ASYNC_DEVICE_CLEAR_ACKNOWLEDGE = 23


class HislipSession(MessageSession):
    channel_count = 2

    def __init__(self, instrument: StreamInstrument, schedule_reply: Callable[[bytes], Delivery]) -> None:
        super().__init__(instrument, schedule_reply)
        self._input = [bytearray(), bytearray()]
        self._message_id = 0
        self._has_sent_reply = False

    @staticmethod
    def is_opening_request(data: bytes) -> bool:
        """Return whether `data`, the first bytes of a connection, open a session of this type."""
        return data.startswith(b"HS\0")

    def _send_message(
        self, channel: int, kind: _Type, parameter: int = 0, payload: bytes = b"", control: int = 0
    ) -> None:
        self.output[channel] += _HEADER.pack(b"HS", kind, control, parameter, len(payload)) + payload

    def receive_bytes(self, channel: int, data: bytes) -> None:
        buffer = self._input[channel]
        buffer += data
        while len(buffer) >= _HEADER.size:
            prologue, kind, control, parameter, length = _HEADER.unpack_from(buffer)
            if prologue != b"HS" or length > _MAX_MESSAGE_BYTES:
                raise ConnectionAbortedError
            if len(buffer) < (end := _HEADER.size + length):
                return
            payload = bytes(buffer[_HEADER.size : end])
            del buffer[:end]
            self._handle_message(channel, kind, control, parameter, payload)

    def _handle_message(self, channel: int, kind: int, control: int, parameter: int, payload: bytes) -> None:
        match kind:
            case _Type.DATA | _Type.DATA_END:
                has_unread_reply = self._has_sent_reply and not control & _RMT_DELIVERED_BIT
                self._message_id, self._has_sent_reply = parameter, False
                self._execute_data(payload, kind == _Type.DATA_END, has_unread_reply)
            case _Type.INITIALIZE:
                self._send_message(channel, _Type.INITIALIZE_RESPONSE, _VERSION_AND_SESSION_ID)
            case _Type.ASYNC_INITIALIZE:
                self._send_message(channel, _Type.ASYNC_INITIALIZE_RESPONSE, int.from_bytes(b"hw"))
            case _Type.ASYNC_MAX_SIZE:
                self._send_message(channel, _Type.ASYNC_MAX_SIZE_RESPONSE, 0, _MAX_MESSAGE_BYTES.to_bytes(8))
            case _Type.ASYNC_DEVICE_CLEAR:
                self._has_sent_reply = False
                self._clear_device()
                self._send_message(channel, _Type.ASYNC_DEVICE_CLEAR_ACKNOWLEDGE)
            case _Type.DEVICE_CLEAR_COMPLETE:
                self._send_message(channel, _Type.DEVICE_CLEAR_ACKNOWLEDGE)
            case _:
                self._send_message(channel, _Type.ERROR, control=_UNRECOGNIZED_MESSAGE_TYPE)

    def _emit_chunk(self, chunk: bytes, is_end: bool) -> None:
        self._has_sent_reply, size = True, _MAX_MESSAGE_BYTES - _HEADER.size
        for start in range(0, len(chunk), size):
            kind = _Type.DATA_END if is_end and start + size >= len(chunk) else _Type.DATA
            self._send_message(0, kind, self._message_id, chunk[start : start + size])
