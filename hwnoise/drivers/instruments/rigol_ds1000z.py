"""Rigol DS1000Z oscilloscopes. They accept only one command per message."""

from typing import Literal

import numpy as np

from hwnoise.drivers.instruments.scope import NO_TRIGGER, SCOPE_TEMPLATE, Scope, ScopeSettings
from hwnoise.drivers.instruments.scpi import ADDRESS_TEMPLATE, Value, format_value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchTemplate, ModeName, ReadBack, Samples

_DEPTHS = (6000, 60_000, 600_000)
"""The memory depths with two channels enabled."""
_TIME_SCALES = [mantissa * 10.0**exponent for exponent in range(-8, 2) for mantissa in (1, 2, 5)]
_DIVISIONS = 12
_BYTES_PER_READ = 250_000
_TEMPLATE = SCOPE_TEMPLATE + "trigger = 2  # the channel wired to the source's trigger output\n"


class RigolSettings(ScopeSettings):
    trigger: Literal[1, 2, 3, 4] = 2


class RigolDs1000z(Scope):
    settings_type = RigolSettings
    settings: RigolSettings
    template = BenchTemplate(ADDRESS_TEMPLATE.replace("5025", "5555") + _TEMPLATE, slot_time=1e-5)
    model_pattern = r"^RIGOL[^,]*,\s*(DS|MSO)1\d\d4Z"
    record_memory = 200_000

    def configure(self, mode: ModeName) -> ReadBack:
        settings, self._depth = self.settings, 0
        channel, trigger = f"CHAN{settings.channel}", f"CHAN{settings.trigger}"
        self.write("*CLS", ":RUN")
        defaults: dict[str, Value] = {
            ":TIM:MODE": "MAIN",
            ":TRIG:MODE": "EDGE",
            f":{channel}:INV": False,
            f":{channel}:BWL": "OFF",
            f":{channel}:VERN": True,
            f":{trigger}:INV": False,
        }
        replies = self.undo(defaults)
        values: dict[str, Value] = {
            **{f":CHAN{n}:DISP": n in (settings.channel, settings.trigger) for n in (1, 2, 3, 4)},
            f":{channel}:PROB": settings.probe,
            f":{channel}:COUP": "DC",
            f":{trigger}:PROB": 1,
            f":{trigger}:COUP": "DC",
            f":{trigger}:SCAL": 2,
            f":{trigger}:OFFS": 0,
            ":ACQ:TYPE": "NORM",
            ":TRIG:EDG:SOUR": trigger,
            ":TRIG:EDG:SLOP": "POS",
            ":WAV:SOUR": channel,
            ":WAV:MODE": "RAW",
            ":WAV:FORM": "BYTE",
        }
        replies |= self.apply(values)
        headers = f":{channel}:SCAL", f":{channel}:OFFS", ":TRIG:EDG:LEV"
        (low, high), threshold = settings.range, settings.trigger_level
        return replies | self._apply_rounded(headers, ((high - low) / 8, -(low + high) / 2, threshold))

    def arm_trigger(self, count: int, interval: float, triggered: bool = True) -> None:
        # The record begins half a division before the trigger.
        scale = next((scale for scale in _TIME_SCALES if (_DIVISIONS - 1) * scale >= count * interval), None)
        if scale is None:
            raise self.build_error(f"cannot record for {count * interval:g} s; reduce slot_time")
        duration = _DIVISIONS * scale
        depth = next(depth for depth in _DEPTHS if duration / depth <= interval * 1.001)
        if (self._depth, self._duration) != (depth, duration):
            division, offset = format_value(scale), format_value((_DIVISIONS - 1) / 2 * scale)
            # The depth can be changed only while the oscilloscope runs.
            self.write(":RUN", f":ACQ:MDEP {depth}", f":TIM:SCAL {division}", f":TIM:OFFS {offset}")
        self._depth, self._duration = depth, duration
        self.write(":SING")
        # Just after :SING it may still report STOP, which would be mistaken for the end of this record.
        self.poll_until(lambda: self._query_status() == "WAIT", duration, "did not arm")
        if not triggered:
            self.write(":TFOR")

    def _query_status(self) -> str:
        if (status := self.query(":TRIG:STAT?")) not in ("TD", "WAIT", "RUN", "AUTO", "STOP"):
            raise self._reject_reply(":TRIG:STAT?", status)
        return status

    def fetch_record(self, count: int, interval: float) -> Samples:
        self.poll_until(lambda: self._query_status() == "STOP", self._duration, NO_TRIGGER)
        preamble = self._query_preamble()
        points = preamble.points
        if (preamble.format, preamble.type) != (0, 2) or points == 1200 or points > self._depth:
            raise self.build_error(
                f"reports a record of {points:,.0f} points that is not its memory of {self._depth:,}; "
                "update its firmware, since some early versions have this fault"
            )
        index, interval = self._select_points(preamble, count, interval)
        first, end = int(index[0]), int(index[-1]) + 1
        starts = range(first, end, _BYTES_PER_READ)
        data = b"".join(self._read_memory(start, min(start + _BYTES_PER_READ, end)) for start in starts)
        self.check_errors()
        codes = np.frombuffer(data, np.uint8)[index - first]
        volts = (codes - (preamble.y_origin + preamble.y_reference)) * preamble.y_increment
        return self._build_samples(volts, (codes == 0) | (codes == 255), interval)

    def _read_memory(self, start: int, end: int) -> bytes:
        # STAR is reset first, since it must never exceed STOP.
        self.write(":WAV:STAR 1", f":WAV:STOP {end}", f":WAV:STAR {start + 1}")
        data = self.query_block(":WAV:DATA?")
        if len(data) != end - start:
            raise self.build_error(f"sent {len(data):,} points, expected {end - start:,}")
        return data


DRIVER = Driver(meter=RigolDs1000z)
