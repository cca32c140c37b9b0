"""The protocol of neurons whose model is known: an emulator's or a twin's."""

from abc import abstractmethod
from collections.abc import Callable

from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.channel_model import ChannelModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Neurons


class ModelledNeurons(Neurons):
    model: NeuronModel
    channels: ChannelModel | None = None
    """If set, `model` describes the mean of these channels."""

    @abstractmethod
    def replace_model(self, model: NeuronModel) -> ModelledNeurons:
        """Return the same neurons with other parameters, such as one noise term disabled."""

    @abstractmethod
    def draw_frozen_spread(self, neuron_count: int) -> tuple[Array, Array]:
        """Return each neuron's fixed gain and offset relative to the noise-free output."""

    @abstractmethod
    def compute_noise_free_output(self, drive: ArrayLike) -> Array:
        """Return the settled output x for each drive, measured from the dark level."""

    def build_noise_free_curve(self) -> Callable[[Array], Array]:
        """Return `compute_noise_free_output` as a function for repeated calls from one thread."""
        return self.compute_noise_free_output


def require_model(neurons: Neurons) -> ModelledNeurons:
    if not isinstance(neurons, ModelledNeurons):
        raise InputError(
            "This needs an emulator or a twin, without remedies, but device is a bench or has averaging, "
            "pooling or ghost set; for a bench, calibrate it and use its twin."
        )
    return neurons
