"""The parameters of an emulated neuron. `hwnoise.physics.noise_terms` declares those of its noise."""

import itertools
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.settings import Fraction, Positive, Settings, Unit
from hwnoise.core.types import Array
from hwnoise.physics.markers import Requires, find_unmet_requirement
from hwnoise.physics.noise_terms import MULTIPLEXED, NORMALISED, TERMS_BY_SETTING, Duration, NoiseSettings

Transfer = Literal["linear", "tanh", "sigmoid", "relu", "mach_zehnder", "sinh", "table", "memristor"]
_MAX_SLOTS_PER_STEP = 1e10
_FRACTION_MARGIN = 1e-7
_MAX_MEMRISTOR_ALPHA = 40
"""Half of the largest argument of sinh in float32, which leaves a margin for a bias."""
_ALPHA_CURVES = Requires("transfer", "linear", "tanh", "sigmoid", "relu", "sinh", "memristor")


def _collect_neutral_settings() -> dict[str, dict[str, Any]]:
    terms: dict[str, dict[str, Any]] = {}
    for name, term in sorted(TERMS_BY_SETTING.items(), key=lambda item: item[1].kind in ("dac", "meter")):
        terms.setdefault(term.name or name, {})[name] = NoiseSettings.model_fields[name].default
    return terms


NOISE_TERMS = _collect_neutral_settings()
"""Each noise term with the settings that disable it: first the neuron's terms, then the signal chain's."""
FILTER_TERM = "bandwidth"
"""The one term that is deterministic dynamics, which a noise-free reference retains."""


class _TransferSettings(Settings):
    """The noise-free output is x = gain * f(drive + bias), and the reading is dark + x."""

    transfer: Transfer = "linear"
    """The transfer curve f."""
    gain: Annotated[float, NORMALISED] = 1.0
    """The factor that multiplies f."""
    bias: Annotated[float, NORMALISED] = 0.0
    """The offset that is added to the drive."""
    dark: Annotated[float, NORMALISED] = 0.0
    """The reading without a signal."""
    drive_range: Annotated[tuple[float, float] | None, NORMALISED] = None
    """The lowest and highest allowed drive; by default unbounded."""
    alpha: Annotated[float, _ALPHA_CURVES] = 1.0
    """f is v, tanh v, 1 / (1 + exp(-v)), max(v, 0) or sinh v, with v = alpha (drive + bias)."""
    v_pi: Annotated[Positive, NORMALISED, Requires("transfer", "mach_zehnder")] = 2.0
    """f = leak + (1 - leak) sin^2(pi/2 (drive + bias) / v_pi), with leak = 10^(-extinction / 10)."""
    extinction: Annotated[Positive | None, Unit("dB"), Requires("transfer", "mach_zehnder")] = None
    """The modulator's extinction ratio; by default infinite."""
    table_drive: Annotated[tuple[float, ...], NORMALISED, Requires("transfer", "table")] = ()
    """The drives at the knots of a piecewise linear f, which is constant outside them."""
    table_response: Annotated[tuple[float, ...], Requires("transfer", "table")] = ()
    """The values of f at `table_drive`."""
    memory_time: Annotated[Duration, Requires("transfer", "memristor")] = 3.0
    """The time constant with which the memristor's state w relaxes towards sigmoid(2 v)."""
    memory_share: Annotated[Fraction, Requires("transfer", "memristor")] = 0.5
    """The memristor's f = (1 - memory_share + memory_share w) sinh(v) / sinh(alpha)."""


