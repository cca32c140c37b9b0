"""The base class of the virtual source-measure units.

The neuron element is on the front terminals, and a memristor cell on the rear terminals.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from hwnoise.core.types import Array
from hwnoise.virtual.cell import PulsedCell
from hwnoise.virtual.circuit import Burst, Circuit
from hwnoise.virtual.instruments.base import NOT_A_NUMBER, VirtualInstrument, register_command
from hwnoise.virtual.instruments.settings import BOOLEAN, Keyword, Number, Setting, declare_inert
from hwnoise.virtual.server.scpi_syntax import Argument, ScpiError

MAX_POINTS = 2500
SOURCE, SENSE = ":SOURce#", "[:SENSe#]"
CURRENT = f"{SENSE}:CURRent[:DC]"
VOLTAGE = f"{SENSE}:VOLTage[:DC]"
_VOLTS = Number(-210, 210)
_SENSE_FUNCTION = Keyword("CURRent[:DC] VOLTage[:DC] RESistance", quoted=True)
_CURRENT_RANGE = Number(steps=tuple(10.0**exponent for exponent in range(-6, 1)))
_STALE_ZERO_ERROR = 0.005
"""The offset, relative to the range, of a reading whose aperture has no zero reference. Illustrative."""
_LEVEL = "[:LEVel][:IMMediate][:AMPLitude]"


class VirtualKeithley(VirtualInstrument, ABC):
    overrange = 1.05
    """The maximum magnitude on a range, relative to its nominal value."""
    settings: ClassVar[dict[str, Setting]] = {
        "output": Setting(":OUTPut#[:STATe]", BOOLEAN, False),
        "terminals": Setting(":ROUTe:TERMinals", Keyword("FRONt REAR"), "FRON"),
        "function": Setting(f"{SOURCE}:FUNCtion[:MODE]", Keyword("VOLTage CURRent"), "VOLT", "CURR"),
        "level": Setting(f"{SOURCE}:VOLTage{_LEVEL}", _VOLTS, 0.0, 15.0),
        "current_level": Setting(f"{SOURCE}:CURRent{_LEVEL}", Number(-1.05, 1.05), 0.0, 1e-3),
        "source_range": Setting(f"{SOURCE}:VOLTage:RANGe", Number(steps=(0.2, 2, 20, 200)), 20.0),
        "source_auto": Setting(f"{SOURCE}:VOLTage:RANGe:AUTO", BOOLEAN, True),
        "sense": Setting(f"{SENSE}:FUNCtion[:ON]", _SENSE_FUNCTION, "CURR:DC", "VOLT:DC"),
        "range": Setting(f"{CURRENT}:RANGe[:UPPer]", _CURRENT_RANGE, 1e-4, disables="auto_range"),
        "auto_range": Setting(f"{CURRENT}:RANGe:AUTO", BOOLEAN, True),
        "nplc": Setting(f"{CURRENT}:NPLCycles", Number(0.01, 10), 1.0, 10.0),
        **declare_inert(Number(0.01, 10), 1.0, f"{VOLTAGE}:NPLCycles", f"{SENSE}:RESistance:NPLCycles"),
        **declare_inert(_VOLTS, 20.0, f"{VOLTAGE}:RANGe[:UPPer]"),
        **declare_inert(Number(-1.05, 1.05), 1e-4, f"{SOURCE}:CURRent:RANGe"),
        **declare_inert(Number(0, 2.1e8), 2e5, f"{SENSE}:RESistance:RANGe[:UPPer]"),
        **declare_inert(BOOLEAN, True, f"{VOLTAGE}:RANGe:AUTO", f"{SENSE}:RESistance:RANGe:AUTO"),
        **declare_inert(BOOLEAN, True, f"{SOURCE}:CURRent:RANGe:AUTO"),
    }
    # Sweeps complete immediately, so there is nothing to abort.
    constant_replies: ClassVar = {":ABORt": None}

    def __init__(self, circuit: Circuit, cell: PulsedCell | None = None, meter_only: bool = False) -> None:
        """A meter-only unit measures the circuit's detector while another source drives the circuit."""
        super().__init__(circuit)
        self.cell = cell
        self.tripped = False
        self._is_meter_only = meter_only
        self._source_list = np.zeros(1)
        self._zeroed_nplc = self["nplc"]

    @abstractmethod
    def get_protection_level(self) -> float:
        """Return the volts of the overvoltage protection; infinity if it is off."""

    def update_zero_reference(self) -> None:
        self._zeroed_nplc = self["nplc"]

    def update_outputs(self) -> None:
        if not self._is_meter_only:
            # Every off state leaves the element unbiased or disconnected, so it carries no current.
            self.circuit.is_enabled = self["output"] and self["terminals"] == "FRON"
            self.circuit.level = self["level"] if self["output"] and self["function"] == "VOLT" else 0.0

    def set_terminals(self, terminals: str) -> None:
        self["output"] &= terminals == self["terminals"]
        self["terminals"] = terminals

    def set_source_range(self, volts: float) -> None:
        self["source_range"], self["source_auto"] = volts, False
        self["level"] = float(np.clip(self["level"], -self.overrange * volts, self.overrange * volts))

    def _check_level(self, volts: float) -> None:
        if not self["source_auto"] and abs(volts) > self.overrange * self["source_range"]:
            raise ScpiError(-221, "Settings conflict")

    def set_level(self, volts: float) -> None:
        self._check_level(volts)
        self["level"] = volts

    @register_command(":SYSTem:LFRequency?")
    def query_line_frequency(self) -> str:
        return str(self.circuit.chain.line_frequency)

    @register_command(":SYSTem:CLEar", ":STATus:QUEue:CLEar")
    def clear_errors(self) -> None:
        self.errors.clear()

    @register_command(f"{SOURCE}:LIST:VOLTage?")
    def query_source_list(self) -> str:
        return ",".join(f"{level:+.6E}" for level in self._source_list)

    @register_command(f"{SOURCE}:LIST:VOLTage")
    def replace_source_list(self, first: Argument, *rest: Argument) -> None:
        self._source_list = self._parse_list((first, *rest), 0)

    @register_command(f"{SOURCE}:LIST:VOLTage:APPend")
    def extend_source_list(self, first: Argument, *rest: Argument) -> None:
        new_levels = self._parse_list((first, *rest), len(self._source_list))
        self._source_list = np.append(self._source_list, new_levels)

    def _parse_list(self, values: tuple[Argument, ...], stored_count: int) -> Array:
        if len(values) > 100 or stored_count + len(values) > MAX_POINTS:
            raise ScpiError(-223, "Too much data")
        return np.array([_VOLTS.parse_value(value) for value in values])

    @register_command(f"{SOURCE}:LIST:VOLTage:POINts?")
    def query_list_length(self) -> str:
        return str(len(self._source_list))

    def _measure_currents(self, levels: Array, delay: float, limit: float) -> tuple[Array, Array, Array]:
        """Apply `levels`, and return the currents, their times, and a mask of those clamped at `limit`."""
        self.update_outputs()
        levels = levels * (self["function"] == "VOLT")
        self._check_level(float(np.abs(levels).max()))
        levels = levels.clip(-self.get_protection_level(), self.get_protection_level())
        circuit, dwell = self.circuit, delay + self["nplc"] / self.circuit.chain.line_frequency
        times = circuit.clock.get_time() + np.arange(1, len(levels) + 1) * dwell
        dwell = circuit.chain.convert_meter_time(dwell)
        slot_end_times = np.arange(1, len(levels) + 1) * dwell
        if self._is_meter_only:
            currents = circuit.sample_steady_state(len(levels), dwell)
        elif self["terminals"] == "REAR" and self.cell and self["output"]:
            currents = self.cell.measure_currents(levels, dwell)
        else:
            currents = circuit.sample_burst(Burst(levels, dwell), slot_end_times - 1e-6 * dwell)
        if self["auto_zero"]:
            self.update_zero_reference()
        currents = currents + _STALE_ZERO_ERROR * self["range"] * (self._zeroed_nplc != self["nplc"])
        if not self["auto_range"]:
            step = circuit.compute_adc_step(2 * self.overrange * self["range"], 16)
            currents = np.rint(currents / step) * step
        at_limit = np.abs(currents) >= limit
        self.tripped = bool(at_limit[-1])
        # No virtual element can be driven by a current, and nothing is measured with the output relay open.
        if self["function"] != "VOLT" or (self["off_state"] == "HIMP" and not self["output"]):
            return np.full(len(levels), NOT_A_NUMBER), times, np.zeros(len(levels), bool)
        return currents.clip(-limit, limit), times, at_limit

    def _format_readings(self, columns: list[Array], single_precision: bool) -> str | bytes:
        values = np.column_stack(columns).ravel()
        if self["format"] == "ASC":
            return ",".join(["%+.6E"] * len(values)) % tuple(values.tolist())
        byte_order = "<" if self["byte_order"] == "SWAP" else ">"
        return b"#0" + values.astype(byte_order + ("f4" if single_precision else "f8")).tobytes()
