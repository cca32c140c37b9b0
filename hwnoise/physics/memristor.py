"""A volatile memristor as a neuron: output = state factor * sinh(v), with v = alpha (drive + bias)."""

from hwnoise.physics.operations import Operand, tanh


def compute_steady_state(voltage: Operand) -> Operand:
    """Return sigmoid(2 v), towards which the state w relaxes under the normalised `voltage` v."""
    return tanh(voltage) * 0.5 + 0.5


def compute_state_factor(state: Operand, memory_fraction: Operand) -> Operand:
    """Return 1 - s + s w, the factor on the current, for the `state` w and the `memory_fraction` s."""
    return (state - 1) * memory_fraction + 1
