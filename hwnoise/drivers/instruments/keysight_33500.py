"""Keysight 33500B waveform generators."""

import math
import re
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.types import Array
from hwnoise.drivers.instruments.scpi import ADDRESS_TEMPLATE, ScpiSource, Value, format_value
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchTemplate, ModeName, ReadBack, WaveformSource
from hwnoise.drivers.transport.visa import VisaSettings

_FULL_SCALE = 32767
_MIN_WAVEFORM_POINTS = 8
_BLOCK_POINTS = 128
"""The unit in which the instrument allocates waveform memory."""
_MEMORY_POINTS = 999_000
"""The smallest memory, less the default waveform and the idle waveform."""
_MAX_WAVEFORMS = 500
"""Bounds the catalog, whose limit the manual does not state."""
_MIN_AMPLITUDE = 0.002
"""Set while the offset ramps, so that a spurious trigger cannot drive the output beyond the limits."""
_TEMPLATE = """\
load = "high"  # or the device's input resistance in ohms, such as 50
# gate_level = 3.3  # volts on the other channel while running, for a laser's enable input or a shutter
"""


class Keysight33500Settings(VisaSettings):
    channel: Literal[1, 2] = 1
    load: Annotated[float, Field(ge=1, le=10_000)] | Literal["high"] = "high"
    """The device's input resistance in ohms. With "high", the voltage never exceeds the setpoint."""
    gate_level: Annotated[float, Field(ge=-10, le=10)] | None = None
    """The volts on the other channel while this one is on, to enable a laser or open a shutter."""

    @model_validator(mode="after")
    def _check_gate(self) -> Self:
        if self.gate_level == 0:
            raise ValueError("gate_level must not be zero; omit it if there is no gate")
        return self


