"""Formatting of text for messages and labels."""

from collections.abc import Sequence
from datetime import timedelta


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def format_list(items: Sequence[object], max_count: int) -> str:
    """Join the first `max_count` of `items` with commas, and append an ellipsis if there are more."""
    return ", ".join(map(str, items[:max_count])) + ", ..." * (len(items) > max_count)


def replace_control_characters(text: str) -> str:
    """Prevent a name from a file from sending escape sequences to a terminal, or breaking a label."""
    return "".join(character if character.isprintable() else " " for character in text)
