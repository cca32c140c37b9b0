"""Markdown for the generated reference pages."""

import re
from collections.abc import Iterable, Sequence


def escape_text(text: str) -> str:
    """Return a docstring or a help text as one line of Markdown. Code spans are kept."""
    parts = re.split(r"(`+[^`]*`+)", " ".join(text.split()))
    parts[::2] = [re.sub(r"([\\*<$\[\]])", r"\\\1", part) for part in parts[::2]]
    return "".join(parts)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
