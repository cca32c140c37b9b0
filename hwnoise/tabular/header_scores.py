"""Scores that tell a row of column names from a title, a comment or a failed reading."""

import re
import statistics
from collections.abc import Sequence

from hwnoise.tabular.cells import is_number, is_unit, split_header

MIN_SCORE_MARGIN = 0.5
"""One quantity in a row of two cells may be the key of a setting, so a row must win by more."""
_QUANTITY_NAME = re.compile(
    r"(\S+ )?(drive|input|level|setpoint|response|output|reading|target|stored|time|index|bias|voltage"
    r"|current|power|signal|intensity|amplitude|conductance|resistance|transmission|wavelength|frequency"
    r"|temperature|mean|std|variance|count|state)s?( ?\d+)?|[txyiv]|[vi](in|out|[gds]s?|\d+)"
)
_METADATA_KEY = re.compile(r"title|operator|user|author|comments?|notes?|project|experiment|instrument|model")
_ERROR_TOKEN = re.compile(r"\W*(err(or)?|fail(ed)?|timeout|invalid|missing|bad)[ \d!-]*", re.IGNORECASE)
_SUFFIXED_NUMBER = re.compile(r"[+-]?\d*[.,]\d+(?:[eE][+-]?\d+)?(\S+)")


def score_names(labels: Sequence[str]) -> float:
    """Return 1 if all `labels` name quantities, 0 for unknown words, and less for phrases and metadata."""
    return statistics.fmean([_score_label(label) for label in labels if label] or [0.0])


def _score_label(label: str) -> float:
    name, unit = split_header(label)
    if _QUANTITY_NAME.fullmatch(name) or (unit and label.endswith((")", "]"))):
        return 1.0
    return -1.0 if _METADATA_KEY.fullmatch(name) else -min(len(label.split()) - 1, 2) / 2


def is_failed_reading(cell: str) -> bool:
    """Return whether `cell` is an error token or a corrupt number. A drive such as 0.25V can be a name."""
    if (match := _SUFFIXED_NUMBER.fullmatch(cell)) and not is_number(cell):
        return not is_unit(match[1])
    return bool(_ERROR_TOKEN.fullmatch(cell))
