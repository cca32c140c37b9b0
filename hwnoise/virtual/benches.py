"""Virtual benches: simulated instruments on loopback ports, accessed through the real drivers."""

import atexit
import contextlib
import copy
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.drivers.bench.builder import open_bench
from hwnoise.drivers.bench.parser import parse_bench, parse_kind
from hwnoise.drivers.bench.station_controls import get_station
from hwnoise.drivers.bench_file import FORMAT_VERSION
from hwnoise.emulator.neurons.neurons import EmulatedNeurons
from hwnoise.physics.white_noise import compute_noise_variance
from hwnoise.virtual.circuit import Circuit, SignalChain
from hwnoise.virtual.designs import Design, ReadingRange, Table
from hwnoise.virtual.registry import VIRTUAL_BENCHES
from hwnoise.virtual.server.loopback import TRANSPORTS, Endpoint, Server

_NEURON_SETTINGS = (
    *("transfer", "gain", "bias", "alpha", "v_pi", "extinction", "table_drive", "table_response"),
    *("d_a", "d_s", "d_m", "d_a_common", "d_m_common", "d_drive"),
)
"""The `NeuronModel` fields that apply to a virtual element. The signal chain models the other effects."""
_LONG_MARKER_VARIANCE = 0.02
"""The total noise variance above which a bench needs a longer alignment marker."""
_FIXED_SETTINGS = ("drive", "response", "dark", "terminals")
"""Bench file settings that the wiring of a virtual bench determines."""


@dataclass(frozen=True)
class VirtualBench:
    """Running virtual instruments, and the contents of a bench file with their addresses."""

    circuit: Circuit
    endpoints: dict[str, Endpoint]
    file: Table
    physics: Table
    control_endpoints: dict[str, Endpoint]
    """The instruments of the file's `instruments` table, such as those behind the controls, by name."""


@dataclass(frozen=True)
class BenchServer:
    """A virtual bench that builds a custom circuit, instruments and bench file."""

    serve: Callable[[str, KeySource, Table], contextlib.AbstractContextManager[VirtualBench]]


def _compute_meter_range(model: NeuronModel, chain: SignalChain, keys: KeySource) -> ReadingRange:
    """Return the normalised range of the output and the dark level, with a 7-sigma noise margin."""
    outputs = EmulatedNeurons(model, keys).compute_noise_free_output(np.linspace(-1, 1, 101))
    additive_variance = model.d_a + model.d_a_common + model.d_drive + chain.d_floor + chain.d_drift
    variance = compute_noise_variance(outputs, additive_variance, model.d_s, model.d_m + model.d_m_common)
    margin = 7 * np.sqrt(variance) + 0.05 * np.ptp(outputs) + 0.01
    low, high = min((outputs - margin).min(), -margin.min()), max((outputs + margin).max(), margin.min())
    return math.floor((low + chain.dark) * 20) / 20, math.ceil((high + chain.dark) * 20) / 20


def _select_settings(settings: Table, names: Iterable[str]) -> Table:
    return {name: settings[name] for name in names if name in settings}


def _build_bench_file(name: str, design: Design, settings: Table) -> tuple[Table, dict[str, str]]:
    """Return the bench file without its instrument tables, and the instrument name of each role."""
    file: Table = {"format": "hwnoise-bench", "version": FORMAT_VERSION, **copy.deepcopy(design.tables)}
    overridable_settings, controls = parse_kind(file).list_overridable_settings(), file.get("controls", {})
    table_names = {key: table for key, table in overridable_settings.items() if key not in _FIXED_SETTINGS}
    valid_names = [
        *_NEURON_SETTINGS,
        *design.chain_type.model_fields,
        "adc_range",
        "transport",
        *design.roles,
        *table_names,
        *controls,
    ]
    if unknown_names := [setting for setting in settings if setting not in valid_names]:
        raise build_unknown_name_error(f"setting of {name}", unknown_names[0], valid_names)
    instrument_names = {}
    for role, factories in design.roles.items():
        instrument_names[role] = instrument_name = str(settings.get(role, next(iter(factories))))
        if instrument_name not in factories:
            raise build_unknown_name_error(f"{role} of {name}", instrument_name, factories)
        file["neurons"] |= design.neuron_overrides.get(instrument_name, {})
    for setting, value in _select_settings(settings, table_names).items():
        file[table_names[setting]][setting] = value
    for control_name, value in _select_settings(settings, controls).items():
        controls[control_name]["value"] = value
    for table in set(table_names.values()):
        file[table] = {setting: value for setting, value in file[table].items() if value is not None}
    return file, instrument_names


