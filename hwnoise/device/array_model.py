"""The model in the twin of an array. `docs/explanation/twin-models.md` gives its equations."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.settings import NonNegative, Positive, Settings
from hwnoise.core.stored_array import StoredArray
from hwnoise.core.types import Array
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.multiplier_model import CROSSTALK_PATHS
from hwnoise.device.pulse_model import PulseModel

READ_NOISE_TERMS = ("constant", "n", "sum x²", "sum x² |w|", "sum x² w²", "sum w² where x ≠ 0", "|y|", "y²")
"""The terms of the variance of a product y = sum x w, which has n nonzero inputs."""
type Curvature = tuple[float, float]


def iterate_noise_terms(inputs: Array, matrix: Array) -> Iterator[Array | float]:
    """Yield each of `READ_NOISE_TERMS`, in a shape that broadcasts to [vector, output]."""
    squares, is_driven = inputs**2, 1.0 * (inputs != 0)
    yield from (1.0, is_driven.sum(axis=1, keepdims=True), squares.sum(axis=1, keepdims=True))
    yield from (squares @ np.abs(matrix).T, squares @ matrix.T**2, is_driven @ matrix.T**2)
    yield from (magnitudes := np.abs(inputs @ matrix.T), magnitudes**2)


def compute_input_terms(inputs: Array) -> Array:
    """Return the quadratic and the cubic distortion of `inputs`, which both vanish at 0 and 1."""
    return np.array([inputs**2 - inputs, inputs**3 - inputs])


def compute_output_terms(outputs: Array, bound: float) -> Array:
    """Return the quadratic and the cubic distortion of `outputs`, which are constant beyond `bound`."""
    scaled = (outputs / bound).clip(-1, 1)
    return np.array([scaled**2, scaled**3])


class _Columns(Settings):
    """A table whose fields are columns of one length. The first is the strictly increasing argument."""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        (name, arguments), *columns = self
        if not arguments or any(left >= right for left, right in itertools.pairwise(arguments)):
            raise ValueError(f"{name} must be strictly increasing, and not empty")
        for other, values in columns:
            if len(values) != len(arguments):
                raise ValueError(f"{other} needs {len(arguments)} entries, one for each of {name}")
        return self


class ProgrammingErrors(_Columns):
    """The stored level minus the target level."""

    levels: tuple[float, ...]
    mean: tuple[float, ...]
    variance: tuple[NonNegative, ...]


class Retention(_Columns):
    """`times` seconds after programming, a level has changed by offset + slope level, with `variance`."""

    times: tuple[NonNegative, ...]
    offset: tuple[float, ...]
    slope: tuple[float, ...]
    variance: tuple[NonNegative, ...]


class Endurance(_Columns):
    """The lowest and the highest level that a cell reaches after `cycles` set and reset cycles."""

    cycles: tuple[NonNegative, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


class IvCurve(Settings):
    """In volts. A switching voltage is None if the loops show no such transition."""

    read_voltage: float
    curvature: Curvature
    """The coefficients of `compute_input_terms`, for inputs in units of `read_voltage`."""
    on_off_ratio: Positive
    set_voltage: float | None = None
    reset_voltage: float | None = None


class ProductErrors(Settings):
    """The errors that belong to the positions of one array, and to its readout."""

    has_signed_weights: bool
    has_signed_inputs: bool
    cell_errors: StoredArray
    """[power, output, input]: each cell's static error, as a polynomial in its level."""
    stuck_cells: tuple[tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=0)], float], ...] = ()
    """The output, the input and the level of each."""
    crosstalk: Annotated[
        tuple[float, ...], Field(min_length=len(CROSSTALK_PATHS), max_length=len(CROSSTALK_PATHS))
    ]
    offset: StoredArray
    input_curvature: Curvature
    output_curvature: Curvature
    output_bound: Positive
    read_noise: Annotated[
        tuple[NonNegative, ...], Field(min_length=len(READ_NOISE_TERMS), max_length=len(READ_NOISE_TERMS))
    ]

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if len(shape := self.cell_errors.shape) != 3 or not all(shape):
            raise ValueError(f"cell_errors must have shape [power, output, input], not {shape}")
        if self.offset.shape != shape[1:2]:
            raise ValueError(f"offset must have shape {shape[1:2]}, not {self.offset.shape}")
        if invalid_cells := [cell for cell in self.stuck_cells if cell[0] >= shape[1] or cell[1] >= shape[2]]:
            raise ValueError(f"stuck_cells must lie within the shape {shape[1:]}, but has {invalid_cells[0]}")
        return self


class ArrayModel(Settings):
    """`calibrate` measures `programming` and `products`, and characterisation the other parts."""

    mapping: MappingSettings = MappingSettings()
    conductance: tuple[float, float] | None = None
    """The readings at the levels 0 and 1, in `unit`."""
    unit: str = "S"
    programming: ProgrammingErrors | None = None
    products: ProductErrors | None = None
    iv: IvCurve | None = None
    pulses: PulseModel | None = None
    retention: Retention | None = None
    endurance: Endurance | None = None
