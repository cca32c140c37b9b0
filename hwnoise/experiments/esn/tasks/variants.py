"""Variants of a device, and the reservoirs that a task builds from them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hwnoise.device.keys import derive_key, generator
from hwnoise.device.neurons import Neurons
from hwnoise.device.reservoir import Reservoir
from hwnoise.device.state_source import NeuronRecurrence, StateSource
from hwnoise.experiments.esn.reservoirs import build_named_matrix
from hwnoise.experiments.esn.stored_reservoir import load_reservoir
from hwnoise.experiments.esn.tasks.curve import average_readings, estimate_working_point, select_rest_drive
from hwnoise.experiments.esn.tasks.noise_settings import Substrate
from hwnoise.experiments.esn.tasks.plan import get_reservoir_type
from hwnoise.runfile.record import Record

_SOURCES_PER_NEURON = 10
_RESERVOIR_CACHE_SIZE = 12


class Variant(NamedTuple):
    substrate: Substrate
    neuron_count: int
    has_ghost: bool = False
    """Subtracting a ghost neuron makes the output at rest zero."""


def resolve_working_point(record: Record) -> tuple[float, float]:
    """Return the settings `rest_output` and `slope`, estimated from the transfer curve where unset."""
    responses = average_readings(record.arrays["curve_readings"])
    measured_output, measured_slope = estimate_working_point(record.arrays["curve_drive"], responses)
    rest_output, slope = record.settings["rest_output"], record.settings["slope"]
    return measured_output if rest_output is None else rest_output, slope or measured_slope


class ReservoirFactory:
    """Builds each seed's reservoir at the working point of `record`, and reuses it between variants."""

    def __init__(self, record: Record) -> None:
        self._settings, self._arrays = record.settings, record.arrays
        reservoir_type = get_reservoir_type(record.settings)
        self._explicit_reservoir = load_reservoir(record) if reservoir_type == "explicit" else None
        if reservoir_type == "generated":
            self._rest_output, self._slope = resolve_working_point(record)
        self._get_reservoir = functools.lru_cache(_RESERVOIR_CACHE_SIZE)(self._build_reservoir)

    def build_source(self, variant: Variant, seed_index: int, input_scale: float) -> StateSource:
        """Return the reservoir. Only a generated one depends on `seed_index` and `input_scale`."""
        if not isinstance(variant.substrate, Neurons):
            return variant.substrate.adapt_input_count(self._arrays["inputs"].shape[2])
        if self._explicit_reservoir is not None:
            return NeuronRecurrence(variant.substrate, self._explicit_reservoir)
        seed = int(self._arrays["seed"][seed_index])
        reservoir = self._get_reservoir(variant.neuron_count, variant.has_ghost, seed)
        return NeuronRecurrence(variant.substrate, reservoir.replace(beta=input_scale))

    def _build_reservoir(self, size: int, has_ghost: bool, seed: int) -> Reservoir:
        rest_output, rest_drive = (
            0.0 if has_ghost else self._rest_output,
            select_rest_drive(self._arrays["curve_drive"]),
        )
        shape = self._arrays["inputs"].shape[2], size
        return build_task_reservoir(self._settings, shape, seed, rest_drive, rest_output, self._slope)


def build_task_reservoir(
    settings: Mapping[str, Any],
    shape: tuple[int, int],
    seed: int,
    rest_drive: float,
    rest_output: float,
    slope: float,
) -> Reservoir:
    """Return a reservoir of `shape` (inputs, neurons) whose bias cancels the feedback of neurons at rest."""
    size, rng = shape[1], generator(derive_key(seed, "w_in"))
    matrix, density = settings["matrix"], settings["density"] or min(1.0, _SOURCES_PER_NEURON / size)
    w_res = build_named_matrix(matrix, size, density=density if matrix == "random" else 1.0, seed=seed)
    w_in, gamma = rng.uniform(-1, 1, shape), settings["spectral_radius"] / slope
    rest_feedback = gamma * (np.full(size, rest_output) @ w_res)
    bias = settings["bias"] * rng.uniform(-1, 1, size) - rest_feedback
    bias += rest_drive
    return Reservoir(w_in=w_in, w_res=w_res, gamma=gamma, bias=bias, leak=settings["leak"])
