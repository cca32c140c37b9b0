"""The `Crossbar` contract: the mapping above it, an independent implementation, and the fused fast path."""

import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.device.crossbar import Crossbar, ProductReadings, ProgrammedTile
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource, generator
from hwnoise.device.mapping.converters import build_readout
from hwnoise.device.mapping.stored_tiles import StateCache, build_tiled_matrix
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.synapse_crossbar import SynapseTile
from hwnoise.inference.network import Network
from hwnoise.runfile.progress import watch_progress


@dataclass
class NumpyCrossbar(Crossbar):
    """Each programming adds Gaussian level errors. Outputs decay with time and clip at `bound`."""

    max_shape: tuple[int, int] = (32, 64)
    weight_noise: float = 0.0
    bound: float = np.inf
    has_signed_weights: bool = True
    has_signed_inputs: bool = True
    has_converters: bool = True
    retains_tiles: bool = True
    keys: list[int] = field(default_factory=list)
    thread_ids: set[int] = field(default_factory=set)
    estimated_shapes: list[tuple[int, int]] = field(default_factory=list)

    def log_write_estimate(self, shapes):
        self.estimated_shapes += shapes

    def program_tile(self, levels, key):
        assert np.all(np.less_equal(levels.shape, self.max_shape))
        assert -1.0 * self.has_signed_weights <= levels.min() <= levels.max() <= 1
        self.keys.append(key)
        return NumpyTile(self, generator(key).normal(levels, self.weight_noise), len(self.keys))


@dataclass
class NumpyTile(ProgrammedTile):
    crossbar: NumpyCrossbar
    levels: np.ndarray
    write_index: int
    pulse_count = 3

    def multiply_inputs(self, inputs, key, time=0.0):
        assert self.crossbar.retains_tiles or self.write_index == len(self.crossbar.keys)
        assert -1.0 * self.crossbar.has_signed_inputs <= inputs.min() <= inputs.max() <= 1
        self.crossbar.thread_ids.add(threading.get_ident())
        values, bound = inputs @ self.levels.T / (1 + time), self.crossbar.bound
        return ProductReadings(values.clip(-bound, bound), np.mean(np.abs(values) > bound, axis=1))


def open_crossbar_device(mapping=None, **settings):
    mapping = mapping and MappingSettings.parse(mapping)
    return Device("numpy", "emulator", KeySource(1), crossbar=NumpyCrossbar(**settings), mapping=mapping)


@given(
    shape=st.tuples(*[st.integers(1, 12)] * 2),
    max_shape=st.tuples(*[st.integers(1, 14)] * 2),
    traits=st.fixed_dictionaries(
        dict.fromkeys(("has_signed_weights", "has_signed_inputs", "retains_tiles"), st.booleans())
    ),
    mapping=st.fixed_dictionaries(
        {
            "mapping": st.sampled_from(["differential", "offset"]),
            "scaling": st.sampled_from(["tile", "channel"]),
            "cells_per_weight": st.integers(1, 2),
            "drift_compensation": st.booleans(),
        }
    ),
)
def test_tiles_sum_to_the_matrix_product(shape, max_shape, traits, mapping):
    random, device = np.random.default_rng(0), open_crossbar_device(mapping, max_shape=max_shape, **traits)
    weights, inputs = random.normal(0, 5, shape), random.normal(0, 9, (3, shape[1]))
    matrix, time = hw.program_matrix(device, weights), float(mapping["drift_compensation"])
    np.testing.assert_allclose(matrix.multiply_inputs(inputs, time), inputs @ weights.T, atol=1e-10)
    np.testing.assert_allclose(matrix.read_weights(time), weights, atol=1e-10)
    assert matrix.tile_count == np.prod(np.ceil(np.divide(shape, max_shape)))
    assert len(set(device.crossbar.keys)) == len(device.crossbar.estimated_shapes)
    assert matrix.pulse_count == 3 * len(device.crossbar.keys)


def test_clipped_fractions_are_weighted_by_tile_output_count():
    weights = [[1, 1], [0.1, 1], [0.1, 1], [1, 1]]
    matrix = hw.program_matrix(open_crossbar_device(max_shape=(3, 1), bound=0.5), weights)
    matrix.multiply_inputs([[1, 0]])
    assert matrix.clipped_fraction == pytest.approx(2 / 8)


def test_an_exact_crossbar_gives_the_clean_accuracy(lenet, monkeypatch):
    monkeypatch.setenv("HWNOISE_THREADS", "4")
    device = open_crossbar_device()
    run = hw.analog_inference(device, *lenet, times=[0, 1e4], trials=1)
    assert run.accuracy[0, 0] == run.clean_accuracy > 0.97
    assert run.accuracy[1, 0] < 0.5
    assert run.tiles.tolist() == [1, 2 * 8, 16 * 13, 8]
    assert len(set(device.crossbar.keys)) == run.tiles.sum()
    assert device.crossbar.thread_ids == {threading.get_ident()}


@pytest.mark.parametrize("final_op", ["Identity", "Neg"], ids=["chain", "graph"])
def test_a_reused_array_is_programmed_once_per_tile(final_op, model_builder):
    net = model_builder((2, 5, 5)).append_conv(4, 2, 3, 3).append_node("Relu").append_node("Flatten")
    model, images = net.append_dense(5, 36).append_node(final_op).build_model(), net.draw_images(700)
    labels, settings = hw.classify(model, images), {"max_shape": (4, 8), "has_signed_weights": False}
    devices = [
        open_crossbar_device(retains_tiles=flag, weight_noise=0.1, **settings) for flag in (True, False)
    ]
    expected, run = (hw.analog_inference(device, model, images, labels, trials=2) for device in devices)
    assert run.accuracy.tolist() == expected.accuracy.tolist()
    assert 0.5 < run.accuracy.max() < 1
    assert devices[1].crossbar.keys == devices[0].crossbar.keys
    assert run.pulse_counts.tolist() == [[3 * 2 * count] * 2 for count in run.tiles]