class NeuronModel(NoiseSettings, _TransferSettings):
    """A neuron's transfer curve, noise and timing. Every `d_*` is a variance; times are in seconds."""

    layout: Literal["parallel", "multiplexed"] = "parallel"
    """Whether each neuron is a separate element, or one time slot of a single element."""
    step_time: Annotated[Positive | None, Unit("s")] = None
    """The period of a step; 1 by default. A multiplexed step lasts the longer of this and its slots."""
    slot_time: Annotated[Duration, MULTIPLEXED] = 1.0
    """The duration of one neuron's slot."""
    guard_slots: Annotated[int, Field(ge=0, le=4096), MULTIPLEXED] = 0
    """The number of slots at the rest drive before each repeat's neurons."""
    dead_neurons: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The indices of the dead ones among the first `tested_neurons`, at the measured `dead_fraction`."""
    tested_neurons: Annotated[int, Field(ge=0, le=2**24)] = 0
    """The number of neurons among which `dead_neurons` were found."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        match find_unmet_requirement(self):
            case name, Requires(selector="transfer"):
                raise ValueError(f"A {self.transfer} neuron has no setting {name}")
            case name, Requires(selector=selector, values=(value, *_)):
                raise ValueError(f"{name} needs {selector}={value}, not {getattr(self, selector)}")
        for name in ("drive_range", "adc_range"):
            if (limits := getattr(self, name)) and limits[0] >= limits[1]:
                raise ValueError(f"{name} must run from low to high, not {list(limits)}")
        if self.transfer == "table":
            self._check_table("table_drive", "table_response", min_length=2)
        if self.noise_table_output or self.noise_table_variance:
            self._check_table("noise_table_output", "noise_table_variance", min_length=1)
        if self.transfer == "memristor" and not 0 < self.alpha <= _MAX_MEMRISTOR_ALPHA:
            raise ValueError(f"alpha={self.alpha} must be positive and at most {_MAX_MEMRISTOR_ALPHA}")
        if self.layout == "multiplexed" and self.min_step_time > _MAX_SLOTS_PER_STEP * self.slot_time:
            raise ValueError(f"step_time={self.step_time} exceeds {_MAX_SLOTS_PER_STEP:g} times slot_time")
        if (index := max(self.dead_neurons, default=-1)) >= self.tested_neurons:
            raise ValueError(f"dead_neurons has the index {index}, but tested_neurons={self.tested_neurons}")
        if self.correlation_shares and not any(self.correlation_shares):
            raise ValueError(
                f"correlation_shares must not all be zero, as in {list(self.correlation_shares)}"
            )
        return self

    def _check_table(self, knots_name: str, values_name: str, min_length: int) -> None:
        knots, values = getattr(self, knots_name), getattr(self, values_name)
        if len(knots) != len(values) or len(knots) < min_length:
            raise ValueError(
                f"{knots_name} and {values_name} need the same length, at least {min_length}, "
                f"but have {len(knots)} and {len(values)} entries"
            )
        for left, right in itertools.pairwise(knots):
            if left >= right:
                raise ValueError(
                    f"{knots_name} must rise from each entry to the next, not from {left} to {right}"
                )

    @property
    def min_step_time(self) -> float:
        return self.step_time or self.slot_time

    @property
    def tick(self) -> float:
        """The seconds between two readings of one element: a slot if multiplexed, otherwise a step."""
        return self.slot_time if self.layout == "multiplexed" else self.min_step_time

    def count_slots_per_step(self, repeats: int, neuron_count: int) -> int:
        """Return the number of slots in a multiplexed step and the idle gap after it; 0 if parallel."""
        if self.layout == "parallel":
            return 0
        return max(repeats * (self.guard_slots + neuron_count), round(self.min_step_time / self.slot_time))

    def select_dead_neurons(self, deviates: Array) -> Array:
        """Return the mask of dead neurons, from one uniform deviate for each neuron.

        A `dead_fraction` below the measured one selects some of `dead_neurons`; a higher one adds to them.
        """
        is_listed = np.zeros(self.tested_neurons, bool)
        is_listed[list(self.dead_neurons)] = True
        measured, head = is_listed.sum() / (len(is_listed) or 1), deviates[: len(is_listed)]
        # The margin absorbs the rounding of the fraction in a twin file.
        ranks = np.where(is_listed[: len(head)], head * measured, measured + head * (1 - measured))
        ranks *= np.where(is_listed[: len(head)], 1 - _FRACTION_MARGIN, 1 + _FRACTION_MARGIN)
        return np.asarray(np.append(ranks.clip(max=1 - 1e-12), deviates[len(head) :]) < self.dead_fraction)

    def list_active_terms(self) -> list[str]:
        """Return the names in `NOISE_TERMS` that are enabled."""
        return [
            term
            for term, neutral_settings in NOISE_TERMS.items()
            if any(getattr(self, name) != value for name, value in neutral_settings.items())
        ]

    def disable_terms(self, *terms: str) -> Self:
        return self.replace(**{name: value for term in terms for name, value in NOISE_TERMS[term].items()})

    def disable_noise(self) -> Self:
        return self.disable_terms(*(term for term in NOISE_TERMS if term != FILTER_TERM))

    def disable_all_terms(self) -> Self:
        return self.disable_terms(*NOISE_TERMS)
