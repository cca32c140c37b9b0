"""The transmission of a bus waveguide past a bank of Lorentzian rings."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_kernel


@compile_kernel
def compute_through_fractions(detunings: Array, channel_spacing: float) -> Array:
    """Return the power[bank, channel] that passes all rings.

    detunings[bank, ring] are the offsets of the rings from their channels, and like `channel_spacing`
    are in linewidths. With a `channel_spacing` of 0, a ring acts only on its assigned channel.
    """
    bank_count, channel_count = detunings.shape
    through = np.ones((bank_count, channel_count))
    for bank in range(bank_count):
        for ring in range(channel_count):
            first, last = (0, channel_count) if channel_spacing else (ring, ring + 1)
            for channel in range(first, last):
                offset = detunings[bank, ring] + (ring - channel) * channel_spacing
                through[bank, channel] *= offset * offset / (0.25 + offset * offset)
    return through