class Keysight33500(ScpiSource, WaveformSource):
    settings_type = Keysight33500Settings
    settings: Keysight33500Settings
    template = BenchTemplate(ADDRESS_TEMPLATE + _TEMPLATE, slot_time=1e-5)
    model_pattern = r",\s*335\d\d[AB]\s*,"

    def _initialize_model(self) -> None:
        channel, (low, high) = self.settings.channel, self.context.timing.drive
        self._source, self._output, self._gate_channel = f":SOUR{channel}", f":OUTP{channel}", 3 - channel
        gate_outputs = [] if self.settings.gate_level is None else [f":OUTP{self._gate_channel}"]
        self._outputs = [*gate_outputs, self._output]
        self.off_commands = [f"{output} OFF" for output in self._outputs]
        self._amplitude, self._waveform_count, self._free_points = high - low, 0, 0
        # The 33509B, 33510B, 33519B and 33520B play arbitrary waveforms only with the ARB option.
        has_arb = re.search(r",\s*335[12][12]", self.identity) or "ARB" in self.query("*OPT?").upper()
        self.waveform_memory = _MEMORY_POINTS if has_arb else 0

    def configure(self, mode: ModeName) -> ReadBack:
        self.write("*CLS")
        replies: ReadBack = {}
        if (gate_level := self.settings.gate_level) is not None:
            replies |= self._configure_channel(self._gate_channel, "high", gate_level)
            replies |= self._apply_limits(self._gate_channel, "high", (0, 0), (gate_level,))
        return replies | self._configure_signal(mode)

    def _configure_signal(self, mode: ModeName) -> ReadBack:
        channel, load, timing = self.settings.channel, self.settings.load, self.context.timing
        replies = self._configure_channel(channel, load, 0.0)
        if mode == "waveform":
            replies |= self._configure_burst()
        return replies | self._apply_limits(channel, load, self.context.limits.output, timing.drive)

    def _apply_limits(
        self, channel: int, load: float | str, limits: tuple[float, float], levels: tuple[float, ...]
    ) -> ReadBack:
        """Enable the instrument's voltage limits, widened only as far as rounding `levels` and 0 requires."""
        margin = _MIN_AMPLITUDE + 1e-3 * max(map(abs, levels))  # settings have four digits
        max_level = 10.0 if isinstance(load, str) else 10 * load / (load + 50)
        low = max(min(limits[0], min(0, *levels) - margin), -max_level)
        high = min(max(limits[1], max(0, *levels) + margin), max_level)
        prefix = f":SOUR{channel}:VOLT:LIM"
        return self.apply(
            {f"{prefix}:HIGH": round(high, 3), f"{prefix}:LOW": round(low, 3), f"{prefix}:STAT": True}
        )

    def _configure_channel(self, channel: int, load: float | str, level: float) -> ReadBack:
        source, output = f":SOUR{channel}", f":OUTP{channel}"
        # Each of these would add to the level, or couple it to the other channel's.
        defaults: dict[str, Value] = {
            f"{source}:TRAC": False,
            f"{source}:VOLT:COUP:STAT": False,
            f"{source}:COMB:FEED": "NONE",
            **{f"{source}:{mode}:STAT": False for mode in ("SUM", "AM", "FM", "PM", "FSK", "BPSK", "SWE")},
            f"{output}:POL": "NORM",
            f"{output}:MODE": "NORM",
        }
        # The limits can be changed safely, and the memory cleared, only while the output is off.
        self.confirm_settings({output: False})
        replies = self.undo(defaults) | self.apply({f"{source}:VOLT:LIM:STAT": False})
        replies |= self.apply({f"{source}:BURS:STAT": False, f"{source}:VOLT:UNIT": "VPP"})
        # Changing the load rescales every level, so it is set first.
        self.set_value(f"{output}:LOAD", "INF" if isinstance(load, str) else load)
        replies |= self.confirm_settings({f"{output}:LOAD": 9.9e37 if isinstance(load, str) else load})
        return replies | self.apply({f"{source}:FUNC": "DC", f"{source}:VOLT:OFFS": level})

    def _configure_burst(self) -> ReadBack:
        source, channel, timing = self._source, self.settings.channel, self.context.timing
        replies = self.apply({":FORM:BORD": "SWAP"})
        self._waveform_count, idle_shape = 0, np.array([0, 1, -1] + [0] * (_MIN_WAVEFORM_POINTS - 3))
        self.send_commands(f"{source}:DATA:VOL:CLE", *self._build_upload(idle_shape))
        self._free_points = int(self.query_number(f"{source}:DATA:VOL:FREE?"))
        settings: dict[str, Value] = {
            f"{source}:VOLT": _MIN_AMPLITUDE,
            f"{source}:FUNC": "ARB",
            f"{source}:FUNC:ARB:SRAT": 1 / timing.slot_time,
            f"{source}:FUNC:ARB:FILT": "OFF",
            f"{source}:BURS:MODE": "TRIG",
            f"{source}:BURS:NCYC": 1,
            f":TRIG{channel}:SOUR": "BUS",
            f"{source}:BURS:STAT": True,
        }
        replies |= self.apply(settings)
        # Both Sync at the front and Ext Trig at the rear then rise as a burst begins.
        defaults: dict[str, Value] = {
            f"{source}:FUNC:ARB:ADV": "SRAT",
            f"{source}:BURS:PHAS": 0,
            f":TRIG{channel}:DEL": 0,
            f":INIT{channel}:CONT": True,
            ":OUTP:SYNC:SOUR": f"CH{channel}",
            f"{self._output}:SYNC:MODE": "NORM",
            f"{self._output}:SYNC:POL": "NORM",
            ":OUTP:SYNC": True,
            ":OUTP:TRIG:SOUR": f"CH{channel}",
            ":OUTP:TRIG:SLOP": "POS",
            ":OUTP:TRIG": True,
        }
        replies |= self.undo(defaults)
        # Verify that the instrument accepts the full drive range, while the output is off.
        replies |= self.apply({f"{source}:VOLT:OFFS": timing.rest_level, f"{source}:VOLT": self._amplitude})
        self.apply({f"{source}:VOLT": _MIN_AMPLITUDE, f"{source}:VOLT:OFFS": 0})
        return replies

    def _build_upload(self, shape: Array) -> list[str | bytes]:
        """Return the messages that store and select `shape`, which spans -1 to 1 and starts at 0."""
        data: bytes = np.rint(shape * _FULL_SCALE).astype("<i2").tobytes()
        size, source, name = str(len(data)), self._source, f"hwnoise{self._waveform_count}"
        self._waveform_count += 1
        self._free_points -= math.ceil(len(shape) / _BLOCK_POINTS) * _BLOCK_POINTS
        return [
            f"{source}:DATA:ARB:DAC {name},#{len(size)}{size}".encode() + data,
            f"{source}:FUNC:ARB {name}",
        ]

    def _clear_waveform_memory(self) -> None:
        """Clear the memory with the signal off: that can raise the amplitude to 10 V. A gate stays on."""
        timing, clock, was_on = (
            self.context.timing,
            self.context.clock,
            self.query_boolean(f"{self._output}?"),
        )
        self._ramp_level(self.abort_sweep(), 0.0)
        self.apply({self._output: False})
        self._configure_signal("waveform")
        if was_on:
            self.apply({self._output: True})
            self._ramp_level(0.0, timing.rest_level)
            clock.wait_until(clock.get_time() + timing.dark * timing.dark_wait)

    def _send_waveform(self, levels: Array) -> None:
        if len(levels) + _BLOCK_POINTS > self._free_points or self._waveform_count >= _MAX_WAVEFORMS:
            self._clear_waveform_memory()
        timing, amplitude = self.context.timing, format_value(self._amplitude)
        rate, offset = format_value(1 / timing.slot_time), format_value(timing.rest_level)
        # Selecting a waveform may change the sample rate and amplitude.
        settings = f"FUNC:ARB:SRAT {rate}", "FUNC:ARB:FILT OFF", f"VOLT:OFFS {offset}", f"VOLT {amplitude}"
        restore = ";".join(f"{self._source}:{setting}" for setting in settings)
        self.send_commands(*self._build_upload((levels - timing.rest_level) * (2 / self._amplitude)), restore)

    def start_waveform(self) -> None:
        self.write("*TRG")

    def is_on(self) -> bool:
        return any(self.query_boolean(f"{output}?") for output in self._outputs)

    def abort_sweep(self) -> float:
        # At its full amplitude, the waveform would cross the voltage limits while the offset ramps.
        self.write(":ABOR", f"{self._source}:VOLT MIN", "*CLS")
        return self.query_number(f"{self._source}:VOLT:OFFS?")

    def _send_level(self, level: float) -> None:
        self.set_value(f"{self._source}:VOLT:OFFS", level)

    def _send_output(self, on: bool) -> None:
        self.apply(dict.fromkeys(self._outputs, on))


DRIVER = Driver(source=Keysight33500)
