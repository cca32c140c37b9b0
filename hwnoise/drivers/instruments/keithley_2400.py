"""The Keithley 2400 series. The driver never sends :MEAS?, which would switch the output on."""

from typing import ClassVar

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.drivers.bench_file import BenchFile
from hwnoise.drivers.instruments.keithley import Ammeter, Keithley, KeithleySettings, build_template
from hwnoise.drivers.instruments.scpi import Value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import ModeName, ReadBack, Samples
from hwnoise.drivers.transport.visa import SerialProfile

_ADDRESS_TEMPLATE = """\
address = ""  # such as "GPIB0::24::INSTR", or "ASRL3::INSTR" for RS-232
# prologix_gpib = 24  # the GPIB address, if `address` is that of a Prologix adapter
"""
_OVER_RANGE_BIT = 1
_COMPLIANCE_BITS = 1 << 3 | 1 << 16
"""The status word's bits for real compliance and for range compliance."""


class Keithley2400(Keithley):
    template = build_template(_ADDRESS_TEMPLATE)
    model_pattern = r"^KEITHLEY[^,]*,\s*MODEL 24[0-4]\d"
    serial_profile = SerialProfile(requires_cr=True, flow_control="xon_xoff", clear_sequence=b"\x03")
    compliance_header = ":SENS:CURR:PROT"
    sensing_header = ":SYST:RSEN"
    auto_zero_command = ":SYST:AZER ONCE"
    protection_arguments = "", "MAX"
    protection_levels: ClassVar = {
        "2400": (20, 40, 60, 80, 100, 120, 160),
        "2401": (20,),
        "2410": (20, 40, 100, 200, 300, 400, 500),
        "2420": (6, 12, 18, 24, 30, 36, 48),
        **dict.fromkeys(("2425", "2430"), (10, 20, 30, 40, 50, 60, 80)),
        "2440": (4, 8, 12, 16, 20, 24, 32),
    }
    defaults: ClassVar = {
        ":SOUR:CLE:AUTO": False,
        ":SOUR:SWE:RANG": "FIX",
        ":SOUR:SWE:DIRECTION": "UP",  # the manual's listings disagree on the short form
        ":SOUR:SWE:CAB": "NEV",
        ":SOUR:DEL:AUTO": False,
        ":SENS:AVER:STAT": False,
        ":SYST:AZER:STAT": False,
        ":SYST:TIME:RES:AUTO": True,  # seven digits of the time since power-on cannot resolve two points
        ":ARM:SOUR": "IMM",
        ":ARM:COUN": 1,
        ":TRIG:SOUR": "IMM",
        ":TRIG:DEL": 0,
    }

    @classmethod
    def check_bench(cls, settings: KeithleySettings, file: BenchFile) -> None:
        super().check_bench(settings, file)
        if file.meter is None and file.neurons.dark:
            raise InputError("neurons.dark must be false: a keithley_2400 cannot read with its output off.")

    def configure(self, mode: ModeName) -> ReadBack:
        self.write("*CLS")
        return self.undo({":SENS:FUNC:CONC": False}) | super().configure(mode)

    def _get_model_settings(self, delay: float) -> dict[str, Value]:
        return {
            ":FORM:DATA": "ASC",
            ":FORM:ELEM": "VOLT,CURR,TIME,STAT",
            ":SOUR:VOLT:MODE": "FIX",
            ":SOUR:DEL": round(delay, 4),
        }

    def abort_sweep(self) -> float:
        level = super().abort_sweep()
        self.write(f":SOUR:{self._function}:MODE FIX")
        return level

    def _send_sweep(self, levels: Array) -> Samples:
        commands = self._build_list_commands(levels)
        # Without flow control on the instrument, RS-232 loses data that arrives while a command runs.
        while commands and self.port.byte_time:
            self.send_commands(commands.pop(0))
        self.send_commands(*commands, f":SOUR:VOLT:MODE LIST;:TRIG:COUN {len(levels)}")
        return self._query_readings(len(levels), levels)

    def read_batch(self, count: int) -> Samples:
        self.write(f":TRIG:COUN {count}")
        return self._query_readings(count)

    def _query_readings(self, count: int, levels: Array | None = None) -> Samples:
        values = self.query_numbers(":READ?", 4 * count, count * self._point_time)
        voltages, currents, times, status = values.reshape(count, 4).T
        self.check_errors()
        if not (np.abs(status) < 2**24).all():
            raise self.build_error("sent an invalid status word for a reading")
        bits = status.astype(np.int64)
        currents = np.where(bits & _OVER_RANGE_BIT, np.copysign(np.inf, currents), currents)
        samples = self._build_samples(currents, times, bits & _COMPLIANCE_BITS != 0)
        return self._verify_levels(samples, voltages, levels)


class Ammeter2400(Ammeter):
    model = Keithley2400
    template = build_template(_ADDRESS_TEMPLATE, is_meter=True)


DRIVER = Driver(source=Keithley2400, meter=Ammeter2400)
