"""A parallel bench from two Python functions."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Unpack

from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.builder import attach_callable_station, parse_limits
from hwnoise.drivers.callable_instrument import CallableInstrument
from hwnoise.drivers.controls.callables import validate_functions
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.options import ChannelOptions
from hwnoise.drivers.parallel.kind import ChannelBench
from hwnoise.drivers.parallel.roles import ChannelSettings, FrameInstrument
from hwnoise.drivers.parallel.station import SOURCE_NAME, FrameStation
from hwnoise.drivers.roles import BenchContext, Clock


class _CallableFrames(CallableInstrument, FrameInstrument):
    configure_is_safe = False

    def _send_frame(self, levels: Array) -> None:
        self.call_function("write_frame", levels)

    def read_frame(self) -> Any:
        return self.call_function("read_frame")

    def _send_switch(self, on: bool) -> None:
        if "switch" in self.settings:
            self.call_function("switch", on)


def build_callable_station(
    name: str, functions: Mapping[str, Callable[..., Any]], context: BenchContext, units: tuple[str, str]
) -> FrameStation:
    """Return the station of write_frame, read_frame and an optional switch. Nothing is sent."""
    context.limits.check_levels("drive", *context.timing.drive)
    if context.timing.dark and "switch" not in functions:
        raise InputError("dark=True needs a switch function that turns the light off.")
    instrument = _CallableFrames(f"the bench {name}", functions, context)
    instrument.identity = name
    instrument.source_unit, instrument.meter_unit = units
    station = FrameStation(instrument)
    station.add_instrument(SOURCE_NAME, instrument, "source")
    return station


@expand_keywords(ChannelSettings)
def bench_from_arrays(
    write_frame: Callable[[Array], object],
    read_frame: Callable[[], ArrayLike | None],
    *,
    channel_count: int,
    limits: tuple[float, float],
    switch: Callable[[bool], object] | None = None,
    name: str = "arrays",
    units: tuple[str, str] = ("V", "V"),
    origin: Literal["bench", "virtual bench"] = "bench",
    ramp_step: float | None = None,
    ramp_wait: float = 0.01,
    synapses: Mapping[str, Any] | None = None,
    controls: Mapping[str, RampedControl] | None = None,
    emergency_stop: Callable[[], object] | None = None,
    seed: int | None = None,
    **channels: Unpack[ChannelOptions],
) -> Device:
    """Make a bench of parallel channels from your own functions, which write and read whole frames.

    For each frame, the bench calls `write_frame(levels)` and then `read_frame()`.

    Parameters
    ----------
    write_frame : callable
        A function that sets one level per channel, in the source's unit.
    read_frame : callable
        A function that returns one reading per channel from a new frame, or None if the frame was dropped.
    channel_count : int
        The number of channels, at most 32,768. A network of n neurons uses the first n channels, with the
        others at rest.
    limits : (float, float)
        The lowest and the highest level that may be sent, in the source's unit.
    switch : callable, optional
        `switch(on)` switches the light on and off. Without it, the levels are only ramped to zero.
    name : str, default "arrays"
        The name of the device in results and run files.
    units : (str, str), default ("V", "V")
        The units of a level and of a reading.
    origin : {"bench", "virtual bench"}, default "bench"
        The label of every result. Pass "virtual bench" if the readings are simulated.
    ramp_step : float, optional
        The maximum step of a ramp, in the unit of the levels. The default is 1/20 of the span of `limits`.
    ramp_wait : float, default 0.01
        The pause after each step of a ramp, in seconds.
    synapses : mapping, optional
        The entries of a bench file's [synapses] table, to store weights as transmissions of the channels.
    controls : mapping of str to RampedControl, optional
        Operating parameters by name, such as a laser's power, from `build_callable_control`,
        `build_qcodes_control` or `build_pymeasure_control`.
    emergency_stop : callable, optional
        A function that the guard process calls if this process dies with an output on. It is pickled, so it
        must open a separate connection.
    seed : int, optional
        The seed of the experiments' random inputs. By default one is drawn and logged.
    **channels
        The keywords `drive`, `slot_time`, `step_time`, `settle`, `dark`, `dark_wait`, `discard_frames`,
        `detect_stale_frames`, `response`, `frame_shape` and `reading_range`. `help(bench_from_arrays)`
        describes each.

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
    >>> frames = []
    >>> settings = {"limits": (0, 2), "drive": (0, 2), "slot_time": 1e-3, "origin": "virtual bench"}
    >>> bench = hw.bench_from_arrays(frames.append, lambda: frames[-1] / 2, channel_count=3, **settings)
    >>> with bench:
    ...     bench.neurons.respond([-1, 0, 1])
    array([0. , 0.5, 1. ])
    """
    functions = validate_functions({"write_frame": write_frame, "read_frame": read_frame}, {"switch": switch})
    timing = ChannelSettings.parse({**channels, "channel_count": channel_count})
    kind = ChannelBench.parse({"channels": timing, "synapses": synapses and dict(synapses)})
    context = BenchContext(parse_limits(limits, ramp_step, ramp_wait), timing, Clock())
    station = build_callable_station(name, functions, context, units)
    device = kind.build_device(name, station, KeySource(seed))
    return attach_callable_station(device, station, origin, controls, emergency_stop)
