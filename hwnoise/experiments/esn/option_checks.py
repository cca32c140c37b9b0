"""Rejection of the options of a generated reservoir where no reservoir is generated."""

from collections.abc import Mapping
from typing import Any, get_type_hints

import numpy as np

from hwnoise.core.errors import InputError


def reject_generator_options(
    options: Mapping[str, Any], options_type: type, node_count: int, reason: str
) -> None:
    """Raise for a key of `options_type` that differs from its default. `neurons` may also be `node_count`."""
    for name, hint in get_type_hints(options_type, include_extras=True).items():
        default = hint.__metadata__[-1].default
        valid_values = (default, node_count) if name == "neurons" else (default,)
        if not any(np.array_equal(options[name], value) for value in valid_values):
            raise InputError(f"{name}={options[name]} does not apply, because {reason}.")


def explain_state_source(device_name: str) -> str:
    return f"{device_name} is a reservoir itself; change its device settings (device.NAME in a sweep)"
