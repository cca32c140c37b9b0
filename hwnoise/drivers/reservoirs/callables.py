"""A physical reservoir from one Python function that takes inputs and returns states."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.settings import NonNegative, Settings
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.builder import attach_callable_station
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.bench_file import Limits, NeuronSettings, Span
from hwnoise.drivers.callable_instrument import CallableOutput
from hwnoise.drivers.controls.callables import validate_functions
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.reservoirs.settings import MAX_WASHOUT
from hwnoise.drivers.reservoirs.source import PhysicalSource
from hwnoise.drivers.roles import BenchContext, Clock


class _CallableSettings(Settings):
    node_count: Annotated[int, Field(ge=1, le=1_000_000)]
    input_count: Annotated[int, Field(ge=1, le=4096)]
    limits: Span
    state_range: Span | None
    max_steps: Annotated[int | None, Field(ge=1)]
    washout: Annotated[int | None, Field(ge=1, le=MAX_WASHOUT)]
    step_time: NonNegative


class _CallableReservoir(CallableOutput):
    configure_is_safe = True

    def switch_on(self) -> None:
        was_on, self._is_on = self._is_on, True
        if "switch" in self.settings and not was_on:
            self.call_function("switch", True)


class _CallableSource(PhysicalSource):
    limit_hint = "pass a washout of at most half of max_steps, so that captures overlap"
    node_count = property(lambda self: self._settings.node_count)
    input_count = property(lambda self: self._settings.input_count)
    input_range = property(lambda self: self._settings.limits)

    def __init__(self, station: Station, reservoir: _CallableReservoir, settings: _CallableSettings) -> None:
        self._station, self._reservoir, self._settings = station, reservoir, settings
        self.max_steps, self.overlap_steps = settings.max_steps or 2**62, settings.washout
        self.on_key = lambda key: None

    def estimate_duration(self, step_count: int, repeat_count: int) -> float:
        played_count = sum(stop - start for start, stop in self.list_captures(step_count))
        return repeat_count * played_count * self._settings.step_time

    def capture_states(self, inputs: Array) -> tuple[Array, Array]:
        # The range check tolerates a rounding error, which must not reach the hardware.
        series = inputs.clip(*self._settings.limits)
        with self._station.enable_output("reservoir"):
            self._reservoir.switch_on()
            result = self._reservoir.call_function(
                "acquire", series[:, 0] if self.input_count == 1 else series
            )
            states = self._validate_states(result, len(inputs))
        low, high = self._settings.state_range or (-np.inf, np.inf)
        return states, np.count_nonzero((states <= low) | (states >= high), axis=1)

    def _validate_states(self, result: Any, step_count: int) -> Array:
        try:
            states = validate_array("states", result)
        except InputError as error:
            raise self._reservoir.build_error(f"returned invalid states: {str(error).rstrip('.')}") from None
        shape = step_count, self.node_count
        if states.shape not in (shape, shape[:1] if self.node_count == 1 else shape):
            raise self._reservoir.build_error(f"returned states of shape {states.shape}, expected {shape}")
        return states.reshape(shape)


def reservoir_from_callable(
    acquire: Callable[[Array], ArrayLike],
    *,
    node_count: int,
    limits: tuple[float, float],
    input_count: int = 1,
    switch: Callable[[bool], object] | None = None,
    state_range: tuple[float, float] | None = None,
    max_steps: int | None = None,
    washout: int | None = None,
    step_time: float = 0.0,
    name: str = "callable",
    origin: Literal["bench", "virtual bench"] = "bench",
    controls: Mapping[str, RampedControl] | None = None,
    emergency_stop: Callable[[], object] | None = None,
    seed: int | None = None,
) -> Device:
    """Make a bench of a physical reservoir from your own function, which plays a series and returns states.

    Parameters
    ----------
    acquire : callable
        A function that applies the inputs to a reservoir at rest, and returns its states as [step, node]. The
        inputs are [step], or [step, input] if there are several. It is called once for each run of a
        sequence.
    node_count : int
        The number of states per step.
    limits : (float, float)
        The lowest and the highest input that may be passed to `acquire`, in the reservoir's input unit. Tasks
        map their series onto this range.
    input_count : int, default 1
        The number of inputs per step.
    switch : callable, optional
        `switch(True)` precedes the first run. `switch(False)` follows a failure, Ctrl-C and closing.
    state_range : (float, float), optional
        States at or beyond these bounds are counted as clipped.
    max_steps : int, optional
        The maximum number of steps in one call.
    washout : int, optional
        The number of steps after which the state no longer depends on earlier inputs. With it, a sequence
        longer than `max_steps` is split into calls that overlap by this many steps; without it, the sequence
        is rejected.
    step_time : float, default 0.0
        The duration of one step in seconds, for the estimate of a run's duration.
    name : str, default "callable"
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

    Returns
    -------
    Device
        The open bench. Close it, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If a setting is invalid. A run raises `InstrumentError` if `acquire` raises an exception, or returns
        another shape or a non-finite value.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> def acquire(inputs):
    ...     return np.outer(inputs, [1, 2])
    >>> settings = {"node_count": 2, "limits": (0, 1), "origin": "virtual bench"}
    >>> with hw.reservoir_from_callable(acquire, **settings) as bench:
    ...     hw.record_states(bench, [0.0, 0.5]).states[0].tolist()
    [[0.0, 0.0], [0.5, 1.0]]
    """
    functions = validate_functions({"acquire": acquire}, {"switch": switch})
    sizes = {"node_count": node_count, "input_count": input_count, "max_steps": max_steps, "washout": washout}
    ranges = {"limits": limits, "state_range": state_range}
    settings = _CallableSettings.parse(sizes | ranges | {"step_time": step_time})
    # No level is ramped here, but a station's limits include 0.
    station_limits = Limits(output=(min(settings.limits[0], 0), max(settings.limits[1], 0)))
    context = BenchContext(station_limits, NeuronSettings(drive=settings.limits, slot_time=1.0), Clock())
    reservoir, station = _CallableReservoir(f"the reservoir {name}", functions, context), Station(context)
    reservoir.identity = name
    station.add_instrument("reservoir", reservoir)
    station.configure_idle_instruments()
    source, details = _CallableSource(station, reservoir, settings), {"reservoir": settings.to_dict()}
    device = Device(name, origin, KeySource(seed), state_source=source, details=details)
    return attach_callable_station(device, station, origin, controls, emergency_stop)
