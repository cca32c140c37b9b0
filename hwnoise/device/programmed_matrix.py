"""`program_matrix`: one weight matrix on a device's crossbar or synapses, and its products."""

import sys
from collections.abc import Mapping
from copy import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_real
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.cell_synapses import CellSynapses
from hwnoise.device.mapping.converters import (
    ConverterOptions,
    ConverterSettings,
    build_readout,
    resolve_converters,
)
from hwnoise.device.mapping.crossbar_synapses import CrossbarSynapses
from hwnoise.device.mapping.stored_tiles import build_tiled_matrix
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.device.synapses import Synapses, validate_time


def resolve_device_converters(device: Device, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated `ConverterOptions` in `options`, completed with the defaults for `device`."""
    has_converters = device.crossbar is not None and device.crossbar.has_converters
    store = device.matrix_store if device.has_matrix_store else None
    if isinstance(store, CellSynapses | CrossbarSynapses):
        options = {**options, "adc_bound": options["adc_bound"] or store.mapping.adc_bound}
    input_slices = store.input_slices if store else 1
    return resolve_converters(options, input_slices, device.name if has_converters else None)


def _resolve_fault_map(store: Synapses) -> Synapses:
    """Return `store` as one array, whose stuck cells survive reprogramming unless its settings differ."""
    model = store.model
    if isinstance(model, SynapseModel) and model.fault_map == "auto" and (model.stuck_off or model.stuck_on):
        return store.replace_model(model.replace(fault_map="fixed"))
    return store


class ProgrammedMatrix:
    """One programming of a weight matrix on a device, from `program_matrix`.

    Attributes
    ----------
    shape : tuple of int
        The output count and the input count.
    tile_count : int
        The number of tiles that the matrix is split into.
    stored : StoredValues
        The stored weights and their read variance, with their slices.
    clipped_fraction : float
        The fraction of the latest product's readings that saturated the ADC.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> matrix = hw.program_matrix(hw.open_device("pcm", tile_inputs=4, seed=1), np.ones((3, 8)))
    >>> matrix.tile_count, matrix.read_weights(time=3600).shape
    (2, (3, 8))
    """

    def __init__(self, device: Device, weights: ArrayLike, options: Mapping[str, Any], key: Key) -> None:
        store, self._guard, self._key = _resolve_fault_map(device.matrix_store), device.guard, key
        self._settings = resolve_device_converters(device, dict(ConverterSettings.parse(options)))
        targets = validate_array("weights", weights).copy()
        if targets.ndim != 2:
            raise InputError(f"weights must be a matrix [output, input], not of shape {targets.shape}.")
        self.shape = len(targets), targets.shape[1]
        self.tile_count, self.clipped_fraction = store.count_tiles(self.shape), 0.0
        self._max_time, self._read_indices = store.max_time, iter(range(sys.maxsize))
        with device.guard():
            device.prepare()
            store.log_write_estimate([self.shape])
            self.stored = store.program(targets, derive_key(key, "program"))
        self.tiled = build_tiled_matrix(
            self.stored, targets, store.tile_inputs, build_readout(self._settings)
        )

    def __repr__(self) -> str:
        return f"<ProgrammedMatrix of shape {self.shape} in {self.tile_count:,} tiles>"

    @property
    def pulse_count(self) -> int | None:
        """The number of write pulses so far; None if the device does not count them."""
        return self.stored.pulse_count

    @property
    def note(self) -> str:
        """The device's caveats, such as the number of cells that missed their level."""
        return self.stored.note

    @property
    def adc_bound(self) -> float | None:
        """The ADC's range in full-scale cells; None without an ADC, or before its calibration."""
        return self.tiled.readout.bound if self.tiled.readout.bound < np.inf else None

    def _validate_inputs(self, name: str, inputs: ArrayLike) -> Array:
        array = validate_array(name, inputs)
        if array.shape[-1:] != self.shape[1:]:
            raise InputError(f"{name} must have shape [batch, {self.shape[1]}], not {list(array.shape)}.")
        return array

    def calibrate_adc(self, sample_inputs: ArrayLike) -> float:
        """Set the ADC's range to the one that minimises the output error.

        Parameters
        ----------
        sample_inputs : array_like
            Typical inputs, as [batch, input].

        Returns
        -------
        float
            The range, in full-scale cells.

        Raises
        ------
        InputError
            If the matrix was not programmed with `adc_bound="calibrate"`.
        """
        if self._settings["adc_bound"] != "calibrate":
            raise InputError(
                f'Calibrating the ADC requires adc_bound="calibrate", not {self._settings["adc_bound"]!r}.'
            )
        vectors = self._validate_inputs("sample_inputs", sample_inputs).reshape(-1, self.shape[1])
        key = derive_key(self._key, "calibrate")
        with self._guard():
            bound = self.tiled.calibrate_adc_bound(vectors, self._settings["adc_bits"], key)
        self.tiled = replace(self.tiled, readout=build_readout(self._settings, bound))
        return bound

    def multiply_inputs(self, inputs: ArrayLike, time: float = 0.0, *, key: Key | None = None) -> Array:
        """Return inputs @ weights.T as the device computes it.

        Parameters
        ----------
        inputs : array_like
            The vectors as [batch, input], or with any other leading axes.
        time : float, default 0.0
            The time since programming, in seconds.
        key : int, optional
            An integer that determines the emulated read noise. By default each call draws new noise.

        Returns
        -------
        numpy.ndarray
            The products as [batch, output], in double precision.

        Raises
        ------
        InputError
            If `inputs` does not fit the matrix, or `time` is beyond the device's model.
        """
        array = self._validate_inputs("inputs", inputs)
        age = validate_time(validate_real("time", time), self._max_time)
        if self._settings["adc_bound"] == "calibrate" and self.adc_bound is None and array.any():
            self.calibrate_adc(array)
        if key is None:
            key = derive_key(self._key, "read", next(self._read_indices))
        with self._guard():
            readings = self.tiled.multiply_inputs(array.reshape(-1, self.shape[1]), key, age)
        self.clipped_fraction = float(np.mean(readings.clipped_fractions))
        return readings.values.reshape(*array.shape[:-1], -1)

    def read_weights(self, time: float = 0.0) -> Array:
        """Return the weights that the device holds, without the errors of its converters.

        Parameters
        ----------
        time : float, default 0.0
            The time since programming, in seconds.

        Returns
        -------
        numpy.ndarray
            The effective weights as [output, input], in the units of the programmed ones.
        """
        with self._guard():
            return self.stored.values(validate_time(validate_real("time", time), self._max_time))


@expand_keywords()
def program_matrix(
    device: Device,
    weights: ArrayLike,
    *,
    sample_inputs: ArrayLike | None = None,
    key: Key | None = None,
    **converters: Unpack[ConverterOptions],
) -> ProgrammedMatrix:
    """Program a weight matrix of any shape and scale on a device's crossbar, or else on its synapses.

    Parameters
    ----------
    device : Device
        A preset, a twin or a bench. Its settings determine the tiles, the mapping of signs, the weight slices
        and the errors.
    weights : array_like
        The matrix as [output, input], in any unit.
    sample_inputs : array_like, optional
        Typical inputs as [batch, input], on which `adc_bound="calibrate"` selects the range. The default is
        the first inputs that are not all zero.
    key : int, optional
        An integer that determines the emulated errors. By default each call is a new programming.
    **converters
        The keywords `dac_bits`, `input_slices`, `adc_bits`, `adc_bound`, `output_noise` and
        `bound_management`. `help(program_matrix)` describes each.

    Returns
    -------
    ProgrammedMatrix
        The stored matrix. Its `multiply_inputs` computes products on the device.

    Raises
    ------
    InputError
        If `device` has neither a crossbar nor synapses, or an argument is invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> matrix = hw.program_matrix(hw.open_device("generic"), [[1.0, -2.0]])
    >>> matrix.multiply_inputs([[3.0, 1.0]]).round(6)
    array([[1.]])
    """
    if not isinstance(device, Device):
        raise InputError(f"device must be a device from open_device, not {device!r}.")
    settings = resolve_device_converters(device, dict(ConverterSettings.parse(converters)))
    if sample_inputs is not None and settings["adc_bound"] != "calibrate":
        raise InputError(
            f'sample_inputs applies only with adc_bound="calibrate", not {settings["adc_bound"]!r}.'
        )
    matrix = ProgrammedMatrix(device, weights, converters, device.keys.fresh() if key is None else key)
    if sample_inputs is not None:
        matrix.calibrate_adc(sample_inputs)
    return matrix
