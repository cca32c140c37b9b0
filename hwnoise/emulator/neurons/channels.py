"""The neurons of a parallel bench's twin: a `NeuronModel` with a curve and noise for each channel."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.channel_model import ChannelModel
from hwnoise.device.keys import Key, KeySource
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import NeuronSequence, Scale
from hwnoise.emulator.neurons.neurons import EmulatedNeurons
from hwnoise.physics.white_noise import LAW_TERMS

if TYPE_CHECKING:
    from hwnoise.emulator.neurons.data import Grid, Physics

FIXED_SETTINGS = ("transfer", "table_drive", "table_response", "layout")
"""The settings that the channels' curves replace."""


class ChannelNeurons(EmulatedNeurons):
    """`model` describes the mean channel. Neuron i is channel i, and the other channels are at rest."""

    channels: ChannelModel

    def __init__(
        self, model: NeuronModel, keys: KeySource, scales: tuple[Scale, Scale], channels: ChannelModel
    ) -> None:
        if (model.layout, model.transfer) != ("parallel", "table"):
            raise InputError(
                f"Channels need layout=parallel and transfer=table, not {model.layout} and {model.transfer}."
            )
        self.channels, self.channel_count = channels, channels.channel_count
        super().__init__(model, keys, scales)

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        self.check_neuron_count(n)
        return super().start(key, repeats, n)

    def replace_model(self, model: NeuronModel) -> ChannelNeurons:
        return ChannelNeurons(model, self.keys, (self.drive_scale, self.response_scale), self.channels)

    def build_noise_free_curve(self) -> Callable[[Array], Array]:
        """Return the mean channel's curve."""
        return EmulatedNeurons(self.model, self.keys).build_noise_free_curve()

    def read_dark_frames(self, key: Key, frame_count: int) -> Array:
        return np.tile(self.channels.dark + self.model.dark, (frame_count, 1))

    def _extend_physics(self, physics: Physics, grid: Grid) -> Physics:
        from hwnoise.emulator.neurons.data import Channels

        model, channels, count = self.model, self.channels, grid.width
        sources = channels.crosstalk_sources[:count].astype(np.uint32)
        weights = model.gain * channels.crosstalk_weights[:count]
        stray_light = model.gain * channels.stray_light[:count] / channels.channel_count
        # The light of the unused channels is constant, so it becomes part of the offsets.
        rest = channels.evaluate_curves(np.full(channels.channel_count, self.rest_drive + model.bias))
        rest[:count] = 0
        offsets = model.gain * channels.offsets[:count] + (weights * rest[sources]).sum(axis=1)
        law = np.array([getattr(model, name) for name in LAW_TERMS])[:, None] * channels.law_factors
        loadings = np.sqrt([model.d_a_common, model.d_m_common])[:, None, None] * channels.loadings
        (low, high), is_used = channels.drive_range, sources < count

        def pack_array(array: Array) -> Array:
            return np.array(array[..., :count], np.float32, order="C")

        packed = Channels(
            segments=channels.segments[:count],
            min_drive=low - model.bias,
            segments_per_unit=channels.segments.shape[1] / (high - low),
            sources=np.ascontiguousarray(sources * is_used),
            weights=np.array(weights * is_used, np.float32, order="C"),
            offsets=pack_array(offsets + stray_light * rest.sum()),
            stray_light=pack_array(stray_light),
            law=pack_array(law if law.any() else law[:0]),
            loadings=pack_array(loadings[:, loadings.any(axis=(0, 2))]),
            dark=pack_array(channels.dark),
            reading_range=pack_array(channels.reading_range),
        )
        terms = physics.noise.terms._replace(**dict.fromkeys((*LAW_TERMS, "d_a_common", "d_m_common"), 0.0))
        return physics._replace(channels=packed, noise=physics.noise._replace(terms=terms))
