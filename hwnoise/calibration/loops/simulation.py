"""The loop that is fitted. Unlike the emulator's, it has float64 precision and a continuous delay."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_kernel


@dataclass(frozen=True)
class Layout:
    """What the experimenter chose: the mask[input, node], and the slots and samples of a step."""

    mask: Array
    samples_per_node: int
    read_offset: int
    guard_slots: int
    slot_count: int
    is_read_time_exact: bool = True
    """False on a bench, whose alignment finds the slots' edges only to half a sample."""

    @cached_property
    def slot_mask(self) -> Array:
        """The mask as [input, slot], with zeros in the guard and idle slots."""
        return self.pad_nodes(self.mask)

    @property
    def node_slots(self) -> slice:
        return slice(self.guard_slots, self.guard_slots + self.mask.shape[1])

    def pad_nodes(self, values: Array) -> Array:
        return np.pad(values, [(0, 0), (self.guard_slots, self.slot_count - self.node_slots.stop)])


class Parameters(NamedTuple):
    """The loop, expanded around the mean reading m so that it stays regular for a small input.

    With z the filtered output, v = masked input + feedback z[delayed], and w the wavenumber, the element's
    output is offset + slope sin(w v) / w + curvature (1 - cos(w v)) / w^2. A reading is m + z.
    """

    offset: float
    slope: float
    curvature: float
    feedback: float
    wavenumber_squared: float
    retention: float
    """The low-pass filter's exp(-2 pi bandwidth slot_time)."""
    delay: float
    """In slots."""
    highpass_rate: float = 0.0
    """2 pi highpass_frequency slot_time. If it is nonzero, `offset` is instead the readings' offset."""
    read_shift: float = 0.0
    """The samples by which a node is read later than the layout states."""

    def compute_sinusoid(self) -> tuple[float, float, float, float]:
        """Return (centre, amplitude, wavenumber, phase) of centre - amplitude cos(wavenumber v + phase)."""
        wavenumber = math.sqrt(self.wavenumber_squared)
        sine, cosine = self.slope / wavenumber, self.curvature / self.wavenumber_squared
        centre = cosine + (0.0 if self.highpass_rate else self.offset)
        return centre, math.hypot(sine, cosine), wavenumber, math.atan2(sine, cosine)


@compile_kernel
def _advance_loop(
    drive: Array, constants: Array, oversampling: int, read_time: float, noise: Array, law: Array
) -> Array:
    centre, amplitude, wavenumber, phase, feedback, decay, delay, highpass, initial = constants
    lag = int(delay)
    fraction, line = delay - lag, np.full(lag + 1 + len(drive) * oversampling, initial)
    readings, position = np.empty(len(drive)), lag + 1
    read_index = math.ceil(read_time)
    read_fraction, level, mean = read_index - read_time, initial, 0.0
    if highpass > 0:
        level = mean = centre - amplitude * math.cos(phase)
    for slot in range(len(drive)):
        for _ in range(oversampling):
            delayed = (1 - fraction) * line[position - lag] + fraction * line[position - lag - 1]
            output = amplitude * (1 - math.cos(wavenumber * (drive[slot] + feedback * delayed) + phase))
            if len(noise):
                output += math.sqrt(law[0] + law[1] * output * output) * noise[position - lag - 1]
            level = decay * level + (1 - decay) * (output + centre - amplitude)
            mean += highpass * (level - mean)
            line[position] = level - mean
            position += 1
        index = position - oversampling + read_index
        readings[slot] = (1 - read_fraction) * line[index] + read_fraction * line[index - 1]
    return readings


def simulate_loop(
    parameters: Parameters,
    layout: Layout,
    inputs: Array,
    law: tuple[float, float] = (0.0, 0.0),
    rng: np.random.Generator | None = None,
    initial_state: float = 0.0,
) -> Array:
    """Return readings[step, node] less their mean m. `rng` adds noise in the loop, by `law` (d_a, d_m)."""
    oversampling, drive = layout.samples_per_node, (inputs @ layout.slot_mask).ravel()
    constants = [
        *parameters.compute_sinusoid(),
        parameters.feedback,
        parameters.retention ** (1 / oversampling),
        max(1.0, parameters.delay * oversampling),
        -math.expm1(-parameters.highpass_rate / oversampling),
        initial_state,
    ]
    noise = np.zeros(0) if rng is None else rng.standard_normal(len(drive) * oversampling)
    read_time = float(oversampling - 1 + min(0.0, parameters.read_shift - layout.read_offset))
    readings = _advance_loop(drive, np.array(constants), oversampling, read_time, noise, np.array(law, float))
    states = readings.reshape(len(inputs), -1)[:, layout.node_slots]
    return states + parameters.offset if parameters.highpass_rate else states
