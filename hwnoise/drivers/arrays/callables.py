"""An array from two Python functions: one programs a tile, and the other multiplies with it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_duration
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.settings import NonNegative
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.crossbar import ProductReadings
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, KeySource, derive_key
from hwnoise.device.mapping.weights import MappingSettings, split_axis
from hwnoise.drivers.arrays.logged_crossbar import MISSED, LoggedCrossbar, LoggedTile
from hwnoise.drivers.bench.builder import attach_callable_station
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.bench_file import Limits, NeuronSettings
from hwnoise.drivers.callable_instrument import CallableOutput
from hwnoise.drivers.controls.callables import validate_functions
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.options import CrossbarOptions
from hwnoise.drivers.roles import BenchContext, Clock

_INSTRUMENT_NAME = "array"
_MIN_FAULT_ERROR, _FAULT_ERROR_RATIO = 0.2, 4.0
"""Without a tolerance, a fault exceeds this error in levels, and this multiple of their 90% quantile."""
_DRIFT_RATIO, _MAX_RELATIVE_DRIFT = 3.0, 0.7
"""A changed tile has moved by this multiple of its programming error, or this fraction of its levels."""
_Size = Annotated[int, Field(ge=1, le=2**14)]


class CallableArraySettings(MappingSettings):
    shape: tuple[_Size, _Size]
    signed_weights: bool = True
    """Whether the array stores levels from -1 to 1. Otherwise they range from 0 to 1."""
    signed_inputs: bool = True
    """Whether the array takes inputs from -1 to 1. Otherwise they range from 0 to 1."""
    batch_size: Annotated[int, Field(ge=1, le=2**24)] = 1024
    """The maximum number of vectors in one call of `multiply`."""
    verify_tolerance: Annotated[float, Field(gt=0, le=1)] | None = None
    """If set, the levels are corrected and `program` is called again, until all read back within this
    distance from their targets."""
    max_pulses: Annotated[int, Field(ge=1, le=1000)] = 20
    """The maximum number of calls of `program` for one tile, with `verify_tolerance`."""
    write_time: NonNegative | None = None
    """The duration of one call of `program` in seconds, for the estimate of a run's duration."""


class _CallableArray(CallableOutput):
    configure_is_safe = False

    def switch_on(self) -> None:
        if "switch" in self.settings and not self._is_on:
            self._is_on = True
            self.call_function("switch", True)


def _pad_matrix(values: Array, shape: tuple[int, int]) -> Array:
    return np.pad(values, [(0, size - used) for size, used in zip(shape, values.shape, strict=True)])


class _CallableCrossbar(LoggedCrossbar):
    def __init__(self, station: Station, array: _CallableArray, settings: CallableArraySettings) -> None:
        super().__init__(station)
        self._array, self._settings, self.max_shape = array, settings, settings.shape
        self.has_signed_weights, self.has_signed_inputs = settings.signed_weights, settings.signed_inputs

    def _call_function(self, function: str, argument: Array) -> Any:
        with self.station.enable_output(_INSTRUMENT_NAME):
            self._array.switch_on()
            return self._array.call_function(function, argument)

    def _send_levels(self, levels: Array) -> dict[str, Array]:
        self._call_function("program", _pad_matrix(levels, self.max_shape))
        return {"levels": levels}

    def _send_inputs(self, inputs: Array, tile: LoggedTile | None) -> dict[str, Array]:
        if tile is not None:
            tile.ensure_loaded()
        expected = len(inputs), self.max_shape[0]
        with self.station.shut_down_on_error():
            result = self._call_function("multiply", _pad_matrix(inputs, (len(inputs), self.max_shape[1])))
            try:
                outputs = validate_array("its result", result)
            except InputError as error:
                raise self._array.build_error(f"failed in multiply: {str(error).rstrip('.')}") from None
            if outputs.shape != expected:
                raise self._array.build_error(
                    f"returned shape {outputs.shape} from multiply, expected [batch, output] = {expected}"
                )
        return {"inputs": inputs, "outputs": outputs}

    def _read_outputs(self, inputs: Array, key: Key, tile: LoggedTile | None = None) -> Array:
        batches = [
            self.journal.run_once(
                "read", derive_key(key, rows.start), partial(self._send_inputs, inputs[rows], tile)
            )
            for rows in split_axis(len(inputs), self._settings.batch_size)
        ]
        return np.concatenate([batch["outputs"] for batch in batches])

    def _read_levels(self, shape: tuple[int, ...], key: Key) -> Array:
        return self._read_outputs(np.eye(shape[1]), derive_key(key, "one-hot")).T[: shape[0]]

    def write_tile(self, levels: Array, key: Key) -> LoggedTile:
        tolerance, commands, write_count = self._settings.verify_tolerance, levels, 0
        while True:
            write_key, write_count = derive_key(key, write_count), write_count + 1
            self.journal.run_once("write", write_key, partial(self._send_levels, commands))
            errors = (stored := self._read_levels(levels.shape, write_key)) - levels
            limit = tolerance or max(
                _MIN_FAULT_ERROR, _FAULT_ERROR_RATIO * np.quantile(np.abs(errors), 0.9, method="lower")
            )
            is_missed = np.abs(errors) > limit
            corrected = (commands - errors * is_missed).clip(-1 if self.has_signed_weights else 0, 1)
            if tolerance is None or write_count == self._settings.max_pulses or (corrected == commands).all():
                return LoggedTile(self, levels, key, stored, is_missed * MISSED, write_count)
            commands = corrected

    def restore_tile(self, tile: LoggedTile) -> None:
        key = derive_key(tile.key, "restore", self.journal.count_entries("read"))
        stored, levels = self._read_levels(tile.levels.shape, key), tile.levels
        error, magnitude = np.linalg.norm(tile.stored - levels), np.linalg.norm(levels)
        limit = _DRIFT_RATIO * error + 0.01 * magnitude
        limit = min(limit, _MAX_RELATIVE_DRIFT * magnitude) if magnitude else limit
        # The second term also detects an array that lost its tile just before the first read-back.
        is_lost = magnitude > 0 and np.vdot(stored, levels) < (1 - _MAX_RELATIVE_DRIFT) * magnitude**2
        if np.linalg.norm(stored - tile.stored) > limit or is_lost:
            self.report_event("The array no longer holds the interrupted tile, which is written again.")
            tile.pulse_count = (tile.pulse_count or 0) + (self.write_tile(levels, key).pulse_count or 0)

    def read_products(self, tile: LoggedTile, inputs: Array, key: Key) -> ProductReadings:
        return ProductReadings(self._read_outputs(inputs, key, tile)[:, : len(tile.levels)])

    def describe_cost(self, tile_count: int, cell_count: int) -> str:
        text = f"{tile_count:,} tile writes ({cell_count:,} cells)"
        if self._settings.verify_tolerance:
            text += f", each with up to {self._settings.max_pulses} calls of program"
        if (write_time := self._settings.write_time) is None:
            return f"{text}; set write_time for an estimate of their duration."
        return f"{text}, about {format_duration(tile_count * write_time)} for one call each."


