"""The base class of the virtual SCPI instruments: settings, command dispatch and the error queue."""

import inspect
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, ClassVar

from hwnoise.virtual.circuit import Circuit
from hwnoise.virtual.instruments.settings import Number, Setting
from hwnoise.virtual.server.scpi_syntax import Argument, Command, ScpiError, compile_notation, split_message

type Reply = str | bytes | None
type Handler = Callable[..., Reply]
type SettingKey = str | tuple[str, int]
"""A setting name and a channel. A name alone refers to the channel of the current command."""

INFINITY = 9.9e37
"""The SCPI representation of infinity, which also reports an overload."""
NOT_A_NUMBER = 9.91e37
_MAX_MESSAGE_BYTES = 2**25


_STATUS_SETTINGS = {
    "event_enable": Setting("*ESE", Number(0, 255, integer=True), 0),
    "service_enable": Setting("*SRE", Number(0, 255, integer=True), 0),
}
# Every operation completes immediately, so *WAI and *OPC? never block.
_COMMON_REPLIES = {"*WAI": None, ":STATus:PRESet": None, "*OPC?": "1", "*OPT?": "0", "*TST?": "0"}


def register_command[F: Handler](*notations: str, args: tuple[object, ...] = ()) -> Callable[[F], F]:
    """Return a stackable decorator that makes a method the handler of the headers `notations`.

    The method is called with `args` followed by the command's arguments, and with `self.channel` set.
    """

    def register_handler(method: F) -> F:
        method.__dict__.setdefault("commands", {}).update(dict.fromkeys(notations, args))
        return method

    return register_handler


