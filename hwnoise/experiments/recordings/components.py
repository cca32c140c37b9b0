"""The principal components of standardised states."""

from typing import NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.recording import Recording, iterate_chunks

MIN_STEPS = 30
_MIN_SINGULAR_FRACTION = 1e-10


class Components(NamedTuple):
    means: Array
    scales: Array
    """The reciprocal of each node's standard deviation; 0 for a constant node."""
    singular_values: Array
    """Those above the rounding error of the states, in descending order."""
    directions: Array
    """[node, component]."""

    def whiten_states(self, states: Array, component_count: int) -> Array:
        """Return the leading components as orthonormal float32 columns."""
        projection = (self.directions * self.scales[:, None] / self.singular_values)[:, :component_count]
        whitened = np.empty((len(states), projection.shape[1]), np.float32)
        for steps in iterate_chunks(0, *states.shape):
            whitened[steps] = (states[steps] - self.means) @ projection
        return whitened


def decompose_states(states: Array) -> Components:
    """Decompose states[step, node]. QR resolves the weak components that a Gram matrix would lose."""
    means, node_count = states.mean(axis=0, dtype=np.float64), states.shape[1]
    if not (is_varying := states.max(axis=0) > states.min(axis=0)).any():
        raise InputError(f"All {node_count:,} nodes are constant after the washout.")
    triangle, length = np.empty((0, node_count)), max(4096, 4 * node_count)
    for start in range(0, len(states), length):
        triangle = np.linalg.qr(np.vstack([triangle, states[start : start + length] - means]), mode="r")
    deviations = np.linalg.norm(triangle, axis=0) / np.sqrt(len(states))
    scales = np.divide(1, deviations, np.zeros(node_count), where=is_varying)
    _, singular_values, directions = np.linalg.svd(triangle * scales, full_matrices=False)
    tolerance = max(_MIN_SINGULAR_FRACTION, float(np.finfo(states.dtype).eps)) * singular_values[0]
    is_resolved = singular_values > tolerance
    return Components(means, scales, singular_values[is_resolved], directions[is_resolved].T)


def select_window(
    recording: Recording, washout: int | None, max_delay: int, max_steps: int
) -> tuple[Array, Array, list[str]]:
    """Return inputs[step, input], which start `max_delay` steps early, states[step, node], and notes."""
    start = max(recording.resolve_washout(washout), max_delay)
    if (available := recording.step_count - start) < MIN_STEPS:
        raise InputError(
            f"At least {MIN_STEPS} steps must follow the washout and the longest delay, which take {start:,} "
            f"of the {recording.step_count:,} steps."
        )
    stop = start + min(available, max_steps)
    notes = [f"The analysis of the input history uses the steps {start:,} to {stop - 1:,}."]
    return (
        recording.inputs[start - max_delay : stop],
        recording.states[0, start:stop],
        notes * (available > max_steps),
    )
