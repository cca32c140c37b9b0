"""`sim:delay_loop` and `sim:electrodes`. Their parameters are illustrative, not those of any real device."""

import contextlib
from collections.abc import Iterator

from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.keys import KeySource
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.drivers.bench.parser import parse_bench
from hwnoise.drivers.bench_file import FORMAT_VERSION, NeuronSettings
from hwnoise.drivers.reservoirs.settings import ElectrodeSettings, LoopSettings
from hwnoise.virtual.benches import BenchServer, VirtualBench
from hwnoise.virtual.circuit import Circuit
from hwnoise.virtual.designs import OPTICAL, Instance, Table
from hwnoise.virtual.electrode_circuit import ChannelGroup, ElectrodeChain, ElectrodeCircuit
from hwnoise.virtual.instruments.keysight_33500 import Virtual33500
from hwnoise.virtual.instruments.keysight_infiniivision import VirtualInfiniiVision
from hwnoise.virtual.instruments.scanner import VirtualScanner
from hwnoise.virtual.loop_circuit import LoopChain, LoopCircuit
from hwnoise.virtual.server.loopback import TRANSPORTS, Server

_LOOP_NEURON = {"bias": 1.8, "d_a": 2e-7, "d_m": 2e-6}
_LOOP_NEURON_SETTINGS = ("gain", "bias", "v_pi", "extinction", "d_a", "d_s", "d_m", "d_drive")
_LOOP_CHAIN = {"delay": 2.3e-6, "jitter": 5e-9, "bandwidth": 8e5, "d_floor": 1e-6, "dark": 0.02}
_LOOP_TABLE = {"drive": [-0.5, 0.5], "response": [0.0, 0.8], "slot_time": 1e-6, "washout": 100}
_LOOP_METERS = ("keysight_infiniivision", "rigol_ds1000z")
_ELECTRODE_CHAIN = {"delay": 2e-5, "d_floor": 1e-6}
_ELECTRODE_TABLE = {"drive": [0.5, 2.5], "response": [0.0, 2.5], "slot_time": 1e-3, "washout": 100}
_ELECTRODE_METERS = ("keysight_infiniivision", "scanner")
_SCOPE_CHANNELS = 4
_TABLE_SETTINGS = (
    "slot_time",
    "washout",
    "overlap",
    "settle",
    "samples_per_slot",
    "max_delay",
    "marker_slots",
)


def _split_settings(name: str, settings: Table, *groups: tuple[str, ...]) -> list[Table]:
    """Return the settings of each group of names, or raise `InputError` if one is in no group."""
    valid_names = [setting for group in groups for setting in group]
    if unknown_names := [setting for setting in settings if setting not in valid_names]:
        raise build_unknown_name_error(f"setting of {name}", unknown_names[0], valid_names)
    return [{setting: settings[setting] for setting in group if setting in settings} for group in groups]


def _select_meter(name: str, options: Table, valid_names: tuple[str, ...]) -> str:
    if (meter := str(options.get("meter", valid_names[0]))) not in valid_names:
        raise build_unknown_name_error(f"meter of {name}", meter, valid_names)
    return meter


def _build_scales(timing: NeuronSettings) -> tuple[Scale, Scale]:
    (low, high), (zero, one) = timing.drive, timing.response
    return Scale(gain=(high - low) / 2, offset=timing.rest_level), Scale(gain=one - zero, offset=zero)


def _compute_reading_range(options: Table, default: tuple[float, float], scale: Scale) -> tuple[float, float]:
    low, high = NeuronModel.parse({"adc_range": options.get("adc_range")}).adc_range or default
    return scale.offset + scale.gain * low, scale.offset + scale.gain * high


