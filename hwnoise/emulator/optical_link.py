"""An optical neuron's noise from data-sheet parameters."""

import math
from typing import Annotated

from pydantic import Field

from hwnoise.core.settings import Positive, Settings, Unit
from hwnoise.device.neuron_model import NeuronModel

ELEMENTARY_CHARGE = 1.602176634e-19
_BOLTZMANN = 1.380649e-23
_DEFAULT_BANDWIDTH = 1e9


class OpticalLink(Settings):
    """A laser, a modulator and a photodiode into a load. An output of 1 is the full photocurrent."""

    power: Annotated[float, Field(ge=1e-18, le=1e6), Unit("W")] = 1e-3
    """The optical power at the photodiode, at full transmission."""
    responsivity: Annotated[float, Field(ge=1e-9, le=1e9), Unit("A/W")] = 0.8
    """The photodiode's current per optical power."""
    rin: Annotated[float, Field(lt=0), Unit("dB/Hz")] = -150.0
    """The laser's relative intensity noise."""
    load: Annotated[Positive, Unit("Ω")] = 50.0
    """The photodiode's load resistance."""
    temperature: Annotated[Positive, Unit("K")] = 295.0
    """The temperature of `load`."""

    @property
    def photocurrent(self) -> float:
        return self.power * self.responsivity

    def derive_neuron_settings(self, neuron: NeuronModel) -> dict[str, float]:
        """Return the bandwidth, and the Johnson, shot and intensity noise within it as D_A, D_S and D_M."""
        bandwidth = neuron.bandwidth or _DEFAULT_BANDWIDTH
        # The emulator adds noise before its low-pass filter, so the variances must include that attenuation.
        noise_bandwidth = bandwidth / math.tanh(math.pi * bandwidth * neuron.tick)
        return {"bandwidth": bandwidth} | self.compute_law_terms(noise_bandwidth)

    def compute_law_terms(self, noise_bandwidth: float) -> dict[str, float]:
        """Return the Johnson, shot and intensity noise within `noise_bandwidth` as D_A, D_S and D_M."""
        return {
            "d_a": 4 * _BOLTZMANN * self.temperature * noise_bandwidth / self.load / self.photocurrent**2,
            "d_s": 2 * ELEMENTARY_CHARGE * noise_bandwidth / self.photocurrent,
            "d_m": 10 ** (self.rin / 10) * noise_bandwidth,
        }
