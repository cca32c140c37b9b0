"""A random network of volatile memristive junctions, solved by Kirchhoff's laws at every time step.

A junction's state g follows dg/dt = k_p (1 - g) - k_d g, where k_p grows and k_d falls exponentially with the
magnitude of its voltage. Its conductance is linear in g.
"""

import math
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import derive_key, generator
from hwnoise.kernels.jit import compile_kernel

_NEIGHBOUR_COUNT = 3
_ON_OFF_RATIO = 30.0
_POTENTIATION_RATE, _DEPRESSION_RATE = 12.0, 400.0
"""The median k_p and k_d at zero voltage, per second."""
_POTENTIATION_VOLTS, _DEPRESSION_VOLTS = 0.16, 2.0
"""The voltages over which the rates change by a factor of e."""
_RATE_SPREAD, _CONDUCTANCE_SPREAD = 0.6, 0.4
"""The standard deviations of the logarithms."""


class Network(NamedTuple):
    """The last two wires are the source and the ground. Conductances are relative to the median off state."""

    wire_count: int
    junctions: Array
    """The two wires of each junction, in ascending order."""
    off_conductances: Array
    potentiation_rates: Array
    depression_rates: Array


def build_network(wire_count: int, seed: int) -> Network:
    """Scatter wires on a square. Each touches its nearest neighbours, and a spanning tree connects all."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    rng = generator(derive_key(seed, "network"))
    positions = np.vstack([rng.uniform(0, 1, (wire_count - 2, 2)), [[0.0, 0.5], [1.0, 0.5]]])
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    is_joined = minimum_spanning_tree(distances).toarray() > 0
    np.put_along_axis(is_joined, distances.argsort(axis=1)[:, 1 : _NEIGHBOUR_COUNT + 1], True, axis=1)
    junctions = np.ascontiguousarray(np.argwhere(np.triu(is_joined | is_joined.T, 1)))
    conductances = rng.lognormal(0, _CONDUCTANCE_SPREAD, len(junctions))
    spreads = rng.lognormal(0, _RATE_SPREAD, (2, len(junctions)))
    return Network(
        wire_count, junctions, conductances, _POTENTIATION_RATE * spreads[0], _DEPRESSION_RATE * spreads[1]
    )


@compile_kernel
def advance_network(network: Network, states: Array, levels: Array, interval: float, factors: Array) -> Array:
    """Hold each of `levels` for `interval` seconds, updating `states`, and return voltages[level, wire].

    The voltages are those at the start of each interval. factors[level, junction] multiply the conductances.
    """
    size = network.wire_count - 2
    voltages = np.zeros((len(levels), network.wire_count))
    matrix = np.empty((size, size))
    for step in range(len(levels)):
        solution = voltages[step]
        matrix[:], solution[size] = 0.0, levels[step]
        for index in range(len(states)):
            first, second = network.junctions[index, 0], network.junctions[index, 1]
            conductance = network.off_conductances[index] * factors[step, index]
            conductance *= 1 + (_ON_OFF_RATIO - 1) * states[index]
            if first < size:
                matrix[first, first] += conductance
                if second < size:
                    matrix[second, second] += conductance
                    matrix[first, second] -= conductance
                else:
                    solution[first] += conductance * solution[second]
        # Gaussian elimination on the upper triangle. A diagonally dominant matrix needs no pivoting.
        for pivot in range(size):
            for row in range(pivot + 1, size):
                if matrix[pivot, row] != 0:
                    ratio = matrix[pivot, row] / matrix[pivot, pivot]
                    solution[row] -= ratio * solution[pivot]
                    for column in range(row, size):
                        matrix[row, column] -= ratio * matrix[pivot, column]
        for row in range(size - 1, -1, -1):
            for column in range(row + 1, size):
                solution[row] -= matrix[row, column] * solution[column]
            solution[row] /= matrix[row, row]
        for index in range(len(states)):
            volts = abs(solution[network.junctions[index, 0]] - solution[network.junctions[index, 1]])
            growth = network.potentiation_rates[index] * math.exp(volts / _POTENTIATION_VOLTS)
            rate = growth + network.depression_rates[index] * math.exp(-volts / _DEPRESSION_VOLTS)
            states[index] += (growth / rate - states[index]) * (1 - math.exp(-rate * interval))
    return voltages
