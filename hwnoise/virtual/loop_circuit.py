"""An optoelectronic delay loop between a virtual generator and a virtual oscilloscope."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Positive
from hwnoise.core.types import Array
from hwnoise.device.keys import KeySource, generator
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.emulator.reservoirs.delay_loop import DelayLoop
from hwnoise.virtual.circuit import Burst, Circuit, SignalChain

_SAMPLES_PER_SLOT = 8
_BLOCK_SAMPLES = 32
"""The waveform passes through `DelayLoop` in steps of this size, with the identity matrix as the mask."""
_SETTLING_ROUND_TRIPS = 200
_RANGE_PROBE_STEPS, _RANGE_MARGIN = 500, 0.35
_DRIFT_SETTINGS = {"d_drift", "drift_time", "d_bias_drift", "bias_drift_time"}


class LoopChain(SignalChain):
    """`bandwidth` and the drifts are inside the loop. `delay` is that of the cables outside it."""

    delay_nodes: Annotated[float, Field(ge=1, le=20_000)]
    """The loop's delay in slots, with a resolution of 1/8."""
    feedback_gain: float = 1.25
    """The factor between the delayed output and the drive."""
    input_gain: float = 0.25
    """The factor between the generator's signal and the drive."""
    highpass_frequency: Positive | None = None
    """The corner of a one-pole high-pass filter inside the loop, in hertz."""


class LoopCircuit(Circuit):
    chain: LoopChain

    def __init__(
        self,
        model: NeuronModel,
        chain: LoopChain,
        drive: Scale,
        response: Scale,
        keys: KeySource,
        slot_time: float,
    ) -> None:
        super().__init__(model, chain, drive, response, keys)
        self._sample_time = slot_time / _SAMPLES_PER_SLOT
        self._delay_samples = round(chain.delay_nodes * _SAMPLES_PER_SLOT)
        settings = chain.model_dump(include={"feedback_gain", "input_gain", "highpass_frequency"})
        neuron = model.replace(
            layout="multiplexed",
            slot_time=self._sample_time,
            **chain.model_dump(include={"bandwidth", *_DRIFT_SETTINGS}),
        )
        loop = LoopModel.parse(
            settings | {"mask": np.eye(_BLOCK_SAMPLES), "delay_nodes": self._delay_samples}
        )
        self._loop = DelayLoop(loop, neuron)
        self._simulate_samples(np.zeros(1), 0)  # compiling during a query could exceed the driver's timeout

    def _simulate_samples(self, drive: Array, key: int) -> Array:
        """Return the output at the end of each sample, after the loop has settled at the first drive."""
        lead_count = _SETTLING_ROUND_TRIPS * self._delay_samples
        padded_drive = np.pad(drive, (lead_count, -(lead_count + len(drive)) % _BLOCK_SAMPLES), "edge")
        states = self._loop.start_sequence(key, 1).acquire_states(padded_drive.reshape(-1, _BLOCK_SAMPLES))
        return states.values.ravel()[lead_count : lead_count + len(drive)]

    def compute_output_range(self, layout: LoopModel) -> tuple[float, float]:
        """Return a normalised oscilloscope range that covers random and constant full-scale inputs."""
        inputs = generator(0).choice([-1.0, 1.0], _RANGE_PROBE_STEPS)
        inputs[1:50], inputs[50:100], inputs[0] = 1, -1, 0
        drive = np.outer(inputs, layout.build_mask()[0].clip(-1, 1)).repeat(_SAMPLES_PER_SLOT)
        outputs = self._simulate_samples(drive, 0).astype(float) + self.chain.dark
        margin = _RANGE_MARGIN * np.ptp(outputs) + 6 * math.sqrt(self.chain.d_floor) + 0.005
        return round(float(outputs.min() - margin), 3), round(float(outputs.max() + margin), 3)

    def sample_burst(self, burst: Burst, times: Array) -> Array:
        delay = self.chain.delay + self.chain.jitter * self._rng.standard_normal()
        positions = (times - delay) / self._sample_time
        samples = np.arange(min(math.floor(positions[0]), 0) - 1, max(math.ceil(positions[-1]), 1))
        slot_indices = np.floor((samples + 0.5) * (self._sample_time / burst.dwell)).astype(np.intp)
        levels = np.append(burst.levels, self.level)[slot_indices.clip(-1, len(burst.levels))]
        drive = (levels - self._drive_scale.offset) / self._drive_scale.gain
        outputs = self._simulate_samples(drive, self.draw_key()) * self.is_enabled
        self.clock.advance_time(len(burst.levels) * burst.dwell)
        return self.apply_detector(np.interp(positions, samples + 1, outputs))
