"""The base of photonic cores: their size, and a balanced detector with the noise of an `OpticalLink`."""

from functools import cached_property
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Unit
from hwnoise.core.types import Array
from hwnoise.device.crossbar import Crossbar
from hwnoise.device.effects import Effect
from hwnoise.device.keys import Key
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.emulator.draws import draw_normal
from hwnoise.emulator.optical_link import ELEMENTARY_CHARGE, OpticalLink
from hwnoise.physics.markers import Requires
from hwnoise.physics.white_noise import compute_noise_variance

MAX_CORE_SIZE = 1024
_PLANCK_TIMES_LIGHT_SPEED = 6.62607015e-34 * 299_792_458
_CoreSize = Annotated[int, Field(ge=1, le=MAX_CORE_SIZE)]
_NOISY = Requires("detector", "noisy")
ErrorVariance = Annotated[float, Field(ge=0, le=100)]
CrosstalkFraction = Annotated[float, Field(ge=0, le=0.5), Effect()]


class PhotonicSettings(MappingSettings):
    """`docs/explanation/photonic-models.md` gives the equations. Every `d_*` is a variance."""

    tile_inputs: _CoreSize = 64
    """The maximum number of inputs of one chip."""
    tile_outputs: _CoreSize = 64
    """The maximum number of outputs of one chip."""

    photons_per_multiplication: Annotated[float, Field(ge=1e-6, le=1e15)] | None = None
    """The photons of a full-scale input, divided by the tile's output count. None disables their noise."""
    shot_noise: Annotated[bool, _NOISY, Effect(neutral=False)] = True
    """Whether the detectors have shot noise."""
    thermal_noise: Annotated[bool, _NOISY, Effect(neutral=False)] = True
    """Whether the detectors' load has Johnson noise."""
    rin: Annotated[Annotated[float, Field(lt=0)] | None, Unit("dB/Hz"), Effect()] = None
    """The relative intensity noise of each laser."""
    bandwidth: Annotated[float, Field(ge=1, le=1e13), Unit("Hz")] = 1e9
    """The noise bandwidth. One product is integrated for 1 / (2 bandwidth) seconds."""
    wavelength: Annotated[float, Field(ge=1e-7, le=2e-5), Unit("m")] = 1.55e-6
    """Converts between photons and watts."""
    quantum_efficiency: Annotated[float, Field(ge=1e-6, le=1)] = 0.8
    """The number of electrons per photon."""
    load: Annotated[float, Field(ge=1e-3), Unit("Ω")] = OpticalLink.model_fields["load"].default
    """The detector's load resistance, or the feedback resistance of a transimpedance amplifier."""
    temperature: Annotated[float, Field(gt=0, le=1e6), Unit("K")] = OpticalLink.model_fields[
        "temperature"
    ].default
    """The temperature of `load`."""

    @property
    def detector(self) -> str:
        return "ideal" if self.photons_per_multiplication is None else "noisy"

    @property
    def photon_energy(self) -> float:
        """In joules."""
        return _PLANCK_TIMES_LIGHT_SPEED / self.wavelength


class Detector:
    """A pair of photodiodes into one load. Its unit of power is that of `photons_per_multiplication`."""

    def __init__(self, settings: PhotonicSettings) -> None:
        photon_count = settings.photons_per_multiplication
        self.unit_power = (photon_count or 1.0) * settings.photon_energy * 2 * settings.bandwidth
        """In watts."""
        link = OpticalLink.model_construct(
            power=self.unit_power,
            responsivity=settings.quantum_efficiency * ELEMENTARY_CHARGE / settings.photon_energy,
            rin=-np.inf if settings.rin is None else settings.rin,
            load=settings.load,
            temperature=settings.temperature,
        )
        terms = link.compute_law_terms(settings.bandwidth)
        self.d_a = terms["d_a"] if photon_count and settings.thermal_noise else 0.0
        self.d_s = terms["d_s"] if photon_count and settings.shot_noise else 0.0
        self.d_m = terms["d_m"]
        self.has_noise = bool(self.d_a or self.d_s)

    def draw_noise(self, total_power: Array, key: Key) -> Array:
        """Return the noise of the difference of the photodiodes, which together receive `total_power`."""
        deviations = np.sqrt(compute_noise_variance(total_power, self.d_a, self.d_s, 0.0))
        return np.asarray(deviations * draw_normal(total_power.shape, key, "detector"))

    def add_intensity_noise(self, inputs: Array, laser_count: int, key: Key) -> Array:
        """Return inputs[batch, input] as modulated onto one laser, or onto one laser for each input."""
        if not self.d_m:
            return inputs
        deviates = draw_normal((len(inputs), laser_count), key, "lasers").astype(float)
        return np.asarray(inputs * (1 + self.d_m**0.5 * deviates))


class PhotonicCore[Model: PhotonicSettings](Crossbar):
    """An emulated core. Each programmed tile is a separate chip, with independent fabrication errors."""

    settings_type: ClassVar[type[PhotonicSettings]]
    repeatable, has_converters = True, False
    model: Model

    def __init__(self, model: Model) -> None:
        self.model, self.max_shape = model, (model.tile_outputs, model.tile_inputs)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.model)

    def replace_model(self, model: Model) -> Self:
        return type(self)(model)


def add_thermal_crosstalk(settings: Array, fraction: float, distance: int = 1) -> Array:
    """Add `fraction` of each heater's setting to those `distance` entries away on the last axis."""
    heated = settings.copy()
    heated[..., distance:] += fraction * settings[..., :-distance]
    heated[..., :-distance] += fraction * settings[..., distance:]
    return heated
