"""A bench from two Python functions, such as the properties of a PyMeasure or QCoDeS driver."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Unpack

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.builder import attach_callable_station, parse_limits
from hwnoise.drivers.bench.element_bench import ElementBench
from hwnoise.drivers.bench.element_station import ElementStation
from hwnoise.drivers.bench_file import MemristorSettings, NeuronSettings
from hwnoise.drivers.callable_instrument import CallableInstrument
from hwnoise.drivers.controls.callables import validate_functions
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.options import ElementOptions
from hwnoise.drivers.roles import BenchContext, Clock, Meter, Samples, Source


class _CallableElement(CallableInstrument, Source, Meter):
    configure_is_safe = False

    def __init__(self, name: str, functions: Mapping[str, Callable[..., Any]], context: BenchContext) -> None:
        super().__init__(f"the bench {name}", functions, context)
        self.identity, self._level, self._on = name, 0.0, False

    def is_on(self) -> bool:
        return self._on

    def abort_sweep(self) -> float:
        return self._level

    def _send_level(self, level: float) -> None:
        self._level = level
        self.call_function("set_level", level)

    def _send_output(self, on: bool) -> None:
        self._on |= on
        if "switch" in self.settings:
            self.call_function("switch", on)
        self._on = on

    def read_samples(self, count: int) -> Samples:
        return self.read_points(count, self._read_value, max(map(abs, self.context.timing.response)))

    def _read_value(self) -> float:
        reading = self.call_function("read")
        try:
            return float(reading)
        except TypeError, ValueError:
            raise self.build_error(f"returned {reading!r:.60} from read, expected one number") from None


@expand_keywords(NeuronSettings)
def bench_from_callables(
    set_level: Callable[[float], object],
    read: Callable[[], float],
    *,
    limits: tuple[float, float],
    switch: Callable[[bool], object] | None = None,
    name: str = "callables",
    units: tuple[str, str] = ("V", "V"),
    origin: Literal["bench", "virtual bench"] = "bench",
    ramp_step: float | None = None,
    ramp_wait: float = 0.01,
    synapses: Mapping[str, Any] | None = None,
    controls: Mapping[str, RampedControl] | None = None,
    emergency_stop: Callable[[], object] | None = None,
    seed: int | None = None,
    **neurons: Unpack[ElementOptions],
) -> Device:
    """Make a bench of one nonlinear element from your own functions, which set a level and read a meter.

    The element serves as every neuron in turn. For each of these time slots, the bench calls
    `set_level(level)` and then `read()`.

    Parameters
    ----------
    set_level : callable
        A function that sets the source to a level, in the source's unit.
    read : callable
        A function that returns one reading, in the meter's unit.
    limits : (float, float)
        The lowest and the highest level that may be sent, in the source's unit.
    switch : callable, optional
        `switch(on)` switches the output on and off. Without it, the output is only ramped to zero.
    name : str, default "callables"
        The name of the device in results and run files.
    units : (str, str), default ("V", "V")
        The units of the level and of the reading.
    origin : {"bench", "virtual bench"}, default "bench"
        The label of every result. Pass "virtual bench" if the readings are simulated.
    ramp_step : float, optional
        The maximum step of a ramp, in the unit of the levels. The default is 1/20 of the span of `limits`.
    ramp_wait : float, default 0.01
        The pause after each step of a ramp, in seconds.
    synapses : mapping, optional
        The entries of a bench file's [synapses] table, to store weights as transmissions of the element.
    controls : mapping of str to RampedControl, optional
        Operating parameters by name, such as a laser's power, from `build_callable_control`,
        `build_qcodes_control` or `build_pymeasure_control`.
    emergency_stop : callable, optional
        A function that the guard process calls if this process dies with an output on. It is pickled, so it
        must open a separate connection.
    seed : int, optional
        The seed of the experiments' random inputs. By default one is drawn and logged.
    **neurons
        The keywords `drive`, `slot_time`, `step_time`, `settle`, `dark`, `dark_wait`, `response`,
        `guard_slots`, `track`, `track_interval`, `track_dither` and `track_reads`.
        `help(bench_from_callables)` describes each.

    Returns
    -------
    Device
        The open bench. Close it, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If a setting is invalid, or `drive` exceeds `limits`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> levels = []
    >>> settings = {"limits": (0, 2), "drive": (0, 2), "slot_time": 1e-3, "origin": "virtual bench"}
    >>> with hw.bench_from_callables(levels.append, lambda: levels[-1] / 2, **settings) as bench:
    ...     bench.neurons.respond([-1, 0, 1])
    array([0. , 0.5, 1. ])
    """
    functions = validate_functions({"set_level": set_level, "read": read}, {"switch": switch})
    checked_limits = parse_limits(limits, ramp_step, ramp_wait)
    kind = ElementBench.parse({"neurons": neurons, "synapses": synapses and dict(synapses)})
    kind.check_limits(checked_limits)
    if isinstance(kind.synapses, MemristorSettings):
        raise InputError("Memristor synapses need a source-measure unit, named in a bench file.")
    if kind.neurons.dark and switch is None:
        raise InputError("dark=True needs a switch function that turns the source off.")
    instrument = _CallableElement(name, functions, BenchContext(checked_limits, kind.neurons, Clock()))
    instrument.source_unit, instrument.meter_unit = units
    station = ElementStation("source", instrument, instrument)
    station.add_instrument("source", instrument, "source")
    device = kind.build_device(name, station, KeySource(seed))
    return attach_callable_station(device, station, origin, controls, emergency_stop)
