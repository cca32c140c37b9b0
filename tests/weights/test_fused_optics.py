"""The fused path of the photonic cores, compared with their `multiply_inputs` in NumPy."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.device.mapping.stored_tiles import build_tiled_matrix
from hwnoise.inference.engines import analog_products
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.network import Network
from hwnoise.physics.readout import Readout

FROZEN_ERRORS = {
    "mzi_mesh": {"d_phase": 0.05, "insertion_loss": 0.1},
    "microring": {"d_tuning": 0.01, "channel_spacing": 8},
}
MAPPINGS = [{}, {"mapping": "offset"}, {"weight_slices": 2}, {"cells_per_weight": 2}]
READOUTS = [
    Readout(),
    Readout(dac_steps=63.0),
    Readout(dac_steps=63.0, input_slice_count=2, input_base=8.0),
    Readout(bound=0.7),
    Readout(bound=0.7, max_halvings=2),
]


def run_both_paths(net, images, preset, readout, **device_settings):
    """Return (scores, clipped fractions) from the fused path and from the generic one."""
    synapses = hw.open_device(preset, **FROZEN_ERRORS[preset], **device_settings).synapses
    network, layers = Network(net.build_model(), images), {}
    for index, layer in enumerate(network.layers):
        stored = synapses.program(layer.matrix, index)
        layers[index] = AnalogLayer(build_tiled_matrix(stored, layer.matrix, None, readout), index)
    engine = network.build_engine(list(layers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(analog_products, "GenericProduct", None)
        fused = engine.compute_analog_scores(images, layers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(analog_products, "is_optical", lambda matrix: False)
        return fused, engine.compute_analog_scores(images, layers)


@given(
    st.sampled_from(list(FROZEN_ERRORS)),
    st.sampled_from(MAPPINGS),
    st.sampled_from(READOUTS),
    st.integers(3, 20),
    st.integers(2, 13),
    st.sampled_from([1, 2]),
    st.sampled_from([None, 1e15]),
)
def test_outputs_match_with_negligible_noise(
    model_builder, preset, mapping, readout, tile_inputs, tile_outputs, group_count, photon_count
):
    net = model_builder((2, 4, 3)).append_conv(12, 2 // group_count, 3, 3, pads=[1] * 4, group=group_count)
    net.append_batch_norm(12).append_node("Flatten")
    if group_count > 1:  # the generic path also halves an input for the outputs of the other group
        readout = readout._replace(max_halvings=0)
    sizes = {"tile_inputs": tile_inputs, "tile_outputs": tile_outputs}
    noise = {"photons_per_multiplication": photon_count, "thermal_noise": False} if photon_count else {}
    if preset == "mzi_mesh":  # the signal's shot noise is relative to the oscillator's power
        noise["local_oscillator_power"] = 10
    (actual, actual_clipped), (expected, expected_clipped) = run_both_paths(
        net, net.draw_images(19), preset, readout, **mapping, **sizes, **noise
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4 * np.abs(expected).max())
    if group_count == 1:
        assert actual_clipped == pytest.approx(expected_clipped, abs=1e-3)


SHOT_NOISE = {"photons_per_multiplication": 30, "thermal_noise": False}
WEAK_OSCILLATOR = {"local_oscillator_power": 3e-9}
THERMAL_NOISE = {"photons_per_multiplication": 1e4, "shot_noise": False}


@pytest.mark.parametrize(
    ("preset", "noise", "readout"),
    [
        ("microring", SHOT_NOISE, Readout()),
        ("microring", SHOT_NOISE | {"cells_per_weight": 2, "weight_slices": 2}, READOUTS[2]),
        ("microring", THERMAL_NOISE, Readout(dac_steps=63.0, output_variance=0.05)),
        ("microring", {"rin": -110, "cells_per_weight": 2}, Readout(dac_steps=63.0)),
        ("mzi_mesh", SHOT_NOISE | WEAK_OSCILLATOR, Readout(dac_steps=63.0)),
        ("mzi_mesh", SHOT_NOISE | WEAK_OSCILLATOR | {"cells_per_weight": 3, "mapping": "offset"}, Readout()),
        ("mzi_mesh", THERMAL_NOISE, READOUTS[2]),
        ("mzi_mesh", {"rin": -110}, Readout()),
    ],
)
def test_noise_has_the_same_mean_and_covariance(model_builder, preset, noise, readout):
    net, count = model_builder((7,)).append_dense(9, 7), 20_000
    # The first tile's inputs have both signs, and the second tile's are positive.
    images = np.tile(np.float32([0.9, -0.5, 0.1, -1.3, 0.7, 0.2, 1.1]), (count, 1))
    (actual, _), (expected, _) = run_both_paths(
        net, images, preset, readout, tile_inputs=4, tile_outputs=6, **noise
    )
    mean, deviation = expected.mean(axis=0, dtype=float), expected.std(axis=0, dtype=float)
    actual, expected = (actual - mean) / deviation, (expected - mean) / deviation
    # Five standard errors of the difference of two samples.
    assert np.abs(actual.mean(axis=0)).max() < 5 * np.sqrt(2 / count)
    np.testing.assert_allclose(np.cov(actual.T), np.cov(expected.T), rtol=0, atol=5 * np.sqrt(4 / count))
