"""Connects a bench's instruments, and ties its `Device` to shutdown, signal handlers and the guard."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from hwnoise.core.error_location import prefix_errors
from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.parser import BenchSpec, Table, parse_bench
from hwnoise.drivers.bench.recovery import build_emergency_task, build_shutdown_task, list_address_keys
from hwnoise.drivers.bench.safety import register_shutdown
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.bench.station_controls import StationControls
from hwnoise.drivers.bench_file import Limits
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.guard.client import Guard
from hwnoise.drivers.guard.ownership import Claim
from hwnoise.drivers.roles import BenchContext, Clock

_OPTIONAL_PARTS = ("neurons", "synapses", "state_source")


def _connect_instruments(spec: BenchSpec, clock: Clock, stack: contextlib.ExitStack) -> Station:
    context = BenchContext(spec.limits, spec.kind.get_timing(spec.limits), clock)
    instruments = {
        name: stack.enter_context(contextlib.closing(spec.connect_instrument(name, context)))
        for name in spec.instruments
    }
    station = spec.kind.create_station(context, instruments)
    for name, instrument in instruments.items():
        station.add_instrument(name, instrument, spec.instruments[name].role)
    for name, settings in spec.controls.items():
        host = settings.instrument
        station.add_control(name, spec.create_control(name, instruments[host]), host)
    return station


@contextlib.contextmanager
def connect_station(name: str, content: Table, overrides: Table) -> Iterator[tuple[BenchSpec, Station]]:
    """Connect, identify and configure the file's instruments. No output changes on entry or on exit."""
    spec = parse_bench(name, content, overrides)
    Claim().wait_for_guards(list_address_keys(spec))
    with contextlib.ExitStack() as stack:
        station = _connect_instruments(spec, Clock(), stack)
        station.configure_idle_instruments()
        yield spec, station


def attach_station(device: Device, station: Station, stack: contextlib.ExitStack) -> Device:
    """Give `device` the station's controls, description and shutdown, and the connections in `stack`.

    Its outputs are switched off when a run fails, it is closed or garbage-collected, or the program exits.
    """
    device.origin, device.details = station.origin, station.describe_setup() | device.details
    device.controls = StationControls(station)
    device.prepare, device.guard = station.prepare_run, station.shut_down_on_error
    device.cleanup.enter_context(stack.pop_all())
    device.cleanup.enter_context(register_shutdown(station))
    device.cleanup.callback(station.close)
    # Every object that can drive the bench references one of these parts, and may outlive the device.
    parts = [device.controls, device.crossbar]
    parts += [getattr(device, name) for name in _OPTIONAL_PARTS if getattr(device, f"has_{name}")]
    live_ids, close = {id(part) for part in parts if part is not None}, device.cleanup.close

    def release_part(part_id: int) -> None:
        live_ids.discard(part_id)
        if not live_ids:
            close()

    for part in parts:
        if part is not None:
            weakref.finalize(part, release_part, id(part))
    return device


def parse_limits(limits: tuple[float, float], ramp_step: float | None, ramp_wait: float) -> Limits:
    """Validate the arguments of these names of a bench of callables."""
    with prefix_errors("limits"):
        return Limits.parse({"output": limits, "ramp_step": ramp_step, "ramp_wait": ramp_wait})


def attach_callable_station(
    device: Device,
    station: Station,
    origin: Literal["bench", "virtual bench"],
    controls: Mapping[str, RampedControl] | None,
    emergency_stop: Callable[[], object] | None,
) -> Device:
    """Complete a bench of callables, with the arguments of these names of `bench_from_callables`."""
    if origin not in ("bench", "virtual bench"):
        raise InputError(f"origin must be 'bench' or 'virtual bench', not {origin!r}.")
    if not isinstance(controls, Mapping | None):
        raise InputError(f"controls must map names to controls, not {controls!r}.")
    station.origin = origin
    for name, control in (controls or {}).items():
        station.add_control(name, control)
    with contextlib.ExitStack() as stack:
        if emergency_stop is not None:
            keys, task = build_emergency_task(device.name, emergency_stop)
            _start_guard(station, stack.enter_context(Claim()), keys, task, stack)
        return attach_station(device, station, stack)


def _start_guard(
    station: Station, claim: Claim, keys: list[str], task: bytes, stack: contextlib.ExitStack
) -> None:
    guard = stack.enter_context(contextlib.closing(Guard(claim.token, task)))
    claim.take_instruments(keys, guard.pid)
    station.on_outputs_changed, station.wait_for_guard = guard.report_outputs, guard.wait_until_ready


def open_bench(
    name: str, content: Table, keys: KeySource, overrides: Table, clock: Clock | None = None
) -> Device:
    """Open a bench file. With a virtual `clock`, its instruments end with this process and need no guard."""
    spec, clock = parse_bench(name, content, overrides), clock or Clock()
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(Claim())
        if not clock.is_virtual:
            claim.take_instruments(list_address_keys(spec))
        station = _connect_instruments(spec, clock, stack)
        if spec.has_guard and not clock.is_virtual:
            instrument_keys, task = build_shutdown_task(name, content, overrides, spec, station)
            _start_guard(station, claim, instrument_keys, task, stack)
        station.configure_idle_instruments()
        station.on_outputs_changed(station.list_active_outputs())
        return attach_station(spec.kind.build_device(name, station, keys), station, stack)
