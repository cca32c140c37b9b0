"""The Keithley 2450, 2460 and 2470, in their native SCPI command set."""

from typing import ClassVar

from hwnoise.core.types import Array
from hwnoise.drivers.instruments.keithley import Ammeter, Keithley, build_template
from hwnoise.drivers.instruments.scpi import ADDRESS_TEMPLATE, Value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import Samples

_BUFFER = '"defbuffer1"'
_LIST_POINT_TIME = 4e-3
"""An upper estimate of the seconds to store one sweep point, during which the instrument does not reply."""


class Keithley2450(Keithley):
    template = build_template(ADDRESS_TEMPLATE)
    model_pattern = r"^KEITHLEY[^,]*,\s*MODEL 24[5-7]\d"
    compliance_header = ":SOUR:VOLT:ILIM"
    stays_on = False
    sensing_header = ":SENS:CURR:RSEN"
    auto_zero_command = ":SENS:AZER:ONCE"
    protection_arguments = "PROT", "NONE"
    protection_levels: ClassVar = {
        "2450": (2, 5, 10, *range(20, 200, 20)),
        **dict.fromkeys(("2460", "2461"), (2, 5, 10, 20, 40, 60, 80)),
        "2470": (20, 40, 100, 200, 300, 400, 500),
    }
    defaults: ClassVar = {
        ":FORM:ASC:PREC": 0,
        ":SOUR:VOLT:DEL:AUTO": False,
        ":SENS:COUN": 1,
        ":SENS:CURR:AVER": False,
        ":SENS:CURR:REL:STAT": False,
        ":SENS:CURR:UNIT": "AMP",
        ":SENS:CURR:AZER": False,
        ":CALC:CURR:MATH:STAT": False,
    }

    def _initialize_model(self) -> None:
        super()._initialize_model()
        if (language := self.query("*LANG?")) != "SCPI":
            raise self.build_error(f"uses the command set {language[:20]}; select SCPI, and restart it")

    def _get_model_settings(self, delay: float) -> dict[str, Value]:
        return {":FORM:DATA": "ASC", ":SOUR:VOLT:DEL": delay, ":SOUR:VOLT:READ:BACK": False}

    def _prepare_run(self, off_state: str) -> None:
        """Resize the buffer and set `off_state`. Resizing clears the buffer, so `configure` does not."""
        self.undo({":TRAC:POIN": f"100000,{_BUFFER}"})
        self.apply_option(":OUTP:VOLT:SMOD", off_state, "NORM")

    def _send_output(self, on: bool) -> None:
        if on:
            self._prepare_run("NORM")  # every sweep switches the output, which in HIMP would wear its relay
        super()._send_output(on)

    def _send_sweep(self, levels: Array) -> Samples:
        # failAbort is OFF, so that a point in compliance is flagged and does not end the sweep.
        self.write(*self._build_list_commands(levels), f":SOUR:SWE:VOLT:LIST 1,0,1,OFF,{_BUFFER}")
        self.query("*OPC?", len(levels) * _LIST_POINT_TIME)
        self._confirm_compliance()  # the sweep itself switches the output on
        return self._query_readings(":INIT;*WAI", len(levels), levels)

    def read_batch(self, count: int) -> Samples:
        return self._query_readings(f":SENS:COUN {count};:TRAC:TRIG {_BUFFER};*WAI;:SENS:COUN 1", count)

    def _query_readings(self, action: str, count: int, levels: Array | None = None) -> Samples:
        query = f":TRAC:CLE {_BUFFER};{action};:TRAC:DATA? 1,{count},{_BUFFER},READ,SOUR,REL"
        values = self.query_numbers(query, 3 * count, count * self._point_time)
        currents, voltages, times = values.reshape(count, 3).T
        self.check_errors()
        return self._verify_levels(self._build_samples(currents, times), voltages, levels)

    def read_samples(self, count: int) -> Samples:
        """Read as an ammeter at 0 V. With its output relay open, the instrument cannot measure."""
        self._prepare_run("ZERO")
        samples = super().read_samples(count)
        self.confirm_settings({":OUTP": False})
        return samples


class Ammeter2450(Ammeter):
    model = Keithley2450
    template = build_template(ADDRESS_TEMPLATE, is_meter=True)


DRIVER = Driver(source=Keithley2450, meter=Ammeter2450)