@expand_keywords(CallableArraySettings)
def crossbar_from_callables(
    program: Callable[[Array], object],
    multiply: Callable[[Array], ArrayLike],
    shape: tuple[int, int] = (32, 32),
    *,
    switch: Callable[[bool], object] | None = None,
    name: str = "callables",
    origin: Literal["bench", "virtual bench"] = "bench",
    controls: Mapping[str, RampedControl] | None = None,
    emergency_stop: Callable[[], object] | None = None,
    seed: int | None = None,
    **settings: Unpack[CrossbarOptions],
) -> Device:
    """Make a bench of an array that multiplies from your own functions, which program it and read products.

    A matrix that is larger than the array is computed tile by tile.

    Parameters
    ----------
    program : callable
        `program(levels)` stores the levels as [output, input], in the array's `shape` and from -1 to 1.
        Unused cells get 0.
    multiply : callable
        `multiply(inputs)` returns the measured `inputs @ levels.T`, for inputs as [batch, input] from -1 to
        1.
    shape : (int, int), default (32, 32)
        The array's output count and input count.
    switch : callable, optional
        `switch(on)` switches the array's drive on before its use, and off after a failure or on closing.
    name : str, default "callables"
        The name of the device in results and run files.
    origin : {"bench", "virtual bench"}, default "bench"
        The label of every result. Pass "virtual bench" if the readings are simulated.
    controls : mapping of str to RampedControl, optional
        Operating parameters by name, such as a laser's power, from `build_callable_control`,
        `build_qcodes_control` or `build_pymeasure_control`.
    emergency_stop : callable, optional
        A function that the guard process calls if this process dies with an output on. It is pickled, so it
        must open a separate connection.
    seed : int, optional
        The seed of the experiments' random inputs. By default one is drawn and logged.
    **settings
        The keywords `signed_weights`, `signed_inputs`, `batch_size`, `verify_tolerance`, `max_pulses`,
        `write_time`, `mapping`, `tile_inputs`, `tile_outputs`, `scaling`, `clip_sigma`, `weight_bits`,
        `cell_levels`, `cells_per_weight`, `drift_compensation`, `weight_slices`, `input_slices` and
        `adc_bound`. `help(crossbar_from_callables)` describes each.

    Returns
    -------
    Device
        The open bench. Close it, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If a setting is invalid, or a tile size exceeds `shape`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> tiles = []
    >>> def multiply(inputs):
    ...     return inputs @ tiles[-1].T
    >>> with hw.crossbar_from_callables(tiles.append, multiply, (8, 8), origin="virtual bench") as array:
    ...     hw.program_matrix(array, [[1.0, -2.0]]).multiply_inputs([[3.0, 1.0]])
    array([[1.]])
    """
    functions = validate_functions({"program": program, "multiply": multiply}, {"switch": switch})
    parsed = CallableArraySettings.parse({"shape": shape, **settings})
    context = BenchContext(Limits(output=(-1, 1)), NeuronSettings(drive=(-1, 1), slot_time=1.0), Clock())
    array, station = _CallableArray(f"the array {name}", functions, context), Station(context)
    array.identity = name
    station.add_instrument(_INSTRUMENT_NAME, array)
    crossbar = _CallableCrossbar(station, array, parsed)
    mapping = crossbar.extract_mapping(parsed)
    details = {"array": parsed.model_dump(mode="json")}
    device = Device(name, origin, KeySource(seed), crossbar=crossbar, mapping=mapping, details=details)
    return attach_callable_station(device, station, origin, controls, emergency_stop)
