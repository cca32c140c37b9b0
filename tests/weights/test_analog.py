import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

import hwnoise as hw
from hwnoise.inference.network import Network
from hwnoise.runfile.progress import watch_progress

parametrize_engines = pytest.mark.parametrize("final_op", ["Identity", "Neg"], ids=["chain", "graph"])
parametrize_paths = pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "generic"])


def read_layer(net, images, build_analog_layer, final_op="Identity", **fields):
    """Return the outputs of a single-layer model, its fraction of clipped readings, and the layer."""
    network = Network(net.append_node(final_op).build_model(), images)
    scores, clipped = network.build_engine([0]).compute_analog_scores(
        images, {0: build_analog_layer(network.layers[0].matrix, **fields)}
    )
    return (-scores if final_op == "Neg" else scores), clipped[0], network.layers[0]


def simulate_converters(weights, inputs, tile_inputs, dac_steps, adc_step, bound, max_halvings):
    """Simulate the converters in NumPy, one tile and one input vector at a time."""
    full_scale, total, clipped = np.abs(weights).max(), np.zeros((len(inputs), len(weights))), []
    for first in range(0, weights.shape[1], tile_inputs):
        cells = weights[:, first : first + tile_inputs].astype(float) / full_scale
        for out, vector in zip(total, inputs[:, first : first + tile_inputs], strict=True):
            for scale in np.abs(vector).max() * 2.0 ** np.arange(max_halvings + 1):
                drive = np.rint(vector / scale * dac_steps) / dac_steps if dac_steps else vector / scale
                if np.abs(readings := cells @ drive).max() <= bound:
                    break
            clipped.extend(np.abs(readings) > bound)
            clipped_readings = readings.clip(-bound, bound)
            out += (
                (np.rint(clipped_readings / adc_step) * adc_step if adc_step else clipped_readings)
                * scale
                * full_scale
            )
    return total, np.mean(clipped)


@given(
    tile_inputs=st.sampled_from([7, 16, 41, 512]),
    dac_steps=st.sampled_from([0.0, 3.0, 63.0, 2.0**17 - 1]),
    adc_steps=st.sampled_from([0, 7, 31]),
    bound=st.sampled_from([0.6, 12.0]),
    max_halvings=st.sampled_from([0, 1, 4]),
    final_op=st.sampled_from(["Identity", "Neg"]),
)
def test_converters_match_numpy(
    tile_inputs, dac_steps, adc_steps, bound, max_halvings, final_op, model_builder, build_analog_layer
):
    net = model_builder((41,)).append_dense(13, 41)
    images = net.draw_images(90)
    fields = {
        "tile_inputs": tile_inputs,
        "dac_steps": dac_steps,
        "bound": bound,
        "max_halvings": max_halvings,
    }
    fields["adc_step"] = bound / adc_steps if adc_steps else 0.0
    scores, clipped, layer = read_layer(net, images, build_analog_layer, final_op, **fields)
    expected, expected_clipped = simulate_converters(layer.matrix, images, **fields)
    # A value at the midpoint between two levels may round either way.
    assert np.mean(np.abs(scores - layer.bias - expected) < 1e-4 * np.abs(expected).max()) > 0.98
    assert clipped == pytest.approx(expected_clipped, abs=0.005)


@parametrize_engines
def test_a_convolution_scales_each_window_separately(final_op, model_builder, build_analog_layer):
    net = (
        model_builder((3, 5, 5))
        .append_conv(4, 3, 3, 3, pads=[1] * 4)
        .append_node("Flatten")
        .append_node("Clip")
    )
    images = net.draw_images(6)
    fields = {"tile_inputs": 10, "dac_steps": 7.0, "adc_step": 0.0, "bound": 12.0, "max_halvings": 0}
    scores, _, layer = read_layer(net, images, build_analog_layer, final_op, **fields)
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).transpose(0, 2, 3, 1, 4, 5)
    expected = simulate_converters(layer.matrix, windows.reshape(-1, 27), **fields)[0] + layer.bias
    np.testing.assert_allclose(scores, expected.reshape(6, 25, 4).swapaxes(1, 2).reshape(6, -1), atol=1e-3)


def test_sixteen_bit_sums_do_not_overflow(model_builder, build_analog_layer):
    for inputs in (60, 1000, 20_000):
        net = model_builder((inputs,))
        net.append_node("MatMul", net.add_constant(np.ones((inputs, 2), np.float32)))
        scores, _, _ = read_layer(net, np.ones((2, inputs), np.float32), build_analog_layer, dac_steps=127.0)
        np.testing.assert_allclose(scores, inputs, rtol=1e-4)


