"""Neurons that follow a `NeuronModel`."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.device.keys import Key, KeySource, derive_key, generator
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Layout, NeuronSequence, Readings, Scale
from hwnoise.physics.noise_terms import TERMS_BY_SETTING

if TYPE_CHECKING:
    from hwnoise.emulator.neurons.data import Grid, Physics

_MAX_VALUES = 2**28
"""The limit on repeats times neurons in one sequence: 1 GiB of state."""
_ADC_SIGMAS, _ADC_MARGIN = 4, 0.02
_UNSCALED = Scale(), Scale()
_TIMING_SETTINGS = ("layout", "step_time", "slot_time", "guard_slots")
_METER_SETTINGS = ("dark", *(name for name, term in TERMS_BY_SETTING.items() if term.kind == "meter"))


class EmulatedNeurons(ModelledNeurons):
    scarce_readings = False

    def __init__(self, model: NeuronModel, keys: KeySource, scales: tuple[Scale, Scale] = _UNSCALED) -> None:
        super().__init__(keys)
        self.model, self.drive_range = model, model.drive_range
        self.layout = Layout(model.layout, model.min_step_time, model.slot_time, model.guard_slots)
        self.drive_scale, self.response_scale = scales
        if model.adc_bits and not model.adc_range and model.drive_range:
            self.model = model.replace(adc_range=self._compute_adc_range(model.drive_range))

    def _compute_adc_range(self, drive_range: tuple[float, float]) -> tuple[float, float]:
        """Return the range of the response over `drive_range`, with a margin for the noise at each limit."""
        model = self.model
        # A memristor's state can only reduce its current.
        changes = {"memory_share": 0.0} if model.transfer == "memristor" else {}
        static_neurons = self.replace_model(model.replace(adc_bits=None, **changes))
        outputs = static_neurons.compute_noise_free_output(np.linspace(*drive_range, 257))
        sigmas = np.sqrt(model.compute_total_variance(outputs))
        margins = _ADC_SIGMAS * sigmas + _ADC_MARGIN * (np.ptp(outputs) or 1.0)
        return float(np.min(outputs - margins)) + model.dark, float(np.max(outputs + margins)) + model.dark

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        # Deferred, so that a device opened only for its synapses does not load the neuron kernels.
        from hwnoise.emulator.neurons.physics import make_grid, make_physics
        from hwnoise.emulator.neurons.sequence import EmulatedSequence

        model, key = self.model, validate_integer("key", key, 0, 2**64 - 1)
        grid = make_grid(model, key, validate_integer("repeats", repeats), validate_integer("n", n))
        if grid.repeats * grid.stride > _MAX_VALUES:
            raise InputError(f"repeats={repeats:,} and n={n:,} exceed the {_MAX_VALUES:,} values per step.")
        has_spread = model.d_gain or model.d_offset or model.dead_fraction
        spread = self.draw_frozen_spread(grid.stride) if has_spread else (np.zeros(0), np.zeros(0))
        rest_output = self._rest_output if model.bandwidth or model.impulse_response else 0.0
        physics = make_physics(model, grid, spread, self.rest_drive, rest_output)
        return EmulatedSequence(self, grid, self._extend_physics(physics, grid))

    def _extend_physics(self, physics: Physics, grid: Grid) -> Physics:
        """Return `physics` with any parameters that a subclass has beyond the model."""
        return physics

    def read_dark(self, key: Key, count: int) -> Readings:
        meter = NeuronModel.parse(self.model.model_dump(include={*_METER_SETTINGS, *_TIMING_SETTINGS}))
        return EmulatedNeurons(meter, self.keys).start(key, 1, count).step(np.zeros((1, count)))

    def replace_model(self, model: NeuronModel) -> EmulatedNeurons:
        return EmulatedNeurons(model, self.keys, (self.drive_scale, self.response_scale))

    def compute_noise_free_output(self, drive: ArrayLike) -> Array:
        return self.build_noise_free_curve()(validate_array("drive", drive))

    def build_noise_free_curve(self) -> Callable[[Array], Array]:
        start = cache(lambda size: self._settled.start(0, 1, size))
        return lambda drives: start(drives.size).step(drives.reshape(1, -1)).values.reshape(drives.shape)

    def draw_frozen_spread(self, neuron_count: int) -> tuple[Array, Array]:
        """Return each neuron's gain and offset, which do not depend on `neuron_count` or on other terms."""
        model, device_key = self.model, derive_key(self.keys.seed, "device")
        deviates = generator(derive_key(device_key, "spread")).standard_normal((neuron_count, 2))
        alive = ~model.select_dead_neurons(generator(derive_key(device_key, "dead")).random(neuron_count))
        return alive * (1 + model.d_gain**0.5 * deviates[:, 0]), alive * model.d_offset**0.5 * deviates[:, 1]

    @cached_property
    def _settled(self) -> EmulatedNeurons:
        """Noise-free neurons whose step is so long that every state has settled."""
        timing = {"layout": "parallel", "slot_time": 1.0, "guard_slots": 0, "step_time": 1e30}
        return self.replace_model(self.model.disable_all_terms().replace(dark=0, drive_range=None, **timing))

    @cached_property
    def _rest_output(self) -> float:
        return float(self.compute_noise_free_output(self.rest_drive))
