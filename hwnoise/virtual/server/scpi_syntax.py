"""The instrument side of SCPI syntax: messages, headers and parameters."""

import functools
import re

type Argument = str | bytes
"""The source text of a keyword, number or quoted string, or the payload of a block."""
type Command = tuple[str, list[Argument]]
"""A header and its arguments."""

_TOKEN = re.compile(rb"""[ \t\r]*(?:([;,\n])|#([1-9])|("[^"\n]*"|'[^'\n]*'|[^;,\n \t\r]+))""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


class ScpiError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(code, text)
        self.code, self.text = code, text


def split_message(buffer: bytes | bytearray) -> tuple[list[Command], int] | None:
    """Return the commands and the length of the first message in `buffer`, or None if it is incomplete."""
    commands: list[Command] = []
    header, offset = "", 0
    arguments: list[Argument] = []
    while token := _TOKEN.match(buffer, offset):
        offset = token.end()
        separator, digit_count, text = token.groups()
        if text is not None:
            if header:
                arguments.append(text.decode("latin-1"))
            else:
                header = text.decode("latin-1")
        elif digit_count is not None:
            payload_start = offset + int(digit_count)
            if payload_start > len(buffer):
                return None
            if not buffer[offset:payload_start].isdigit():
                continue
            offset = payload_start + int(buffer[offset:payload_start])
            if offset > len(buffer):
                return None
            arguments.append(bytes(buffer[payload_start:offset]))
        elif separator != b",":
            if header:
                commands.append((header, arguments))
            header, arguments = "", []
            if separator == b"\n":
                return commands, offset
    return None


def encode_block(payload: bytes, digit_count: int = 0) -> bytes:
    """Return a definite-length block. The length field has `digit_count` digits, or the minimum if 0."""
    digit_count = digit_count or len(str(len(payload)))
    return f"#{digit_count}{len(payload):0{digit_count}d}".encode() + payload


def get_short_form(mnemonic: str) -> str:
    return "".join(letter for letter in mnemonic if not letter.islower())


@functools.cache
def compile_notation(notation: str) -> re.Pattern[str]:
    """Compile a manual's notation: [:OPTional] nodes, CAPitals for the short form, # for a numeric suffix."""

    def translate_token(token: re.Match[str]) -> str:
        mnemonic_pattern = f"(?:{re.escape(get_short_form(token[0]))}|{re.escape(token[0].upper())})"
        return {"[": "(?:", "]": ")?", "#": r"(\d)?", "?": r"\?"}.get(token[0], mnemonic_pattern)

    return re.compile(re.sub(r"[\[\]#?]|[*\w]+", translate_token, notation))


def parse_number(argument: Argument) -> float:
    if not (isinstance(argument, str) and _NUMBER.fullmatch(argument)):
        raise ScpiError(-104, "Data type error")
    return float(argument)


def strip_quotes(argument: Argument) -> str:
    if not isinstance(argument, str):
        raise ScpiError(-104, "Data type error")
    return argument.strip("\"'")
