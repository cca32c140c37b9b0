"""`sim:crossbar`: a virtual array, source-measure unit and switch matrix, through the real drivers."""

import atexit
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from hwnoise.core.errors import InputError, RunFileError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.arrays.journal import Journal
from hwnoise.drivers.arrays.kind import ArrayBench
from hwnoise.drivers.arrays.logged_crossbar import LoggedCrossbar
from hwnoise.drivers.arrays.settings import ArraySettings
from hwnoise.drivers.bench.builder import open_bench
from hwnoise.drivers.bench_file import FORMAT_VERSION
from hwnoise.virtual.array_circuit import (
    GUARD_BUS,
    HI_BUS,
    LO_BUS,
    READ_VOLTS,
    ArrayCircuit,
    ArrayPhysics,
    get_channel,
)
from hwnoise.virtual.circuit import SignalChain
from hwnoise.virtual.instruments.keithley_2400 import Virtual2400
from hwnoise.virtual.instruments.keithley_2450 import Virtual2450
from hwnoise.virtual.instruments.switch_matrix import VirtualMatrix
from hwnoise.virtual.server.loopback import Server

type Table = dict[str, Any]

_SOURCES = {"keithley_2450": Virtual2450, "keithley_2400": Virtual2400}
_PHYSICS_SETTINGS = [
    *(name for name in ArrayPhysics.model_fields if name not in SignalChain.model_fields),
    "adc_bits",
]
_BENCH_SETTINGS = [
    name for name in ArraySettings.model_fields if name not in (*ArrayBench.fixed_settings, "terminals")
]
_STATE_NAMES = ("levels", "reset_counts")


@dataclass(frozen=True)
class VirtualArray:
    """Running virtual instruments, and the contents of a bench file with their addresses."""

    circuit: ArrayCircuit
    matrix: VirtualMatrix
    file: Table


def _build_array_table(physics: ArrayPhysics) -> Table:
    outputs, inputs = range(physics.shape[0]), range(physics.shape[0], sum(physics.shape))
    groups = {"output_channels": (HI_BUS, outputs), "input_channels": (LO_BUS, inputs)}
    if not physics.selectors:
        groups |= {"output_guard_channels": (GUARD_BUS, outputs), "input_guard_channels": (GUARD_BUS, inputs)}
    return {
        **{name: [get_channel(bus, line) for line in lines] for name, (bus, lines) in groups.items()},
        "conductance": [physics.off_level * physics.max_conductance, physics.max_conductance],
        "read_voltage": READ_VOLTS,
        "reset_voltage": -1.5,
        "set_voltage": [0.7, 1.9],
        "slot_time": 1e-3,
    }


@contextlib.contextmanager
def serve_array(name: str, keys: KeySource, settings: Table) -> Iterator[VirtualArray]:
    """Serve the array's instruments on loopback ports until the context exits."""
    valid_names = [*_PHYSICS_SETTINGS, "source", *_BENCH_SETTINGS]
    if unknown_names := [setting for setting in settings if setting not in valid_names]:
        raise build_unknown_name_error(f"setting of {name}", unknown_names[0], valid_names)
    if (source_name := str(settings.get("source", "keithley_2450"))) not in _SOURCES:
        raise build_unknown_name_error(f"source of {name}", source_name, _SOURCES)
    physics = ArrayPhysics.parse({key: settings[key] for key in _PHYSICS_SETTINGS if key in settings})
    if physics.stuck_off + physics.stuck_on > 1:
        raise InputError(f"stuck_off={physics.stuck_off} and stuck_on={physics.stuck_on} sum to more than 1.")
    circuit, line_count = ArrayCircuit(physics, keys.seed), sum(physics.shape)
    channels = [get_channel(bus, line) for bus in (HI_BUS, LO_BUS, GUARD_BUS) for line in range(line_count)]
    matrix = VirtualMatrix(circuit, channels, circuit.closed_channels)
    array = _build_array_table(physics) | {key: settings[key] for key in _BENCH_SETTINGS if key in settings}
    cell_count = physics.shape[1] if array.get("readout") == "line" else 1
    compliance = max(10, cell_count) * physics.max_conductance
    with Server({"source": _SOURCES[source_name](circuit), "matrix": matrix}) as server:
        addresses = {role: {"address": endpoint.resource} for role, endpoint in server.endpoints.items()}
        file = {
            "format": "hwnoise-bench",
            "version": FORMAT_VERSION,
            "limits": {"output": [-1.6, 2.0], "compliance": compliance},
            "source": {"driver": source_name, "current_range": cell_count * physics.max_conductance}
            | addresses["source"],
            "instruments": {"matrix": {"driver": "scpi_matrix", "model": "34980A"} | addresses["matrix"]},
            "array": array,
        }
        yield VirtualArray(circuit, matrix, file)


@contextlib.contextmanager
def _persist_cells(circuit: ArrayCircuit, journal: Journal) -> Iterator[None]:
    """Keep the cells' state with an interrupted run, as a real array does while no program runs."""
    if not circuit.pulse_counts.any():
        for operation in journal.iterate_operations("virtual cells"):
            for name in _STATE_NAMES:
                getattr(circuit, name)[:] = operation.arrays[name]
    try:
        yield
    except BaseException:
        with contextlib.suppress(RunFileError):
            journal.append_entry("virtual cells", 0, {name: getattr(circuit, name) for name in _STATE_NAMES})
        raise


def connect_array(name: str, bench: VirtualArray, keys: KeySource) -> Device:
    """Open an array that this process serves. The device uses virtual time."""
    device = open_bench(name, bench.file, keys, {}, bench.circuit.clock)
    assert isinstance(device.crossbar, LoggedCrossbar)
    device.crossbar.station.on_key = bench.circuit.reseed_noise
    device.crossbar.session_hooks.append(partial(_persist_cells, bench.circuit))
    device.details["virtual"] = bench.circuit.chain.model_dump(mode="json", include=set(_PHYSICS_SETTINGS))
    return device


def open_virtual_crossbar(name: str, keys: KeySource, settings: Table) -> Device:
    """Serve the array and open it. Closing the device stops the server."""
    with contextlib.ExitStack() as stack:
        device = connect_array(name, stack.enter_context(serve_array(name, keys, settings)), keys)
        stack.enter_context(device.cleanup)
        # This keeps an unclosed device alive: garbage-collecting it in the server thread would deadlock.
        atexit.register(device.close)
        stack.callback(atexit.unregister, device.close)
        device.cleanup = stack.pop_all()
    return device
