"""`Annotated` markers that make a settings field the only declaration of a noise term."""

from dataclasses import dataclass
from typing import Literal

from hwnoise.core.settings import Settings, collect_markers


@dataclass(frozen=True)
class Term:
    """Marks a field that enables a noise term. Its default is the neutral value, which disables the term."""

    kind: Literal["white", "slow", "frozen", "filter", "dac", "meter"]
    """`dac` and `meter` terms belong to the signal chain; `meter` terms also affect dark readings."""
    power: int | None = None
    """The term adds value * |x|^power to a reading's variance. Sizes an automatic `adc_range`."""
    theory: Literal["recursion", "first-order"] | None = None
    """How `predict_noise` models the term: by both the moment recursion of linear neurons and first-order
    theory, or by the latter only. With None, it raises `InputError` if the term is enabled."""
    name: str | None = None
    """Joins several fields into one term. Defaults to the field's name."""


class Requires:
    """Marks a field that may differ from its default only if the field `selector` has one of `values`."""

    def __init__(self, selector: str, *values: str) -> None:
        self.selector, self.values = selector, values


def find_unmet_requirement(settings: Settings, **inherited: Requires) -> tuple[str, Requires] | None:
    """Return the name and marker of the first non-default field whose `Requires` marker is violated.

    `inherited` supplies markers for the fields of a base class.
    """
    fields = type(settings).model_fields
    for name, marker in (inherited | collect_markers(type(settings), Requires)).items():
        is_set = getattr(settings, name) != fields[name].default
        if is_set and getattr(settings, marker.selector) not in marker.values:
            return name, marker
    return None
