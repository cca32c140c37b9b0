"""Parsing of single cells: numbers, units and column headers."""

import re
from typing import Literal

type DecimalMark = Literal[".", ","]

OVERLOAD_TOKENS = {"inf", "infinity", "∞", "overload", "overflow", "overrange", "ovld", "ovf", "ol"}
MISSING_TOKENS = frozenset(
    {"", "-", "--", "---", "?", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
    | {"#div/0!", "#num!", "#value!", "#ref", "#ref!"}
    | {sign + token for token in OVERLOAD_TOKENS for sign in ("", "+", "-")}
)
"""Placeholders that instruments and spreadsheets write instead of a number, in lower case."""

_GROUP_SEPARATORS = " '\u2019\u00a0\u202f"
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+\-\u2212]?(([1-9]\d{{0,2}}([{other}{_GROUP_SEPARATORS}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][+\-\u2212]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
# The first alternative is the common form, which needs no backtracking.
_ANY_NUMBER = re.compile(
    "|".join([r"-?\d++[.,]?\d*+", *(pattern.pattern for pattern in _NUMBER_PATTERNS.values())]), re.ASCII
)
_FLOAT_TRANSLATIONS = {
    mark: str.maketrans(f"{mark}\u2212", ".-", other + _GROUP_SEPARATORS) for mark, other in (".,", ",.")
}
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_MAX_NUMBER_LENGTH = 64

_UNIT_NAMES = {"volt": "V", "ampere": "A", "amp": "A", "watt": "W", "second": "s", "sec": "s", "siemens": "S"}
_UNIT = re.compile(
    r"[(\[].*[)\]]|[fpnuµμmkMG]?(V|A|W|S|s|Hz|Ω|[Oo]hms?)(/\S+)?|nm|dBm?|%|°C|a\.u\.|DN|counts"
    rf"|(?i:({'|'.join(_UNIT_NAMES)})s?|sequence)"
)
_NAME_AND_UNIT = re.compile(r"(.*?\S)\s*(?:[(\[]([^()\[\]]*)[)\]]|\s(?:/|in)\s+(\S+))")
_QUANTITY = re.compile(r"([+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?)\s*(?:([fpnuµμmk]?)([VAWS]))?")
_SI_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "k": 1e3}
_SI_PREFIXES |= {"M": 1e6, "G": 1e9}
_TIME_UNITS = {f"{key}s": scale for key, scale in _SI_PREFIXES.items()} | {"s": 1.0, "min": 60.0, "h": 3600.0}


def parse_number(cell: str, decimal: DecimalMark) -> float | None:
    """Return the value of a stripped cell, or None if it is not a number with the mark `decimal`."""
    cell = cell if cell.isascii() else cell.translate(_FULL_WIDTH_TO_ASCII)
    if len(cell) <= _MAX_NUMBER_LENGTH and _NUMBER_PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_FLOAT_TRANSLATIONS[decimal]))
    return None


def is_number(cell: str) -> bool:
    """Return whether `parse_number` accepts `cell` with either mark."""
    cell = cell if cell.isascii() else cell.translate(_FULL_WIDTH_TO_ASCII)
    return len(cell) <= _MAX_NUMBER_LENGTH and _ANY_NUMBER.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a number nor a placeholder for a missing one."""
    return cell.lower() not in MISSING_TOKENS and not is_number(cell)


def is_unit(cell: str) -> bool:
    return bool(_UNIT.fullmatch(cell))


def normalise_unit(text: str) -> str:
    """Strip brackets and replace a unit's name by its symbol: "(Volts)" gives "V"."""
    text = text.strip("()[] ")
    return _UNIT_NAMES.get(text.lower(), _UNIT_NAMES.get(text.lower().removesuffix("s"), text))


def split_header(header: str) -> tuple[str, str]:
    """Return the lower-case name and the unit of a header such as "Drive (V)", "drive_V" or "drive / V"."""
    name, unit = header.strip(), ""
    if match := _NAME_AND_UNIT.fullmatch(name):
        name, unit = match[1], match[2] or match[3] or ""
    elif len(parts := re.split(r"[_/ ](?=[^_/ ]+$)", name)) == 2 and is_unit(parts[1]):
        name, unit = parts
    return re.sub(r"[\s_]+", " ", name.casefold()).strip(" :*"), normalise_unit(unit)


def split_si_prefix(unit: str) -> tuple[float, str]:
    """Return the scale and base of an electrical unit: "mV" gives (0.001, "V")."""
    match = re.fullmatch(r"(.)([VAWS\u03a9\u2126]|[Oo]hms?)", unit)
    return (_SI_PREFIXES[match[1]], match[2]) if match and match[1] in _SI_PREFIXES else (1.0, unit)


def get_time_scale(unit: str) -> float | None:
    """Return the seconds per `unit`, or None if it is not a time unit. An empty unit means seconds."""
    return _TIME_UNITS.get(unit.lower() or "s")


def parse_quantity(text: str) -> tuple[float, str] | None:
    """Return the value and base unit of text such as "0.25", "-250mV" or "1,5 V", or None."""
    if (match := _QUANTITY.fullmatch(text.strip())) is None:
        return None
    return float(match[1].replace(",", ".")) * _SI_PREFIXES.get(match[2] or "", 1.0), match[3] or ""