@contextlib.contextmanager
def _serve_instruments(
    name: str, circuit: Circuit, meters: dict[str, Instance], tables: Table, options: Table, physics: Table
) -> Iterator[VirtualBench]:
    if (transport := str(options.get("transport", "socket"))) not in TRANSPORTS:
        raise build_unknown_name_error(f"transport of {name}", transport, TRANSPORTS)
    instances: dict[str, Instance] = {
        "source": (Virtual33500(circuit), {"driver": "keysight_33500"}),
        **meters,
    }
    with Server({key: instrument for key, (instrument, _) in instances.items()}) as server:
        file: Table = {"format": "hwnoise-bench", "version": FORMAT_VERSION, **tables, "instruments": {}}
        for key, (_, table) in instances.items():
            file["instruments"][key] = table | {"address": server.endpoints[key].get_resource(transport)}
        parse_bench(name, file, {})
        physics |= {"chain": circuit.chain.model_dump(mode="json")}
        yield VirtualBench(circuit, {}, file, physics, dict(server.endpoints))


def _serve_loop(
    name: str, keys: KeySource, settings: Table
) -> contextlib.AbstractContextManager[VirtualBench]:
    chain_names = tuple(field for field in LoopChain.model_fields if field != "line_frequency")
    table_names = (*_TABLE_SETTINGS, "node_count", "mask", "mask_seed")
    neuron, chain, table, options = _split_settings(
        name, settings, _LOOP_NEURON_SETTINGS, chain_names, table_names, ("meter", "adc_range", "transport")
    )
    timing = LoopSettings.parse(_LOOP_TABLE | table)
    model = NeuronModel.parse({"transfer": "mach_zehnder"} | _LOOP_NEURON | neuron)
    default_delay = {"delay_nodes": timing.build_model().node_count + 1}
    loop_chain, scales = LoopChain.parse(_LOOP_CHAIN | default_delay | chain), _build_scales(timing)
    circuit = LoopCircuit(model, loop_chain, *scales, keys, timing.slot_time)
    bounds = _compute_reading_range(options, circuit.compute_output_range(timing.build_model()), scales[1])
    meter = OPTICAL.roles["meter"][_select_meter(name, options, _LOOP_METERS)](circuit, bounds)
    tables = {"limits": {"output": [-1.0, 1.0]}, "delay_loop": timing.to_dict()}
    return _serve_instruments(name, circuit, {"meter": meter}, tables, options, {"neuron": model.to_dict()})


def _serve_electrodes(
    name: str, keys: KeySource, settings: Table
) -> contextlib.AbstractContextManager[VirtualBench]:
    unused_names = ("bandwidth", "jitter", "d_drift", "drift_time", "d_bias_drift", "bias_drift_time")
    chain_names = tuple(field for field in ElectrodeChain.model_fields if field not in unused_names)
    chain, table, options = _split_settings(
        name, settings, chain_names, _TABLE_SETTINGS, ("meter", "adc_range", "transport")
    )
    timing = ElectrodeSettings.parse(_ELECTRODE_TABLE | table)
    network, scales = ElectrodeChain.parse(_ELECTRODE_CHAIN | chain), _build_scales(timing)
    circuit = ElectrodeCircuit(network, *scales, keys)
    bounds = list(_compute_reading_range(options, (-0.02, 1.02), scales[1]))
    meters: dict[str, Instance] = {}
    if _select_meter(name, options, _ELECTRODE_METERS) == "scanner":
        template = {"driver": "scpi", "model": "Scanning multimeter", "read": "READ?", "range": bounds}
        meters["meter"] = VirtualScanner(circuit), template | {"channel_count": network.node_count}
    else:
        for first in range(0, network.node_count, _SCOPE_CHANNELS):
            channels = range(first, min(first + _SCOPE_CHANNELS, network.node_count))
            scope_table = {"driver": "keysight_infiniivision", "range": bounds}
            meters[f"scope_{len(meters) + 1}"] = (
                VirtualInfiniiVision(ChannelGroup(circuit, channels)),
                scope_table | {"extra_channels": list(range(2, len(channels) + 1))},
            )
    tables = {"limits": {"output": [0.0, 3.0]}, "electrodes": timing.to_dict() | {"meters": list(meters)}}
    return _serve_instruments(name, circuit, meters, tables, options, {})


DELAY_LOOP = BenchServer(_serve_loop)
ELECTRODES = BenchServer(_serve_electrodes)