def _build_neuron_model(design: Design, settings: Table) -> NeuronModel:
    """Apply `settings` to the design's neuron. Another `transfer` discards the design's curve parameters."""
    is_default_curve = settings.get("transfer", design.neuron["transfer"]) == design.neuron["transfer"]
    defaults = design.neuron if is_default_curve else _select_settings(design.neuron, ("d_a", "d_m"))
    model = NeuronModel.parse(defaults | _select_settings(settings, _NEURON_SETTINGS))
    if model.transfer == "memristor":
        raise InputError(
            "transfer=memristor is stateful, but a virtual element has no memory; "
            "use transfer=sinh, or the memristive preset."
        )
    return model


def _load_definition(name: str) -> Design | BenchServer | Callable[[str, KeySource, Table], Device]:
    if name not in VIRTUAL_BENCHES:
        raise build_unknown_name_error("virtual bench", name, VIRTUAL_BENCHES)
    return pkgutil.resolve_name(VIRTUAL_BENCHES[name])  # type: ignore[no-any-return]


@contextlib.contextmanager
def serve(name: str, keys: KeySource, settings: Table) -> Iterator[VirtualBench]:
    """Serve the instruments of the virtual bench `name` on loopback ports until the context exits."""
    if isinstance(design := _load_definition(name), BenchServer):
        with design.serve(name, keys, settings) as bench:
            yield bench
        return
    if not isinstance(design, Design):
        raise InputError(f"{name} has no instruments to serve; open it as a device.")
    file, instrument_names = _build_bench_file(name, design, settings)
    transport = str(settings.get("transport", "socket"))
    model = _build_neuron_model(design, settings)
    chain = design.chain_type.parse(design.chain | _select_settings(settings, design.chain_type.model_fields))
    (low, high), (zero, one) = file["neurons"]["drive"], file["neurons"]["response"]
    drive_scale = Scale(gain=(high - low) / 2, offset=(high + low) / 2)
    response_scale = Scale(gain=one - zero, offset=zero)
    adc_range = NeuronModel.parse(_select_settings(settings, ["adc_range"])).adc_range
    minimum, maximum = adc_range or _compute_meter_range(model, chain, keys)
    reading_range = zero + response_scale.gain * minimum, zero + response_scale.gain * maximum
    if model.d_a + model.d_s + model.d_m + model.d_drive + chain.d_floor > _LONG_MARKER_VARIANCE:
        file["neurons"].setdefault("marker_slots", 256)
    circuit = design.circuit_type(model, chain, drive_scale, response_scale, keys)
    instruments = {}
    for role, instrument_name in instrument_names.items():
        instruments[role], file[role] = design.roles[role][instrument_name](circuit, reading_range)
    instruments |= {key: create(circuit) for key, create in design.control_instruments.items()}
    with Server(instruments) as server:
        for key, endpoint in server.endpoints.items():
            table = file[key] if key in design.roles else file["instruments"][key]
            is_board = table["driver"] == "board"
            if transport not in (transports := ["socket"] if is_board else list(TRANSPORTS)):
                raise build_unknown_name_error(f"transport of {name}", transport, transports)
            table["address"] = endpoint.url if is_board else endpoint.get_resource(transport)
        parse_bench(name, file, {})
        physics = {"neuron": model.to_dict(), "chain": chain.model_dump(mode="json")}
        endpoints = _select_settings(server.endpoints, design.roles)
        control_endpoints = _select_settings(server.endpoints, design.control_instruments)
        yield VirtualBench(circuit, endpoints, file, physics, control_endpoints)


def connect_bench(name: str, bench: VirtualBench, keys: KeySource) -> Device:
    """Open a bench that this process serves. The device uses virtual time, and `keys` determine its noise."""
    device = open_bench(name, bench.file, keys, {}, bench.circuit.clock)
    get_station(device).on_key = bench.circuit.reseed_noise
    device.details["virtual"] = bench.physics
    return device


def open_virtual_bench(name: str, keys: KeySource, settings: Table) -> Device:
    """Serve the virtual bench `name` and open it. Closing the device stops the server."""
    if not isinstance(definition := _load_definition(name), Design | BenchServer):
        return definition(name, keys, settings)
    with contextlib.ExitStack() as stack:
        device = connect_bench(name, stack.enter_context(serve(name, keys, settings)), keys)
        stack.enter_context(device.cleanup)
        # This keeps an unclosed device alive: garbage-collecting it in the server thread would deadlock.
        atexit.register(device.close)
        stack.callback(atexit.unregister, device.close)
        device.cleanup = stack.pop_all()
    return device
