"""An incoherent core: each output is a bank of rings, one per wavelength, read by a balanced detector."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.settings import Unit
from hwnoise.core.types import Array
from hwnoise.device.crossbar import OpticalResponse, OpticalTile, ProductReadings, ProgrammedTile
from hwnoise.device.effects import Effect
from hwnoise.device.keys import Key, generator
from hwnoise.emulator.crossbars.photonic_core import (
    CrosstalkFraction,
    Detector,
    ErrorVariance,
    PhotonicCore,
    PhotonicSettings,
    add_thermal_crosstalk,
)

_LINEWIDTHS = Unit("linewidths")
_COMPENSATION_STEPS, _COMPENSATION_RATE = 40, 0.5
_COMPENSATED_RANGE = 0.8
"""The fraction of the weights' range that compensation uses, which leaves a margin for its corrections."""
_COMPENSATION_TOLERANCE = 0.01


class MicroringSettings(PhotonicSettings):
    """A linewidth is a resonance's full width at half maximum."""

    tuning_range: Annotated[float, Field(ge=1, le=1000), _LINEWIDTHS] = 2.0
    """The maximum detuning of a ring from its channel."""
    d_tuning: Annotated[ErrorVariance, Unit("linewidths²"), Effect()] = 0.0
    """The error of each ring's detuning, frozen at programming."""
    channel_spacing: Annotated[Annotated[float, Field(gt=0, le=1e6)] | None, _LINEWIDTHS, Effect()] = None
    """The distance between adjacent wavelengths. Without it, a ring acts only on its own channel."""
    thermal_crosstalk: CrosstalkFraction = 0.0
    """The fraction of a ring's detuning that is added to that of each adjacent ring of its bank."""
    drop_loss: Annotated[float, Field(ge=0, le=30), Unit("dB"), Effect()] = 0.0
    """The loss of a ring's drop port."""
    crosstalk_compensation: bool = False
    """Choose the detunings with a model of both kinds of crosstalk."""

    @model_validator(mode="after")
    def _check_spacing(self) -> Self:
        if self.channel_spacing is not None and self.channel_spacing <= self.tuning_range:
            raise ValueError(
                f"channel_spacing={self.channel_spacing:g} must exceed tuning_range={self.tuning_range:g}, "
                "or a ring would reach the next channel"
            )
        return self


class MicroringBanks(PhotonicCore[MicroringSettings]):
    """Inputs are optical powers, and a weight is the dropped power minus the transmitted power."""

    settings_type = MicroringSettings
    has_signed_inputs = False

    def __init__(self, model: MicroringSettings) -> None:
        super().__init__(model)
        self._drop_transmission = 10 ** (-model.drop_loss / 10)
        self._max_through = _compute_through(np.array([[model.tuning_range]]), None).item()
        full_scale = min(self._compute_weights(0.0), -self._compute_weights(self._max_through))
        self._full_scale = full_scale * (_COMPENSATED_RANGE if model.crosstalk_compensation else 1.0)

    def _compute_weights[Value: (Array, float)](self, through: Value) -> Value:
        weights: Value = self._drop_transmission * (1 - through) - through
        return weights

    def _compute_detunings(self, levels: Array) -> Array:
        """Invert the response of an isolated ring."""
        through = (self._drop_transmission - levels * self._full_scale) / (1 + self._drop_transmission)
        through = through.clip(0, self._max_through)
        return np.asarray(0.5 * np.sqrt(through / (1 - through)))

    def _compute_bank_through(self, detunings: Array, errors: Array | float = 0.0) -> Array:
        heated = add_thermal_crosstalk(detunings, self.model.thermal_crosstalk)
        return _compute_through(heated + errors, self.model.channel_spacing)

    def _compensate_crosstalk(self, levels: Array) -> tuple[Array, str]:
        """Return the detunings that give `levels` without tuning errors, and a note if there are none."""
        targets = levels.copy()
        for _ in range(_COMPENSATION_STEPS):
            detunings = self._compute_detunings(targets)
            errors = self._compute_weights(self._compute_bank_through(detunings)) / self._full_scale - levels
            targets -= _COMPENSATION_RATE * errors
        is_reached = np.abs(errors).max() <= _COMPENSATION_TOLERANCE
        return detunings, "" if is_reached else "Crosstalk puts some weights outside the rings' tuning_range."

    def program_tile(self, levels: Array, key: Key) -> ProgrammedTile:
        levels = np.asarray(levels, float)
        if self.model.crosstalk_compensation:
            detunings, note = self._compensate_crosstalk(levels)
        else:
            detunings, note = self._compute_detunings(levels), ""
        errors = math.sqrt(self.model.d_tuning) * generator(key).standard_normal(levels.shape)
        through = self._compute_bank_through(detunings, errors).T
        weights = self._compute_weights(through)
        totals = (weights + 2 * through).astype(np.float32)
        return _BankTile(self.detector, weights, totals, self._full_scale, note)


def _compute_through(detunings: Array, channel_spacing: float | None) -> Array:
    # Deferred, so that opening another preset does not load this kernel.
    from hwnoise.emulator.crossbars.ring_bank import compute_through_fractions

    return compute_through_fractions(np.ascontiguousarray(detunings), channel_spacing or 0.0)


@dataclass
class _BankTile(OpticalTile):
    detector: Detector
    weights: Array
    """[input, output]: the difference of the two photodiodes' power fractions. `totals` is their sum."""
    totals: Array
    full_scale: float
    note: str = ""

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        powers = self.detector.add_intensity_noise(inputs, inputs.shape[1], key)
        currents = powers @ self.weights
        if self.detector.has_noise:
            currents += self.detector.draw_noise(powers.astype(np.float32) @ self.totals, key)
        return ProductReadings(currents / self.full_scale)

    @property
    def response(self) -> OpticalResponse:
        detector, scale = self.detector, self.full_scale
        terms = detector.d_a / scale**2, detector.d_s / scale**2, detector.d_m
        return OpticalResponse(self.weights.T / scale, self.totals.T, False, *terms)