@parametrize_engines
@pytest.mark.parametrize("term", ["output", "reads", "reads and output", "neurons"])
@parametrize_paths
def test_each_noise_has_its_variance(term, is_fused, final_op, model_builder, build_analog_layer):
    net = model_builder((12,)).append_dense(7, 12)
    images = np.repeat(net.draw_images(1), 6000, axis=0)
    variances = net.random.uniform(0, 0.01, (7, 12))
    fields = {"tile_inputs": 6, "is_fused": is_fused} | (
        {"output_variance": 0.02} if "output" in term else {}
    )
    fields |= {"variances": variances} if "reads" in term else {}
    fields |= {"neuron_noise": (0.01, 0.02, 0.03)} if term == "neurons" else {}
    scores, _, layer = read_layer(net, images, build_analog_layer, final_op, **fields)
    clean, tile_peaks = layer.matrix @ images[0] + layer.bias, np.abs(images[0]).reshape(2, 6).max(axis=1)
    variance = ("output" in term) * 0.02 * np.sum((tile_peaks * np.abs(layer.matrix).max()) ** 2)
    variance += ("reads" in term) * variances @ images[0] ** 2
    variance += (term == "neurons") * (0.01 + 0.02 * np.abs(clean) + 0.03 * clean**2)
    deviates = (scores - clean) / np.sqrt(variance)
    assert stats.kstest(deviates.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_allclose(np.cov(deviates.T), np.eye(7), atol=4.5 * (2 / 6000) ** 0.5)
    assert len(np.unique(scores, axis=0)) == len(scores)


@parametrize_paths
def test_neuron_noise_comes_before_a_batch_norm(is_fused, model_builder, build_analog_layer):
    net = model_builder((3,)).append_dense(4, 3).append_batch_norm(4)
    gain, _, _, variance = (np.frombuffer(tensor.raw_data, np.float32) for tensor in net.constants[-4:])
    scores, _, _ = read_layer(
        net,
        np.zeros((5000, 3), np.float32),
        build_analog_layer,
        is_fused=is_fused,
        neuron_noise=(0.5, 0.0, 0.0),
    )
    np.testing.assert_allclose(scores.var(axis=0), 0.5 * gain**2 / variance, rtol=0.09)


def test_no_noise_is_the_digital_model_and_tiles_are_counted(lenet):
    run = hw.analog_inference(hw.open_device("generic", tile_inputs=128), *lenet, times=[0], trials=1)
    assert run.accuracy[0, 0] == run.clean_accuracy > 0.97
    assert run.tiles.tolist() == [1, 4, 7, 4]
    device = hw.open_device("generic", tile_inputs=128, tile_outputs=32)
    assert hw.analog_inference(device, *lenet, times=[0], trials=1).tiles.tolist() == [1, 2 * 4, 16 * 7, 4]


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ({}, {"dac_bits": 2}),
        ({}, {"adc_bits": 2}),
        ({}, {"adc_bound": 0.05, "bound_management": False}),
        ({}, {"output_noise": 1.5}),
        ({"d_read_a": 0.2}, {}),
        ({"d_write_a": 0.2}, {}),
    ],
)
def test_each_imperfection_reduces_accuracy(device, options, lenet):
    run = hw.analog_inference(
        hw.open_device("generic", seed=1, **device), *lenet, times=[0], trials=1, **options
    )
    assert run.accuracy[0, 0] < run.clean_accuracy - 0.1
    assert (run.clipped > 0).all() == ("adc_bound" in options)


def test_bound_management_avoids_clipping(lenet):
    run = hw.analog_inference(hw.open_device("generic"), *lenet, times=[0], trials=1, adc_bound=0.05)
    assert run.accuracy[0, 0] == run.clean_accuracy
    assert not run.clipped.any()


@pytest.mark.parametrize("scale", [1.0, 5.0])
def test_neuron_noise_gives_the_error_rate_of_theory(scale, model_builder):
    net = model_builder((2,))
    net.append_node("MatMul", net.add_constant(np.eye(2, dtype=np.float32)))
    images = np.tile(np.float32([2, 1]) * scale, (20_000, 1))
    device = hw.open_device("linear", seed=1, d_a=0.1, d_s=0.2, d_m=0.05)
    run = hw.analog_inference(
        device, net.build_model(), images, np.zeros(20_000), trials=2, neuron_scale=scale
    )
    expected = stats.norm.cdf(1 / np.sqrt(2 * 0.1 + 3 * 0.2 + 5 * 0.05))
    np.testing.assert_allclose(run.accuracy, expected, atol=4 * np.sqrt(expected * (1 - expected) / 20_000))
    assert run.accuracy[0, 0] != run.accuracy[0, 1]


