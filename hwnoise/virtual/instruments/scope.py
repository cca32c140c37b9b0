"""The base class of the virtual oscilloscopes.

Channel 1 is connected to the detector, and every other input to the trigger signal. A circuit with several
outputs is connected to consecutive channels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from hwnoise.core.types import Array
from hwnoise.virtual.circuit import Burst, Circuit
from hwnoise.virtual.instruments.base import VirtualInstrument, register_command

_TRIGGER_VOLTS = 3.3


@dataclass(frozen=True)
class Waveform:
    volts: Array
    origin: float
    interval: float


class VirtualScope(VirtualInstrument, ABC):
    channel_count = 4
    error_queue_size = 30

    def __init__(self, circuit: Circuit) -> None:
        super().__init__(circuit)
        circuit.trigger_inputs.append(self._handle_trigger)
        self.is_running = True
        self.is_single_shot = False
        self.waveform: Waveform | None = None
        self.channel_waveforms: list[Waveform] = []
        self.capture_count = 0

    @abstractmethod
    def _get_timebase(self) -> tuple[int, float, float]:
        """Return the point count, the duration and the centre time of a capture."""

    def _handle_trigger(self, burst: Burst) -> None:
        is_rising_edge = self["trigger_mode"] == "EDGE" and self["trigger_slope"] == "POS"
        is_level_valid = 0 < self["trigger_level"] < _TRIGGER_VOLTS
        if is_rising_edge and is_level_valid and self["trigger_source"] != "CHAN1":
            self._acquire_data(burst)

    def _acquire_data(self, burst: Burst | None) -> None:
        """Capture the response to `burst`, or the idle level if it is None."""
        if not self.is_running:
            return
        point_count, duration, centre = self._get_timebase()
        origin, interval = centre - duration / 2, duration / point_count
        convert_time = self.circuit.chain.convert_meter_time
        burst = burst or Burst(np.zeros(0), convert_time(8 * interval))
        # Limit the number of simulated slots; far from the burst the level is constant.
        times = convert_time(origin + np.arange(point_count) * interval).clip(
            -1e6 * burst.dwell, 2e6 * burst.dwell
        )
        self.channel_waveforms = [
            Waveform(self._apply_channel_settings(volts, channel), origin, interval)
            for channel, volts in enumerate(np.atleast_2d(self.circuit.sample_burst(burst, times)), 1)
        ]
        self.waveform = self.channel_waveforms[0]
        self.is_running = not self.is_single_shot
        self.capture_count += 1

    def _apply_channel_settings(self, volts: Array, channel: int) -> Array:
        volts = volts * self["probe", channel]
        if self["coupling", channel] == "AC":
            volts -= volts.mean()
        if self["acquisition"] != "NORM":
            volts = np.convolve(volts, np.full(16, 1 / 16), "same")
        return -volts if self["invert", channel] else volts

    def _get_waveform(self) -> Waveform | None:
        """Return the latest waveform. In the AUTO sweep mode one is captured even without a trigger."""
        is_free_running = self.is_running and not self.is_single_shot
        if self["sweep"] == "AUTO" and (self.waveform is None or is_free_running):
            was_running, self.is_running = self.is_running, True
            self._acquire_data(None)
            self.is_running &= was_running
        return self.waveform

    @abstractmethod
    def query_preamble(self) -> str: ...

    @register_command(":WAVeform:XINCrement?", args=(4,))
    @register_command(":WAVeform:XORigin?", args=(5,))
    @register_command(":WAVeform:XREFerence?", args=(6,))
    @register_command(":WAVeform:YINCrement?", args=(7,))
    @register_command(":WAVeform:YORigin?", args=(8,))
    @register_command(":WAVeform:YREFerence?", args=(9,))
    def query_preamble_field(self, index: int) -> str:
        return self.query_preamble().split(",")[index]

    @register_command(":ACQuire:SRATe?")
    def query_sample_rate(self) -> str:
        point_count, duration, _ = self._get_timebase()
        return f"{point_count / duration:.6e}"

    @register_command(":RUN")
    def start_acquisition(self) -> None:
        self.is_running, self.is_single_shot = True, False

    @register_command(":STOP")
    def stop_acquisition(self) -> None:
        self.is_running = False

    @register_command(":SINGle")
    def arm_trigger(self) -> None:
        self.is_running = self.is_single_shot = True
