"""The rectangular mesh of Mach-Zehnder interferometers of Clements et al., Optica 3, 1460 (2016).

An interferometer on the modes m and m + 1 applies [[exp(i phi) cos theta, -sin theta],
[exp(i phi) sin theta, cos theta]]. Column c of a mesh has one at each m whose parity is that of c.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_inline, compile_kernel

_PHASE_TOLERANCE = 1e-9
"""A phase this far below zero is rounding, and must not wrap to a heater setting of 2 pi."""


class MeshAngles(NamedTuple):
    """In radians. `theta` and `phi` are [column, upper mode], and zero where there is no interferometer."""

    theta: Array
    phi: Array
    output_phases: Array


@compile_inline
def _mix_modes(upper: Array, lower: Array, a: complex, b: complex, c: complex, d: complex) -> None:
    """Apply [[a, b], [c, d]] to two vectors in place."""
    for index in range(len(upper)):
        first, second = upper[index], lower[index]
        upper[index], lower[index] = a * first + b * second, c * first + d * second


@compile_kernel
def _fill_angles(matrix: Array, theta: Array, phi: Array, output_phases: Array) -> None:
    """Null the lower triangle of `matrix` in place, one diagonal at a time from alternate sides."""
    size = len(matrix)
    next_columns, left_count = np.zeros(size, np.int64), 0
    left_modes, left_angles = np.empty(size * size, np.int64), np.empty((size * size, 2))
    for diagonal in range(size - 1):
        for step in range(diagonal + 1):
            if diagonal % 2 == 0:
                mode = diagonal - step
                nulled, pivot = matrix[size - 1 - step, mode], matrix[size - 1 - step, mode + 1]
            else:
                mode = size + step - diagonal - 2
                nulled, pivot = -matrix[mode + 1, step], matrix[mode, step]
            angle, phase = math.atan2(abs(nulled), abs(pivot)), cmath.phase(nulled * pivot.conjugate())
            cosine, sine = complex(math.cos(angle)), complex(math.sin(angle))
            if diagonal % 2 == 0:
                shift = cmath.rect(1.0, -phase)
                rows = matrix[: size - step]  # the other rows are already null in both columns
                _mix_modes(rows[:, mode], rows[:, mode + 1], shift * cosine, -sine, shift * sine, cosine)
                column = max(next_columns[mode], next_columns[mode + 1])
                column += (column + mode) % 2
                theta[column, mode], phi[column, mode] = angle, phase
                next_columns[mode] = next_columns[mode + 1] = column + 1
            else:
                shift = cmath.rect(1.0, phase)
                _mix_modes(
                    matrix[mode, step:], matrix[mode + 1, step:], shift * cosine, -sine, shift * sine, cosine
                )
                left_modes[left_count] = mode
                left_angles[left_count, 0], left_angles[left_count, 1] = angle, phase
                left_count += 1
    phasors = np.empty(size, np.complex128)
    for mode in range(size):
        phasors[mode] = matrix[mode, mode]
    # The inverse of each left factor commutes with the remaining diagonal, if its phase changes.
    for index in range(left_count - 1, -1, -1):
        mode = left_modes[index]
        column = max(next_columns[mode], next_columns[mode + 1])
        column += (column + mode) % 2
        theta[column, mode] = left_angles[index, 0]
        phi[column, mode] = cmath.phase(-phasors[mode] * phasors[mode + 1].conjugate())
        phasors[mode] = -cmath.rect(1.0, -left_angles[index, 1]) * phasors[mode + 1]
        next_columns[mode] = next_columns[mode + 1] = column + 1
    for mode in range(size):
        output_phases[mode] = cmath.phase(phasors[mode])


@compile_kernel
def _propagate_fields(fields: Array, theta: Array, phi: Array, splitters: Array, transmission: float) -> None:
    for column in range(len(theta)):
        for mode in range(column % 2, len(fields) - 1, 2):
            cosine, sine = math.cos(theta[column, mode]), math.sin(theta[column, mode])
            first, second = splitters[0, column, mode], splitters[1, column, mode]
            # The interferometer between the errors of its two couplers is [[bar, -cross*], [cross, bar*]].
            bar = complex(cosine * math.cos(first + second), sine * math.sin(second - first)) * transmission
            cross = complex(sine * math.cos(second - first), cosine * math.sin(first + second)) * transmission
            shift = cmath.rect(1.0, phi[column, mode])
            # Light moves by at most one mode per column, so the other inputs have not reached these modes.
            start, stop = max(0, mode - column), mode + column + 2
            upper, lower = fields[mode, start:stop], fields[mode + 1, start:stop]
            _mix_modes(upper, lower, bar * shift, -cross.conjugate(), cross * shift, bar.conjugate())


def decompose_unitary(unitary: Array) -> MeshAngles:
    """Return the angles of the mesh that applies unitary[output mode, input mode].

    `theta` is from 0 to pi / 2, and the phases are from 0 to 2 pi.
    """
    size = len(unitary)
    angles = MeshAngles(np.zeros((size, size - 1)), np.zeros((size, size - 1)), np.zeros(size))
    _fill_angles(np.array(unitary, np.complex128, order="C"), *angles)
    phases = (np.where(x < -_PHASE_TOLERANCE, x + 2 * math.pi, x) for x in angles[1:])
    return MeshAngles(angles.theta, *phases)


def compute_mesh_matrix(
    angles: MeshAngles, splitters: Array | None = None, transmission: float = 1.0
) -> Array:
    """Return the field matrix[output mode, input mode] of a mesh.

    Parameters
    ----------
    angles : MeshAngles
    splitters : array of [2, column, upper mode], optional
        The errors, in radians, of the coupling angles of each interferometer's first and second coupler.
    transmission : float
        The field transmission of one interferometer.
    """
    fields = np.eye(len(angles.output_phases), dtype=np.complex128)
    splitters = np.zeros((2, *angles.theta.shape)) if splitters is None else splitters
    _propagate_fields(fields, angles.theta, angles.phi, splitters, transmission)
    return np.asarray(np.exp(1j * angles.output_phases)[:, None] * fields)
