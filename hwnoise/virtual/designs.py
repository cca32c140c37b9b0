"""The virtual benches of one element. Their parameters are illustrative, not those of any real device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hwnoise.virtual.cell import CONDUCTANCE_RANGE, PulsedCell
from hwnoise.virtual.circuit import Circuit, SignalChain
from hwnoise.virtual.instruments.board import VirtualBoard
from hwnoise.virtual.instruments.keithley import VirtualKeithley
from hwnoise.virtual.instruments.keithley_2400 import Virtual2400
from hwnoise.virtual.instruments.keithley_2450 import Virtual2450
from hwnoise.virtual.instruments.keysight_3446x import Virtual34461, Virtual34465
from hwnoise.virtual.instruments.keysight_33500 import Virtual33500
from hwnoise.virtual.instruments.keysight_infiniivision import VirtualInfiniiVision
from hwnoise.virtual.instruments.rigol_ds1000z import VirtualDs1000z
from hwnoise.virtual.instruments.supplies import NOMINAL_LASER_POWER, VirtualBiasSupply, VirtualLaser
from hwnoise.virtual.instruments.thorlabs_pm100 import VirtualPm100
from hwnoise.virtual.server.session import StreamInstrument

type Table = dict[str, Any]
type ReadingRange = tuple[float, float]
type Instance = tuple[StreamInstrument, Table]
"""A virtual instrument, and the table that configures its driver in the bench file."""
type Factory = Callable[[Circuit, ReadingRange], Instance]
"""Creates an instance whose meter, if any, covers the reading range."""
type Constructor = Callable[[Circuit], StreamInstrument]


def _compute_full_scale(bounds: ReadingRange) -> float:
    return max(-bounds[0], bounds[1])


def _create_scope(constructor: Constructor, circuit: Circuit, bounds: ReadingRange, **table: Any) -> Instance:
    return constructor(circuit), table | {"range": list(bounds)}


def _create_meter(constructor: Constructor, circuit: Circuit, bounds: ReadingRange, **table: Any) -> Instance:
    return constructor(circuit), table | {"range": _compute_full_scale(bounds)}


def _create_smu(cls: type[VirtualKeithley], circuit: Circuit, bounds: ReadingRange, **table: Any) -> Instance:
    current_range = min(_compute_full_scale(bounds), 1e-3)
    return cls(circuit, PulsedCell(circuit)), table | {"current_range": current_range}


def _create_generator(circuit: Circuit, bounds: ReadingRange) -> Instance:
    return Virtual33500(circuit), {"driver": "keysight_33500", "gate_level": 3.3}


def _create_board(circuit: Circuit, bounds: ReadingRange) -> Instance:
    return VirtualBoard(circuit, bounds), {"driver": "board", "adc_range": list(bounds)}


def _build_control_table(instrument: str, header: str, unit: str, limits: list[float], value: float) -> Table:
    commands = {"set": f"{header} {{value}}", "get": f"{header}?", "on": "OUTP ON", "off": "OUTP OFF"}
    ramp = {"ramp_step": (limits[1] - limits[0]) / 10, "ramp_wait": 0.002}
    return {
        "instrument": instrument,
        **commands,
        "unit": unit,
        "limits": limits,
        "safe": 0.0,
        "value": value,
    } | ramp


@dataclass(frozen=True)
class Design:
    """A bench of served instruments. Register it in `hwnoise.virtual.registry`."""

    neuron: Table
    chain: Table
    tables: dict[str, Table]
    """The tables of the bench file, except the instrument tables."""
    roles: dict[str, dict[str, Factory]]
    """The selectable instruments of each role, by name. The first is the default."""
    neuron_overrides: dict[str, Table] = field(default_factory=dict)
    """Overrides of the `neurons` table, by instrument name."""
    chain_type: type[SignalChain] = SignalChain
    """The fields of a subclass become further settings of the bench."""
    circuit_type: type[Circuit] = Circuit
    """A subclass replaces the element, and receives an instance of `chain_type`."""
    control_instruments: dict[str, Constructor] = field(default_factory=dict)
    """The instrument behind each entry of the `instruments` table."""


OPTICAL = Design(
    neuron={"transfer": "mach_zehnder", "bias": 1.0, "d_a": 1e-4, "d_m": 1e-3},
    chain={
        "delay": 2.3e-6,
        "jitter": 5e-9,
        "bandwidth": 1.2e6,
        "d_floor": 6e-6,
        "d_drift": 1e-6,
        "dark": 0.02,
    },
    tables={
        "limits": {"output": [-2.0, 2.0]},
        "neurons": {
            "drive": [-1.75, 1.75],
            "response": [0.0, 0.8],
            "slot_time": 1e-6,
            "step_time": 0.05,
            "dark": True,
        },
        "synapses": {"cell": "transmission"},
        "instruments": {
            "bias_supply": {"driver": "scpi", "model": "Bias supply"},
            "laser": {"driver": "scpi", "model": "Laser driver"},
        },
        "controls": {
            "bias_voltage": _build_control_table("bias_supply", "VOLT", "V", [-5.0, 5.0], 0.0),
            "laser_power": _build_control_table(
                "laser", "POW", "W", [0.0, NOMINAL_LASER_POWER], NOMINAL_LASER_POWER
            ),
        },
    },
    control_instruments={"bias_supply": VirtualBiasSupply, "laser": VirtualLaser},
    roles={
        "source": {"keysight_33500": _create_generator},
        "meter": {
            "keysight_infiniivision": partial(
                _create_scope, VirtualInfiniiVision, driver="keysight_infiniivision", memory=1_000_000
            ),
            "rigol_ds1000z": partial(_create_scope, VirtualDs1000z, driver="rigol_ds1000z"),
            "keysight_34461a": partial(_create_meter, Virtual34461, driver="keysight_3446x"),
            "keysight_34465a": partial(
                _create_meter, Virtual34465, driver="keysight_3446x", triggered=True, nplc=0.002
            ),
            "thorlabs_pm100": partial(_create_meter, VirtualPm100, driver="thorlabs_pm100", wavelength=850.0),
        },
    },
    neuron_overrides={
        "keysight_34461a": {"slot_time": 2e-3},
        "keysight_34465a": {"slot_time": 4e-4},
        "thorlabs_pm100": {"slot_time": 1e-2, "response": [0.0, 8e-4]},
    },
)

MEMRISTOR = Design(
    neuron={"transfer": "sinh", "alpha": 1.0, "gain": 1 / math.sinh(1.0), "d_a": 1e-4, "d_m": 1e-3},
    chain={"delay": 5e-5, "bandwidth": 700.0, "d_floor": 3e-6, "d_drift": 1e-6, "dark": 0.002},
    tables={
        "limits": {"output": [-1.6, 2.0], "compliance": 1e-3},
        "neurons": {
            "drive": [-0.4, 0.4],
            "response": [0.0, 5e-5],
            "slot_time": 1e-3,
            "step_time": 0.02,
            "dark": True,
        },
        "synapses": {
            "cell": "memristor",
            "terminals": "rear",
            "conductance": list(CONDUCTANCE_RANGE),
            "read_voltage": 0.2,
            "reset_voltage": -1.5,
            "set_voltage": [0.7, 1.9],
        },
    },
    roles={
        "source": {
            "keithley_2450": partial(_create_smu, Virtual2450, driver="keithley_2450"),
            "keithley_2400": partial(_create_smu, Virtual2400, driver="keithley_2400"),
        }
    },
    neuron_overrides={"keithley_2400": {"dark": False}},
)

SERIAL = Design(
    neuron={"transfer": "tanh", "alpha": 1.2, "d_a": 1e-4, "d_m": 1e-3},
    chain={"delay": 2e-5, "bandwidth": 1800.0, "d_floor": 3e-6, "d_drift": 1e-6, "dark": 0.005},
    tables={
        "limits": {"output": [0.0, 5.0]},
        "neurons": {
            "drive": [0.5, 4.5],
            "response": [2.5, 4.5],
            "slot_time": 5e-4,
            "step_time": 0.1,
            "dark": True,
        },
        "synapses": {"cell": "transmission", "capacity": 20_000},
    },
    roles={"source": {"board": _create_board}},
)