def test_neuron_noise_from_a_twin_on_selected_layers(lenet, tmp_path):
    path = tmp_path / "twin.toml"
    path.write_text('format = "hwnoise-twin"\nversion = 1\n[neurons]\nd_a = 4.0\nd_flicker = 0.1\n')
    runs = [
        hw.analog_inference(
            hw.open_device("pcm", seed=1),
            *lenet,
            times=[0],
            trials=1,
            neurons=hw.open_device(path),
            noisy_layers=layer,
        )
        for layer in ("layer1", "layer10")
    ]
    assert runs[0].accuracy[0, 0] < 0.5
    assert runs[1].accuracy[0, 0] > 0.85
    assert "d_flicker" in runs[0].notes[0]


def test_drift_compensation_preserves_accuracy_over_time(lenet):
    compensated, uncompensated = (
        hw.analog_inference(
            hw.open_device("pcm", seed=1, drift_scale=4, drift_compensation=is_enabled), *lenet, trials=1
        )
        for is_enabled in (True, False)
    )
    assert compensated.times[-1] == 365 * 86_400
    assert uncompensated.accuracy[0, 0] > 0.95
    assert uncompensated.accuracy[-1, 0] < compensated.accuracy[-1, 0] - 0.2
    assert hw.analog_inference(hw.open_device("rram"), *lenet, trials=1).times[-1] == 86_400


@pytest.mark.parametrize(("device", "has_drift"), [("gaussian", False), ("optical", False), ("pcm", True)])
def test_a_note_reports_time_invariant_weights(device, has_drift, lenet):
    options = {"trials": 1, "layers": "layer10"}
    for run in (
        hw.analog_inference(hw.open_device(device), *lenet, times=86_400, **options),
        hw.weight_sweep(hw.open_device(device), *lenet, factors=1, time=86_400, **options),
    ):
        assert ("do not change with time" in str(run)) != has_drift


def test_an_interrupted_run_resumes_bit_for_bit_with_another_thread_count(lenet, tmp_path, monkeypatch):
    def run_inference(out=None):
        return hw.analog_inference(
            hw.open_device("pcm", seed=1), *lenet, times=[0, 1e6], trials=2, output_noise=0.5, out=out
        )

    def interrupt_run(kind, done, total):
        if done == 4:
            raise KeyboardInterrupt

    expected = run_inference()
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_run):
        run_inference(tmp_path / "run.h5")
    partial = hw.load_run(tmp_path / "run.h5")
    assert np.isnan(partial.accuracy).tolist() == [[False, False], [False, True]]
    assert "partial" in str(partial)
    assert partial.plot().get_xscale() == "symlog"
    monkeypatch.setenv("HWNOISE_THREADS", "1")
    assert hw.resume(tmp_path / "run.h5").to_json() == expected.to_json()


def test_a_bench_is_written_once_per_layer_and_trial(lenet, interruptible_device, tmp_path):
    synapses = interruptible_device.synapses
    synapses.stop_after = 3
    with pytest.raises(KeyboardInterrupt):
        hw.analog_inference(interruptible_device, *lenet, layers=[0, 3], trials=2, out=tmp_path / "run.h5")
    synapses.stop_after = None
    run = hw.resume(tmp_path / "run.h5", interruptible_device)
    assert synapses.estimated_shapes == [[(20, 25), (10, 500)] * 2, [(10, 500)]]
    written = np.concatenate([weights.ravel() for weights in synapses.written])
    assert np.array_equal(run.record.arrays["stored"][:, 0, 0].ravel(), written)
    assert run.accuracy.max() < run.clean_accuracy


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("pcm", {"dac_bits": 0}, "dac_bits must be greater than or equal to 2"),
        ("pcm", {"adc_bound": 0}, "adc_bound must be greater than 0"),
        ("pcm", {"output_noise": -0.1}, "output_noise must be"),
        ("pcm", {"times": [0, -1]}, "times must be zero or more"),
        ("rram", {"times": [1e7]}, "data end"),
        ("pcm", {"noisy_layers": "layer1"}, "pcm has no D_A, D_S or D_M"),
        ("pcm", {"neurons": "twin.toml"}, "neurons must be a device from open_device"),
        ("optical", {"noisy_layers": "fc"}, "choose from layer1"),
    ],
)
def test_invalid_options_are_rejected(device, options, message, lenet):
    with pytest.raises(hw.InputError, match=message):
        hw.analog_inference(hw.open_device(device), *lenet, **options)
