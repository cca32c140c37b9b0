"""Keysight Truevolt multimeters: the 34460A, 34461A, 34465A and 34470A."""

import math
import re
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Positive
from hwnoise.drivers.instruments.scpi import ADDRESS_TEMPLATE, ScpiInstrument, Value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchTemplate, ModeName, ReadBack, Recorder, Samples
from hwnoise.drivers.transport.visa import VisaSettings

_MEMORY_BY_MODEL = {"34460A": 1000, "34461A": 10_000, "34465A": 50_000, "34470A": 50_000}
_ARMED_BIT = 1 << 5
_OVER_RANGE_FACTOR = 1.2
_TIMER_RESOLUTION = 1e-6
_TRANSFER_TIME = 2e-4
"""An upper estimate of the seconds to transfer one reading."""
_TEMPLATE = 'function = "voltage"  # or "current"\nrange = 1.0  # the maximum reading\n'


class TruevoltSettings(VisaSettings):
    function: Literal["voltage", "current"] = "voltage"
    range: Positive
    """The maximum magnitude to measure."""
    nplc: Annotated[float, Field(ge=0.001, le=100)] = 0.02
    triggered: bool = False
    """Whether the source's trigger output is wired to Ext Trig."""


class Truevolt(ScpiInstrument, Recorder):
    settings_type = TruevoltSettings
    settings: TruevoltSettings
    template = BenchTemplate(ADDRESS_TEMPLATE + _TEMPLATE)
    model_pattern = "|".join(_MEMORY_BY_MODEL)
    _requested_interval = _actual_interval = math.nan

    def _initialize_model(self) -> None:
        settings, model = self.settings, re.findall(self.model_pattern, self.identity.upper())[0]
        self._memory = _MEMORY_BY_MODEL[model]
        if settings.triggered and self._memory < 50_000:
            raise InputError(f"triggered=true needs a 34465A or 34470A, but {self.name} is a {model}.")
        self.record_memory = self._memory if settings.triggered else 0
        self.meter_unit = "V" if settings.function == "voltage" else "A"
        self._rail, self._aperture = settings.range, settings.nplc / self.query_line_frequency()
        self._point_time = 2 * self._aperture + _TRANSFER_TIME

    def configure(self, mode: ModeName) -> ReadBack:
        function = self.settings.function[:4].upper()
        sense = f":SENS:{function}:DC"
        # CONF also clears the null, scaling and counts that a previous user may have left.
        self.write(":ABOR", "*CLS")
        self.set_value(f":CONF:{function}:DC", self.settings.range)
        replies = self.undo({f"{sense}:NULL:STAT": False, ":TRIG:DEL": 0, ":FORM:DATA": "ASC"})
        settings: dict[str, Value] = {
            f"{sense}:NPLC": self.settings.nplc,
            f"{sense}:ZERO:AUTO": False,
            ":TRIG:SOUR": "IMM",
            ":TRIG:COUN": 1,
        }
        if mode == "waveform":
            settings |= {":TRIG:SLOP": "POS", ":SAMP:SOUR": "TIM"}
        replies |= self.apply(settings, f"{sense}:RANG")
        if mode == "waveform":
            replies |= self._set_interval(
                self.context.timing.slot_time / self.context.timing.samples_per_slot
            )
        self._rail = _OVER_RANGE_FACTOR * self.query_number(f"{sense}:RANG?")
        return replies | self.confirm_settings({":SENS:FUNC": function, f"{sense}:RANG:AUTO": False})

    def _set_interval(self, interval: float) -> ReadBack:
        """Round `interval` up to the timer's resolution, so that a record is never shorter than requested."""
        self._requested_interval = math.nan
        timer = math.ceil(interval / _TIMER_RESOLUTION - 1e-6) * _TIMER_RESOLUTION
        replies = self.apply({":SAMP:TIM": timer})
        self._requested_interval, self._actual_interval = interval, float(replies[":SAMP:TIM"])
        return replies

    def read_samples(self, count: int) -> Samples:
        def read_batch(size: int) -> Samples:
            return self._query_readings(f":SAMP:COUN {size};:READ?", size, self._point_time, self._aperture)

        return self.read_batches(count, self.compute_batch_size(self._memory, self._point_time), read_batch)

    def _query_readings(self, query: str, count: int, point_time: float, interval: float) -> Samples:
        values = self.query_numbers(query, count, count * point_time)
        self.check_errors()
        return Samples.from_readings(values, np.arange(count) * interval, self._rail)

    def arm_trigger(self, count: int, interval: float, triggered: bool = True) -> None:
        if interval != self._requested_interval:
            self._set_interval(interval)
        self.write(f":TRIG:SOUR {'EXT' if triggered else 'IMM'};:SAMP:COUN {count};:INIT")
        if triggered:
            self.poll_until(lambda: int(self.query_number(":STAT:OPER:COND?")) & _ARMED_BIT, 0, "did not arm")

    def fetch_record(self, count: int, interval: float) -> Samples:
        interval = self._actual_interval
        timeout_message = "received no trigger; check the cable from the source's trigger output"
        self.poll_until(lambda: self.query_number(":DATA:POIN?") >= count, count * interval, timeout_message)
        return self._query_readings(":FETC?", count, _TRANSFER_TIME, interval)


DRIVER = Driver(meter=Truevolt)