class VirtualInstrument:
    """`self[name]` is the value of a setting. A method `set_<name>`, if defined, stores each new value."""

    identity: str
    settings: ClassVar[dict[str, Setting]] = {}
    constant_replies: ClassVar[dict[str, str | None]] = {}
    """Commands without arguments or effect, by notation, and the reply to each."""
    channel_count = 1
    error_queue_size = 20
    error_format = '{code:+d},"{text}"'
    accepts_compound_messages = True
    """Whether one message may contain several commands."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.channel = 1
        """The numeric suffix in the header of the current command."""
        self.history: deque[str] = deque(maxlen=10_000)
        """The most recent commands, with their arguments."""
        self.errors: deque[ScpiError] = deque()
        self._all_settings = _STATUS_SETTINGS | self.settings
        self._buffer = bytearray()
        self._handler_cache: dict[str, tuple[Handler, int]] = {}
        self._event_status = 0
        self._values: dict[tuple[str, int], Any] = {}
        self.reset_settings()
        for name, setting in self.settings.items():
            if setting.initial_value is not None:
                self._values |= {
                    (name, index + 1): setting.initial_value for index in range(self.channel_count)
                }

    def _resolve_key(self, key: SettingKey) -> tuple[str, int]:
        if isinstance(key, tuple):
            return key
        return key, self.channel if "#" in self._all_settings[key].notation else 1

    def __getitem__(self, key: SettingKey) -> Any:
        return self._values[key if isinstance(key, tuple) else self._resolve_key(key)]

    def __setitem__(self, key: SettingKey, value: Any) -> None:
        self._values[self._resolve_key(key)] = value

    def start_session(self) -> bytes:
        self._buffer.clear()
        return b""

    def receive_bytes(self, data: bytes) -> list[bytes]:
        self._buffer += data
        replies = []
        while b"\n" in self._buffer and (message := split_message(self._buffer)):
            commands, length = message
            del self._buffer[:length]
            if latency := self.circuit.chain.latency:
                time.sleep(latency)
            if reply_parts := self._execute_message(commands):
                replies.append(b";".join(reply_parts) + b"\n")
        if len(self._buffer) > _MAX_MESSAGE_BYTES:
            self._buffer.clear()
            self.queue_error(ScpiError(-363, "Input buffer overrun"))
        return replies

    def _execute_message(self, commands: list[Command]) -> list[bytes]:
        replies, path, has_changes = [], ":", False
        for header, arguments in commands if self.accepts_compound_messages else commands[:1]:
            header = header.upper()
            if header.startswith(":*"):
                header = header[1:]
            if not header.startswith("*"):
                header = header if header.startswith(":") else path + header
                path = header[: header.rindex(":") + 1]
            argument_text = ",".join(part if isinstance(part, str) else "<block>" for part in arguments)
            self.history.append(f"{header} {argument_text}".strip())
            try:
                if header not in self._handler_cache:
                    self._handler_cache[header] = self._find_handler(header)
                handler, self.channel = self._handler_cache[header]
                reply = handler(arguments)
            except ScpiError as error:
                self.queue_error(error)
                if -200 < error.code <= -100:  # A command error discards the rest of the message.
                    break
                continue
            if reply is not None:
                replies.append(reply.encode("latin-1") if isinstance(reply, str) else reply)
            else:
                has_changes = True
        if has_changes:
            self.update_outputs()
        return replies

    @classmethod
    @cache
    def _list_registered_commands(cls) -> list[tuple[str, str, tuple[Any, ...]]]:
        """Return the notation, method name and arguments of each `register_command`."""
        members = [item for base in cls.__mro__ for item in vars(base).items()]
        return [
            (notation, name, args)
            for name, member in members
            for notation, args in getattr(member, "commands", {}).items()
        ]

    def iterate_commands(self) -> Iterator[tuple[str, Handler]]:
        """Yield the notation and the handler of every command, in order of precedence."""
        for notation, name, args in self._list_registered_commands():
            yield notation, partial(getattr(self, name), *args)
        for notation, reply in (_COMMON_REPLIES | self.constant_replies).items():
            yield notation, partial(lambda constant: constant, reply)
        for name, setting in self._all_settings.items():
            yield setting.notation, partial(self._write_setting, name)
            yield f"{setting.notation}?", partial(self._query_setting, name)

    def _find_handler(self, header: str) -> tuple[Handler, int]:
        """Return the handler of `header`, which takes the argument list, and the header's channel."""
        for notation, handler in self.iterate_commands():
            if match := compile_notation(notation).fullmatch(header):
                channel = int(next(filter(None, match.groups()), 1))
                if not 1 <= channel <= self.channel_count:
                    raise ScpiError(-114, "Header suffix out of range")
                return _add_arity_check(handler), channel
        raise ScpiError(-113, "Undefined header")

    def _write_setting(self, name: str, argument: Argument) -> None:
        value = self._parse_setting(name, argument)
        if setter := getattr(self, f"set_{name}", None):
            setter(value)
        else:
            self[name] = value
        if disabled_name := self._all_settings[name].disables:
            self[disabled_name] = False

    def _query_setting(self, name: str, limit: Argument | None = None) -> str:
        """Return the current value, or the value of a `limit` such as MIN, MAX or DEF."""
        value = self[name] if limit is None else self._parse_setting(name, limit)
        return self._all_settings[name].data_type.format_value(value)

    def _parse_setting(self, name: str, argument: Argument) -> Any:
        setting = self._all_settings[name]
        is_default = isinstance(setting.data_type, Number) and argument.upper() in ("DEF", "DEFAULT")
        return setting.reset_value if is_default else setting.data_type.parse_value(argument)

    def update_outputs(self) -> None:
        """Apply the settings to the circuit. Called after each message and before each measurement."""

    def queue_error(self, error: ScpiError) -> None:
        self._event_status |= {1: 32, 2: 16}.get(-error.code // 100, 8)
        if len(self.errors) < self.error_queue_size:
            self.errors.append(error)
        else:
            self.errors[-1] = ScpiError(-350, "Queue overflow")

    @register_command("*IDN?")
    def query_identity(self) -> str:
        return self.identity

    @register_command("*RST")
    def reset_settings(self) -> None:
        for name, setting in self._all_settings.items():
            self._values |= {(name, index + 1): setting.reset_value for index in range(self.channel_count)}

    @register_command("*CLS")
    def clear_status(self) -> None:
        self.errors.clear()
        self._event_status = 0

    @register_command(":SYSTem:LOCal", ":SYSTem:REMote", ":SYSTem:BEEPer[:IMMediate]")
    def ignore_panel_command(self, *arguments: Argument) -> None:
        """Accept any arguments: a virtual instrument has no front panel."""

    def _compute_summary_bits(self) -> int:
        """Return the status byte's bits for the error queue and the standard event register."""
        return 4 * bool(self.errors) | 32 * bool(self._event_status & self["event_enable"])

    @register_command("*STB?")
    def query_status_byte(self) -> str:
        summary = self._compute_summary_bits()
        return str(summary | 64 * bool(summary & self["service_enable"]))

    @register_command("*OPC")
    def signal_completion(self) -> None:
        self._event_status |= 1

    @register_command("*ESR?")
    def pop_event_status(self) -> str:
        event_status, self._event_status = self._event_status, 0
        return str(event_status)

    @register_command(":SYSTem:ERRor:COUNt?")
    def query_error_count(self) -> str:
        return str(len(self.errors))

    @register_command(":SYSTem:ERRor[:NEXT]?")
    def pop_error(self) -> str:
        error = self.errors.popleft() if self.errors else ScpiError(0, "No error")
        return self.error_format.format(code=error.code, text=error.text)


def _add_arity_check(handler: Handler) -> Handler:
    """Wrap `handler` to take an argument list, and to raise a `ScpiError` if its length is invalid."""
    parameters = inspect.signature(handler).parameters.values()
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    required_count = sum(parameter.default is parameter.empty for parameter in parameters) - is_variadic

    def call_handler(arguments: list[Argument]) -> Reply:
        if len(arguments) < required_count:
            raise ScpiError(-109, "Missing parameter")
        if len(arguments) > len(parameters) and not is_variadic:
            raise ScpiError(-108, "Parameter not allowed")
        return handler(*arguments)

    return call_handler
