"""Keysight InfiniiVision oscilloscopes, 1000 X to 4000 X."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from hwnoise.drivers.instruments.scope import NO_TRIGGER, SCOPE_TEMPLATE, Channel, Scope, ScopeSettings
from hwnoise.drivers.instruments.scpi import ADDRESS_TEMPLATE, Value, format_value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchTemplate, ModeName, ReadBack, Samples

_DEPTHS = (100, 250, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000, 500_000, 1_000_000)
_MARGIN_POINTS = 16
"""The points recorded before the trigger, and also after the last sample."""
_RUN_BIT = 1 << 3
_TEMPLATE = SCOPE_TEMPLATE + 'trigger = "external"  # the input wired to the source\'s trigger output\n'


class InfiniiVisionSettings(ScopeSettings):
    memory: Literal[50_000, 100_000, 200_000, 500_000, 1_000_000] = 100_000
    """The points in one record; every model supports the default."""
    impedance: Literal["high", 50] = "high"
    extra_channels: tuple[Channel, ...] = ()
    """Further inputs that an electrode network records, with the settings of `channel`."""

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if len({self.channel, self.trigger, *self.extra_channels}) != 2 + len(self.extra_channels):
            raise ValueError(
                f"extra_channels={list(self.extra_channels)} must differ from each other, from "
                f"channel={self.channel} and from trigger={self.trigger}"
            )
        return self


class InfiniiVision(Scope):
    settings_type = InfiniiVisionSettings
    settings: InfiniiVisionSettings
    template = BenchTemplate(ADDRESS_TEMPLATE + _TEMPLATE, slot_time=1e-5)
    model_pattern = r"^(KEYSIGHT|AGILENT)[^,]*,\s*(DSO|MSO|EDU)-?X"

    def _initialize_model(self) -> None:
        self.record_memory = self.settings.memory - 2 * _MARGIN_POINTS
        self._channels = [f"CHAN{index}" for index in (self.settings.channel, *self.settings.extra_channels)]
        self.channel_count = len(self._channels)

    def configure(self, mode: ModeName) -> ReadBack:
        settings, self._depth = self.settings, 0
        self.write(":STOP", "*CLS")
        trigger = "EXT" if settings.trigger == "external" else f"CHAN{settings.trigger}"
        defaults: dict[str, Value] = {
            ":TIM:MODE": "MAIN",
            ":ACQ:MODE": "RTIM",
            ":TIM:REF": "CENT",
            ":TRIG:MODE": "EDGE",
            f":{trigger}:PROB": 1,
        }
        if settings.trigger != "external":
            defaults |= {f":{trigger}:RANG": 16, f":{trigger}:OFFS": 0, f":{trigger}:COUP": "DC"}
        replies = self.undo(defaults)
        for channel in self._channels:
            replies |= self._configure_channel(channel)
        values: dict[str, Value] = {
            ":ACQ:TYPE": "NORM",
            ":TRIG:SWE": "NORM",
            ":TRIG:EDGE:SOUR": trigger,
            ":TRIG:EDGE:SLOP": "POS",
            ":WAV:SOUR": self._channels[0],
            ":WAV:FORM": "WORD",
            ":WAV:BYT": "LSBF",
            ":WAV:UNS": True,
            ":WAV:POIN:MODE": "MAX",
        }
        replies |= self.apply(values)
        return replies | self._apply_rounded((":TRIG:EDGE:LEV",), (settings.trigger_level,))

    def _configure_channel(self, channel: str) -> ReadBack:
        settings, (low, high) = self.settings, self.settings.range
        replies = self.undo({f":{channel}:INV": False, f":{channel}:BWL": False})
        replies |= self.apply_option(
            f":{channel}:IMP", "FIFT" if settings.impedance == 50 else "ONEM", "ONEM"
        )
        replies |= self.apply(
            {f":{channel}:DISP": True, f":{channel}:PROB": settings.probe, f":{channel}:COUP": "DC"}
        )
        headers = f":{channel}:RANG", f":{channel}:OFFS"
        return replies | self._apply_rounded(headers, (high - low, (low + high) / 2))

    def arm_trigger(self, count: int, interval: float, triggered: bool = True) -> None:
        depth = next(depth for depth in _DEPTHS if depth >= count + 2 * _MARGIN_POINTS)
        duration = depth * interval
        if (self._depth, self._duration) != (depth, duration):
            position = format_value(duration / 2 - _MARGIN_POINTS * interval)
            self.write(f":TIM:RANG {format_value(duration)};:TIM:POS {position};:WAV:POIN {depth}")
        self._depth, self._duration = depth, duration
        # The arm event stays set until it is read, so one from an earlier acquisition is discarded first.
        if self.query(":STOP;:AER?;:SING;:AER?").rpartition(";")[2].lstrip("+") != "1":
            self.poll_until(lambda: self.query_number(":AER?") == 1, duration, "did not arm")
        if not triggered:
            self.write(":TRIG:FORC")

    def fetch_record(self, count: int, interval: float) -> Samples:
        self.poll_until(lambda: ~int(self.query_number(":OPER:COND?")) & _RUN_BIT, self._duration, NO_TRIGGER)
        preamble = self._query_preamble()
        data = self.query_block(":WAV:DATA?")
        self.check_errors()
        if (preamble.format, preamble.type) != (1, 0):
            raise self.build_error("no longer records single 16-bit points; its settings were changed")
        if len(data) != 2 * preamble.points:
            raise self.build_error(f"sent {len(data):,} bytes for a record of {preamble.points:,.0f} points")
        index, interval = self._select_points(preamble, count, interval)
        codes = np.frombuffer(data, "<u2")[index]
        if not codes.all():
            raise self.build_error("sent a record with missing points (code 0); increase slot_time")
        volts = (codes - preamble.y_reference) * preamble.y_increment + preamble.y_origin
        # The rails are 1 and 255 in the high byte, regardless of the low byte.
        return self._build_samples(volts, (codes < 0x0200) | (codes >= 0xFF00), interval)

    def fetch_channels(self, count: int, interval: float) -> list[Samples]:
        records = [self.fetch_record(count, interval)]
        for channel in self._channels[1:]:
            self.apply({":WAV:SOUR": channel})
            records.append(self.fetch_record(count, interval))
        if self.channel_count > 1:
            self.apply({":WAV:SOUR": self._channels[0]})
        return records


DRIVER = Driver(meter=InfiniiVision)
