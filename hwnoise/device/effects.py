"""Declarations of the effects that a noise budget for inference disables one at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hwnoise.core.settings import Settings, collect_markers
from hwnoise.physics.markers import Requires

_FIELD_DEFAULT = object()


@dataclass(frozen=True)
class Effect:
    """Marks a setting of synapses or of a crossbar as a source of error: `Annotated[float, Effect()]`."""

    name: str | None = None
    """Joins several fields into one effect. Defaults to the field's name."""
    neutral: Any = _FIELD_DEFAULT
    """The value that disables the effect. Defaults to the field's default."""


def collect_active_effects(model: Settings) -> dict[str, dict[str, Any]]:
    """Return, for each effect that `model` enables, the settings that disable it."""
    effects: dict[str, dict[str, Any]] = {}
    model_type, requirements = type(model), collect_markers(type(model), Requires)
    for name, effect in collect_markers(model_type, Effect).items():
        neutral = (
            model_type.model_fields[name].default if effect.neutral is _FIELD_DEFAULT else effect.neutral
        )
        requirement = requirements.get(name)
        is_applicable = requirement is None or getattr(model, requirement.selector) in requirement.values
        if is_applicable and getattr(model, name) != neutral:
            effects.setdefault(effect.name or name, {})[name] = neutral
    return effects


def disable_effects[Model: Settings](model: Model, names: Iterable[str]) -> Model:
    """Return `model` without the effects in `names`. Names of effects that it lacks are ignored."""
    effects = collect_active_effects(model)
    return model.replace(**{key: value for name in names for key, value in effects.get(name, {}).items()})
