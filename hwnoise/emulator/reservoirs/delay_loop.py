"""An emulated delay loop: one nonlinear element with delayed feedback, multiplexed into virtual nodes."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.keys import Key, KeySource
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.modelled_source import ModelledSource
from hwnoise.device.neuron_model import FILTER_TERM, NOISE_TERMS, NeuronModel
from hwnoise.device.state_source import StateSequence, StateSource
from hwnoise.emulator.neurons.neurons import EmulatedNeurons

if TYPE_CHECKING:
    from hwnoise.emulator.reservoirs.loop_sequence import LoopProgram

_MAX_SAMPLES = 2**24
"""The limit on the samples of one delay, and on the samples of one step times the input count."""
_MAX_INPUT = 1e12
_SATURATING_DRIVE = 4.0


class DelayLoop(ModelledSource):
    """The state source of the `delay_loop` preset. `LoopModel` gives its equation.

    The DAC acts on the masked input. The dark level, `d_floor` and the ADC act on the readings, outside the
    loop. Every other term of `neuron` is inside the loop, and its tick is one sample. `seed` determines the
    spread between the nodes.
    """

    def __init__(self, model: LoopModel, neuron: NeuronModel, seed: int = 0) -> None:
        if neuron.layout != "multiplexed":
            raise InputError(
                f"A delay loop is one element, so layout must be multiplexed, not {neuron.layout}."
            )
        self.model, self.neuron, self._seed = model, _resolve_adc_range(model, neuron), seed
        self.slots_per_step = neuron.count_slots_per_step(1, model.node_count)
        """The nodes, the guard slots, and the idle slots that fill `step_time`."""
        self.delay_nodes = model.delay_nodes or self.slots_per_step + 1
        sample_count = max(self.delay_nodes, self.slots_per_step * model.input_count) * model.samples_per_node
        if sample_count > _MAX_SAMPLES:
            raise InputError(
                f"A delay of {self.delay_nodes:,} slots and a step of {self.slots_per_step:,} slots need "
                f"{sample_count:,} samples at samples_per_node={model.samples_per_node} and "
                f"input_count={model.input_count}; the limit is {_MAX_SAMPLES:,}."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_program"}

    @property
    def node_count(self) -> int:
        return self.model.node_count

    @property
    def input_count(self) -> int:
        return self.model.input_count

    @property
    def input_range(self) -> tuple[float, float] | None:
        return self.model.input_range

    @property
    def noise_terms(self) -> Mapping[str, Mapping[str, Any]]:
        # The filter couples neighbouring nodes, so it is part of the loop's dynamics.
        return {term: settings for term, settings in NOISE_TERMS.items() if term != FILTER_TERM}

    def get_settings(self) -> Mapping[str, Any]:
        return dict(self.neuron) | dict(self.model)

    def replace_settings(self, **changes: Any) -> DelayLoop:
        loop_changes = {name: changes.pop(name) for name in list(changes) if name in LoopModel.model_fields}
        return DelayLoop(self.model.replace(**loop_changes), self.neuron.replace(**changes), self._seed)

    def adapt_input_count(self, input_count: int) -> StateSource:
        if input_count == self.input_count or not isinstance(self.model.mask, str):
            return self
        return self.replace_settings(input_count=input_count)

    def resize_nodes(self, node_count: int) -> StateSource | None:
        """Lengthen the delay with the step, so that it couples the same neighbours."""
        if not isinstance(self.model.mask, str):
            return None
        added_slots = self.neuron.count_slots_per_step(1, node_count) - self.slots_per_step
        return self.replace_settings(node_count=node_count, delay_nodes=self.delay_nodes + added_slots)

    def validate_inputs(self, inputs: ArrayLike) -> Array:
        series = super().validate_inputs(inputs)
        if (magnitude := max(series.max(), -series.min())) >= _MAX_INPUT:
            raise InputError(f"inputs must be below {_MAX_INPUT:g} in magnitude, but reach {magnitude:g}.")
        return series

    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        from hwnoise.emulator.reservoirs.loop_sequence import LoopSequence

        key, repeat_count = (
            validate_integer("key", key, 0, 2**64 - 1),
            validate_integer("repeat_count", repeat_count),
        )
        return LoopSequence(self._program, self.validate_inputs, key, repeat_count)

    @cached_property
    def _program(self) -> LoopProgram:
        # Deferred, so that opening a device does not load Numba.
        from hwnoise.emulator.reservoirs.loop_sequence import LoopProgram

        spread, settings = None, self.model.model_dump(include={"d_gain", "d_offset", "dead_fraction"})
        if any(settings.values()):
            nodes = EmulatedNeurons(NeuronModel.parse(settings), KeySource(self._seed))
            spread = nodes.draw_frozen_spread(self.node_count)
        return LoopProgram(self.model, self.neuron, self.slots_per_step, self.delay_nodes, spread)


def _resolve_adc_range(model: LoopModel, neuron: NeuronModel) -> NeuronModel:
    """Give an ADC without a range that of the neuron's output, centred on the dark level if AC-coupled."""
    if not neuron.adc_bits or neuron.adc_range:
        return neuron
    is_bounded = neuron.transfer in ("mach_zehnder", "tanh", "sigmoid", "table")
    half_range = max(_SATURATING_DRIVE, 2 * neuron.v_pi) + abs(neuron.bias) if is_bounded else 1.0
    bounded = neuron.replace(drive_range=neuron.drive_range or (-half_range, half_range))
    minimum, maximum = EmulatedNeurons(bounded, KeySource(0)).model.adc_range or (-1.0, 1.0)
    if model.highpass_frequency:
        minimum, maximum = neuron.dark - (maximum - minimum), neuron.dark + (maximum - minimum)
    return neuron.replace(adc_range=(minimum, maximum))
