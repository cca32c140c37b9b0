"""The neurons' mean transfer curve, which determines a task reservoir's working point on any device."""

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, generator
from hwnoise.device.mitigation import MitigatedNeurons
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.neurons import Neurons, NeuronSequence, Readings

READINGS_SHAPE = _PASS_COUNT, _LEVEL_COUNT, _SLOT_COUNT = 8, 33, 32
_SETTLING_SLOTS = 8
_UNBOUNDED_HALF_RANGE = 4.0
_MAX_CHORD_WIDTH = 0.25
_SIGNIFICANT_SLOPE_RATIO = 1.08


def select_curve_drives(neurons: Neurons) -> Array:
    if neurons.drive_range:
        return np.linspace(*neurons.drive_range, _LEVEL_COUNT)
    while isinstance(neurons, MitigatedNeurons):
        neurons = neurons.inner
    gain = max(1.0, abs(neurons.model.alpha)) if isinstance(neurons, ModelledNeurons) else 1.0
    return np.linspace(-_UNBOUNDED_HALF_RANGE / gain, _UNBOUNDED_HALF_RANGE / gain, _LEVEL_COUNT)


def select_rest_drive(drives: Array) -> float:
    """Return zero if it lies strictly inside the range of `drives`, and otherwise the range's midpoint."""
    return 0.0 if drives[0] < 0 < drives[-1] else float(drives[0] + drives[-1]) / 2


def _remove_noise_and_filter(neurons: Neurons) -> Neurons:
    if isinstance(neurons, MitigatedNeurons):
        return MitigatedNeurons(_remove_noise_and_filter(neurons.inner), neurons.mitigation)
    if isinstance(neurons, ModelledNeurons):
        return neurons.replace_model(neurons.model.disable_all_terms())
    return neurons


def read_curve(neurons: Neurons, drives: Array, key: Key) -> Array:
    """Return readings[pass, level, slot]. Each pass shuffles the levels, so that drift averages out.

    Neurons with a model are read without noise and without their filter, which gives the settled curve.
    """
    neurons = _remove_noise_and_filter(neurons)
    order = generator(key).random((_PASS_COUNT, _LEVEL_COUNT)).argsort(axis=1)
    slot_count = min(_SLOT_COUNT, neurons.channel_count or _SLOT_COUNT)
    slot_drives = drives[order].reshape(-1, 1).repeat(slot_count, axis=1)
    values = neurons.start(key, *slot_drives.shape).step(slot_drives).values
    values = values[:, np.arange(_SLOT_COUNT) % slot_count].reshape(READINGS_SHAPE)
    return np.take_along_axis(values, order.argsort(axis=1)[..., None], axis=1)


def average_readings(readings: Array) -> Array:
    return np.asarray(readings[..., _SETTLING_SLOTS:].mean(axis=(0, 2), dtype=np.float64))


def estimate_working_point(drives: Array, responses: Array) -> tuple[float, float]:
    """Return the output and the small-signal slope at the rest drive.

    The slope is the steeper of the two one-sided slopes, so that a ReLU has 1. It is at least a third of the
    maximum slope within four chords, so that a flat region at rest does not lead to very large weights.
    """
    rest_drive, width = select_rest_drive(drives), min(_MAX_CHORD_WIDTH, (drives[-1] - drives[0]) / 8)

    def compute_max_slope(width: float, chords_per_side: int = 1) -> float:
        nodes = rest_drive + width * np.arange(-chords_per_side, chords_per_side + 1)
        return float(np.abs(np.diff(np.interp(nodes, drives, responses))).max() / width)

    if not (max_slope := compute_max_slope(width, 4)):
        raise InputError(f"The transfer slope is 0 around drive={rest_drive:g}; a reservoir needs gain.")
    # A wide chord averages out noise, but underestimates the slope of a steep curve.
    while compute_max_slope(width / 2) > _SIGNIFICANT_SLOPE_RATIO * compute_max_slope(width):
        width /= 2
    return float(np.interp(rest_drive, drives, responses)), max(compute_max_slope(width), max_slope / 3)


class CurveNeurons(Neurons):
    """Noise-free neurons that interpolate the measured curve of neurons without a model."""

    scarce_readings = False

    def __init__(self, measured: Neurons, drives: Array, responses: Array) -> None:
        super().__init__(measured.keys)
        self.drive_range = float(drives[0]), float(drives[-1])
        self.curve = drives, responses

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        return _CurveSequence(self, repeats, n)


class _CurveSequence(NeuronSequence):
    neurons: CurveNeurons

    def step(self, drive: ArrayLike) -> Readings:
        values = np.asarray(np.interp(np.asarray(drive, np.float64), *self.neurons.curve))
        return Readings(values, np.zeros(values.shape, np.uint8), np.zeros(values.shape))
