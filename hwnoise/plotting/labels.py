"""Figure labels for the names of settings, metrics, noise terms and tasks."""

import re

from hwnoise.plotting.quantities import EFFECTS, PREFIXES, QUANTITIES, VALUES
from hwnoise.plotting.style import escape_label

_IDENTIFIER = re.compile(r"[a-z]\w*")
_VARIANT_PREFIXES = ("without ", "only ")
_USER_NAMED_DIMS = ("device", "layer", "model", "neurons", "channel", "node")


def format_quantity(name: str) -> str:
    """Return the words and the symbol for a setting or a metric, as mathtext.

    A name that is not in `QUANTITIES`, such as a bench's control, is escaped and has spaces for underscores.
    """
    name = name.removeprefix("device.").removeprefix("result_")
    if entry := QUANTITIES.get(name):
        return " ".join(filter(None, (entry.words, entry.symbol and f"${entry.symbol}$")))
    for prefix, template in PREFIXES.items():
        if name.startswith(prefix) and name != prefix:
            return template.format(format_effect(name.removeprefix(prefix)))
    return escape_label(name.replace("_", " ").strip() or name)


def format_symbol(name: str) -> str:
    """Return the symbol of a quantity where space is short, or its words if it has no symbol."""
    entry = QUANTITIES.get(name.removeprefix("device."))
    return f"${entry.symbol}$" if entry and entry.symbol else format_quantity(name)


def format_unit(name: str, unit: str = "") -> str:
    """Return `unit`, or else the unit that `QUANTITIES` has for `name`. A pure number has none."""
    entry = QUANTITIES.get(name.removeprefix("device.").removeprefix("result_"))
    return "" if unit == "1" else escape_label(unit or (entry.unit if entry else ""))


def append_unit(label: str, unit: str, separator: str = " ") -> str:
    return f"{label}{separator}({unit})" if unit else label


def square_unit(unit: str) -> str:
    return f"({unit})²" if re.search(r"[ /²]", unit) else unit and f"{unit}²"


def format_terms(names: list[str]) -> str:
    """Return the axis label for noise terms that are all set to the same level."""
    label = format_quantity(names[0]) if len(names) == 1 else " = ".join(map(format_symbol, names))
    units = {format_unit(name) for name in names}
    return append_unit(label, units.pop() if len(units) == 1 else "normalised units")


def format_effect(name: str) -> str:
    """Return the label of a source of error in a budget."""
    return EFFECTS.get(name) or format_quantity(name)


def format_variant(text: str) -> str:
    """Return the label of a study's variant, such as "without d_a"."""
    if text.startswith(_VARIANT_PREFIXES):
        prefix, _, name = text.partition(" ")
        return f"{prefix} {EFFECTS.get(name) or format_symbol(name)}"
    return escape_label(text)


def format_value(dim: str, text: str) -> str:
    """Return the label of a value of the setting or dimension `dim`. The user's own names are kept."""
    dim = dim.removeprefix("device.").removeprefix("result_")
    if dim == "variant":
        return format_variant(text)
    if dim == "term" and all(map(_IDENTIFIER.fullmatch, names := text.split(","))):
        return ", ".join(map(format_symbol, names))
    return escape_label(text if dim in _USER_NAMED_DIMS else format_name(text))


def format_name(text: str) -> str:
    """Return the usual spelling of a built-in task or choice, and any other `text` as it is."""
    return text.upper() if re.fullmatch(r"narma\d+", text) else VALUES.get(text, text)


def strip_mathtext(label: str) -> str:
    """Return a label as plain text."""
    parts = re.split(r"(?<!\\)\$", label)
    parts[1::2] = (re.sub(r"\\mathrm|[\\{}]", "", part) for part in parts[1::2])
    return "".join(parts).replace(r"\$", "$")