def test_a_weight_sweep_measures_a_crossbar_with_one_hot_inputs(lenet):
    device = open_crossbar_device(max_shape=(10, 500), weight_noise=0.05)
    sweep = hw.weight_sweep(device, *lenet, layers="layer10", factors=[1], trials=1)
    full_scale = np.abs(hw.list_layers(lenet[0])[-1].matrix).max()
    assert sweep.rms_error.item() == pytest.approx(0.05 * full_scale, rel=0.04)
    assert "one-hot" in str(sweep)


def test_a_run_on_a_noisy_crossbar_resumes_bit_for_bit(lenet, tmp_path):
    def interrupt_run(kind, done, total):
        if done == 2:
            raise KeyboardInterrupt

    settings, path = {"weight_noise": 0.4, "bound": 1.0}, tmp_path / "run.h5"
    expected = hw.analog_inference(open_crossbar_device(**settings), *lenet, trials=2)
    assert expected.accuracy.max() < expected.clean_accuracy - 0.1
    assert (expected.clipped > 0).all()
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_run):
        hw.analog_inference(open_crossbar_device(**settings), *lenet, trials=2, out=path)
    with pytest.raises(hw.InputError, match="crossbar_shape"):
        hw.resume(path, open_crossbar_device(max_shape=(8, 8), **settings))
    assert hw.resume(path, open_crossbar_device(**settings)).to_json() == expected.to_json()


@pytest.mark.parametrize(("final_op", "layer_index"), [("Identity", 0), ("Identity", 1), ("Neg", 0)])
@pytest.mark.parametrize("mapping", ["differential", "offset"])
@pytest.mark.parametrize(("weight_slices", "input_slices"), [(1, 1), (3, 1), (1, 6), (2, 2)])
@pytest.mark.parametrize("backend", ["synapses", "crossbar"])
def test_the_fused_path_equals_the_generic_path(
    backend, weight_slices, input_slices, mapping, layer_index, final_op, model_builder
):
    net = model_builder((3, 6, 6)).append_conv(7, 3, 3, 3, pads=[1] * 4).append_batch_norm(7)
    net.append_node("Relu").append_node("Flatten").append_dense(5, 252).append_node(final_op)
    network = Network(net.build_model(), net.draw_images(70))
    engine, weights = network.build_engine([layer_index]), network.layers[layer_index].matrix
    settings = {"tile_outputs": 3, "tile_inputs": 10, "mapping": mapping, "weight_slices": weight_slices}
    # Write errors depend on the keys, which differ between one programming of a layer and one per tile.
    errors = {"d_write_a": 0.01, "off_level": 0.1} if backend == "synapses" else {}
    stored = hw.open_device("generic", **settings, **errors).synapses.program(weights, 1)
    # Halving applies to all outputs that one call reads, so it depends on max_shape[0].
    converters = {"dac_bits": 7, "adc_bits": 7, "adc_bound": 0.5377, "output_noise": 0.0}
    readout = build_readout(converters | {"input_slices": input_slices, "bound_management": bool(errors)})
    readout = readout._replace(max_halvings=min(1, readout.max_halvings))
    fused = SynapseTile(StateCache(stored, weights), 10, readout)
    if backend == "crossbar":
        device = open_crossbar_device(settings, has_signed_weights=False, has_converters=False)
        stored = device.matrix_store.program(weights, 1)
    (expected, expected_clipped), (scores, clipped) = (
        engine.compute_analog_scores(network.images, {layer_index: AnalogLayer(matrix, 2)})
        for matrix in (fused, build_tiled_matrix(stored, weights, 10, readout))
    )
    # The fused path rounds weights to 16 bits, so a reading near a tie may differ by one ADC level.
    assert np.median(np.abs(scores - expected)) < 1e-3 * np.abs(expected).max()
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-2 * np.abs(expected).max())
    assert clipped[layer_index] == pytest.approx(expected_clipped[layer_index], abs=1e-3)
    assert clipped[layer_index] > 0.002


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"adc_bits": 8}, "adc_bits does not apply to numpy"),
        ({}, {"output_noise": 0.1}, "output_noise does not apply to numpy"),
        ({"max_shape": (4, 0)}, {}, r"max_shape\[1\] must be at least 1"),
        ({"mapping": {"tile_inputs": 65}}, {}, "tile_inputs=65 is too large for the array, which has 32"),
    ],
)
def test_invalid_settings_are_rejected(settings, options, message, lenet):
    with pytest.raises(hw.InputError, match=message):
        hw.analog_inference(open_crossbar_device(**settings), *lenet, **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.zeros((4, 1)), r"shape \(4, 2\), not \(4, 1\)"), (np.full((4, 2), np.nan), "must be finite")],
)
def test_invalid_readings_are_rejected(values, message, monkeypatch):
    monkeypatch.setattr(NumpyTile, "multiply_inputs", lambda *arguments: ProductReadings(values))
    with pytest.raises(hw.InputError, match=message):
        hw.program_matrix(open_crossbar_device(), np.ones((2, 3))).multiply_inputs(np.ones((4, 3)))
