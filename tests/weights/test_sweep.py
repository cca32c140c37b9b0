import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import hwnoise as hw
from hwnoise.experiments.weights import sweep as sweep_module, sweep_execution
from hwnoise.inference.graph import load_model
from hwnoise.inference.layers import list_layers
from hwnoise.inference.network import Network
from hwnoise.kernels import simd
from hwnoise.runfile.progress import watch_progress


def run_gaussian_sweep(*classifier_inputs, seed=1, **options):
    return hw.weight_sweep(
        hw.open_device("gaussian", seed=seed), *classifier_inputs, **{"trials": 2} | options
    )


def compute_weight_error(sweep, layer, factor, trial):
    name = sweep.layers[layer]
    models = sweep.model, sweep.perturbed_model(layer, factor, trial)
    before, after = (next(entry for entry in list_layers(model) if entry.name == name) for model in models)
    return after.matrix - before.matrix


def test_lenet_scores_match_onnx_runtime(lenet, run_onnx_runtime):
    path, images, _ = lenet
    scores = Network(load_model(path), images).build_engine().compute_scores(images)
    np.testing.assert_allclose(
        np.exp(scores) / np.exp(scores).sum(1, keepdims=True), run_onnx_runtime(path, images), atol=2e-5
    )


@pytest.mark.parametrize("fresh_draws", [False, True])
def test_lenet_accuracy_matches_perturbed_models(fresh_draws, lenet, run_onnx_runtime):
    _, images, labels = lenet
    sweep = run_gaussian_sweep(*lenet, factors=[4, 0.6], fresh_draws=fresh_draws)
    assert sweep.layers == ["layer1", "layer4", "layer8", "layer10"]
    assert sweep.accuracy.shape == (4, 2, 2)
    for index in np.ndindex(sweep.accuracy.shape):
        expected = np.mean(run_onnx_runtime(sweep.perturbed_model(*index), images).argmax(axis=1) == labels)
        assert sweep.accuracy[index] == expected


def test_factors_use_one_draw_unless_fresh_draws_is_set(lenet):
    single_draw, redrawn = (
        run_gaussian_sweep(*lenet, factors=[1, 3], layers="layer4", fresh_draws=flag)
        for flag in (False, True)
    )
    np.testing.assert_allclose(
        compute_weight_error(single_draw, 0, 1, 0), 3 * compute_weight_error(single_draw, 0, 0, 0), atol=1e-6
    )
    for first, second in [
        (compute_weight_error(redrawn, 0, 0, 0), compute_weight_error(redrawn, 0, 1, 0)),
        (compute_weight_error(single_draw, 0, 0, 0), compute_weight_error(single_draw, 0, 0, 1)),
    ]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / first.size**0.5
    assert single_draw.rms_error[0, 0, 1] == pytest.approx(
        np.sqrt(np.mean(compute_weight_error(single_draw, 0, 0, 1) ** 2)), rel=1e-5
    )


def test_seeded_run_is_independent_of_thread_count_and_layer_selection(lenet, monkeypatch):
    reference = run_gaussian_sweep(*lenet, factors=[1, 5])
    monkeypatch.setenv("HWNOISE_THREADS", "1")
    subset = run_gaussian_sweep(*lenet, factors=[1, 5], layers=["layer10", 0])
    assert subset.layers == ["layer10", "layer1"]
    assert np.array_equal(subset.accuracy, reference.accuracy[[3, 0]])
    assert not np.array_equal(run_gaussian_sweep(*lenet, factors=[1, 5], seed=2).accuracy, reference.accuracy)


def test_error_free_device_matches_clean_accuracy(lenet):
    sweep = hw.weight_sweep(hw.open_device("generic"), *lenet, factors=[1, 10], trials=1)
    assert sweep.clean_accuracy > 0.97
    assert (sweep.accuracy == sweep.clean_accuracy).all()
    assert [factor for _, factor in sweep.ranking()] == [None] * 4


def test_time_reads_the_drifted_weights(lenet):
    options = {"factors": [1], "trials": 1, "layers": "layer4"}
    errors = [
        hw.weight_sweep(hw.open_device("pcm", seed=1), *lenet, time=time, **options).rms_error
        for time in (0, 3e7)
    ]
    assert errors[1] > 1.2 * errors[0]


def test_interval_and_ranking(lenet):
    sweep = run_gaussian_sweep(*lenet, factors=[2, 1, 4], trials=3)
    band, trials = sweep.interval(), sweep.accuracy[1, 2]
    bounds = stats.t.interval(0.95, 2, trials.mean(), stats.sem(trials))
    assert (band.low[1, 2], band.high[1, 2]) == pytest.approx(np.clip(bounds, 0, 1))
    drops = [[0.2, 0.0, 0.0], [0.5, 0.4, 0.6], [0.01, 0.0, 0.02], [0.05, 0.0, 0.25]]
    sweep.record.arrays["accuracy"][:] = sweep.clean_accuracy - np.array(drops)[..., None]
    names, factors = zip(*sweep.ranking(loss=0.1), strict=True)
    assert names == ("layer4", "layer1", "layer10", "layer8")
    assert factors == pytest.approx((0.25, 1.5, 2.5, None))


def test_table_shows_trial_range_when_interval_is_uninformative(lenet):
    sweep = run_gaussian_sweep(*lenet, factors=[1, 2], trials=3, layers="layer10")
    sweep.record.arrays["accuracy"][0] = [[0.4, 0.5, 0.6], [0.1, 0.5, 0.9]]
    assert sweep.tables()[0].rows == [
        ["layer10", 1, "0.50", "[0.25, 0.75]", "0.40 to 0.60"],
        ["layer10", 2, "0.50", "needs more trials", "0.10 to 0.90"],
    ]


@pytest.mark.parametrize("is_logged", [True, False])
def test_run_file_round_trip(is_logged, lenet, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_module, "_MAX_LOGGED_ERRORS", 10**9 * is_logged)
    sweep = run_gaussian_sweep(*lenet, factors=[1, 2], layers=[0, 3], out=tmp_path / "run.h5")
    loaded = hw.load_run(tmp_path / "run.h5")
    assert ("weight_error" in loaded.record.arrays) == is_logged
    assert loaded.to_json() == sweep.to_json()
    assert loaded.perturbed_model(1, 1, 1) == sweep.perturbed_model("layer10", -1, 1)
    assert loaded.to_xarray()["mean_accuracy"].dims == ("layer", "factor")
    assert len(loaded.data_table().rows) == 8
    assert [line.get_label() for line in loaded.plot().lines] == ["layer1", "layer10", "clean"]


def test_interrupted_run_resumes_bit_for_bit(lenet, tmp_path, monkeypatch):
    def interrupt_halfway(kind, done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    reference = run_gaussian_sweep(*lenet, factors=[1, 5])
    monkeypatch.setattr(sweep_execution, "_MAX_BATCH_ERRORS", 1)
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_halfway):
        run_gaussian_sweep(*lenet, factors=[1, 5], out=tmp_path / "run.h5")
    partial = hw.load_run(tmp_path / "run.h5")
    assert np.array_equal(partial.accuracy[..., 0], reference.accuracy[..., 0])
    assert np.isnan(partial.accuracy[..., 1]).all()
    assert "partial" in str(partial)
    with pytest.raises(hw.InputError, match="stopped before trial 1"):
        partial.perturbed_model(0, 0, 1)
    assert np.array_equal(hw.resume(tmp_path / "run.h5").accuracy, reference.accuracy)


def test_a_bench_is_written_once_per_draw(lenet, interruptible_device, tmp_path):
    synapses, path = interruptible_device.synapses, tmp_path / "run.h5"
    synapses.stop_after = 2
    with pytest.raises(KeyboardInterrupt):
        hw.weight_sweep(interruptible_device, *lenet, factors=[1], trials=3, layers="layer1", out=path)
    synapses.stop_after = None
    sweep = hw.resume(path, interruptible_device)
    assert synapses.estimated_shapes == [[(20, 25)] * 3, [(20, 25)]]
    assert len(synapses.written) == 3
    for trial, written in enumerate(synapses.written):
        np.testing.assert_allclose(
            list_layers(sweep.perturbed_model(0, 0, trial))[0].matrix, written, atol=1e-6
        )
    assert sweep.notes == ["layer1: Read back once."]


def test_sweep_runs_on_virtual_optical_bench(lenet, run_onnx_runtime):
    with hw.open_device("sim:optical", seed=1) as device:
        sweep = hw.weight_sweep(device, *lenet, factors=[1, 30], trials=1, layers="layer1")
    assert sweep.origin == "virtual bench"
    assert 0 < sweep.rms_error[0, 0, 0] < list_layers(lenet[0])[0].weights.std()
    predictions = run_onnx_runtime(sweep.perturbed_model(0, 1, 0), lenet[1]).argmax(axis=1)
    assert sweep.accuracy[0, 1, 0] == np.mean(predictions == lenet[2])


def test_peak_memory_is_independent_of_draw_count(lenet, monkeypatch):
    monkeypatch.setenv("HWNOISE_THREADS", "1")  # With more, the peak depends on thread scheduling.
    monkeypatch.setattr(sweep_module, "_MAX_LOGGED_ERRORS", 0)
    monkeypatch.setattr(sweep_execution, "_MAX_BATCH_ERRORS", 10**6)
    peaks = []
    for trials in (6, 6, 30):
        tracemalloc.start()
        run_gaussian_sweep(
            lenet[0], lenet[1][:16], lenet[2][:16], factors=[1], trials=trials, layers="layer8"
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_large_image_array_is_not_copied(model_builder):
    graph = model_builder((2**16,)).append_dense(2, 2**16).append_node("Neg")
    images = graph.draw_images(40)
    sweep = run_gaussian_sweep(graph.build_model(), images, np.zeros(40), factors=1, trials=1)
    assert np.shares_memory(sweep.record.arrays["images"], images)
    assert images.flags.writeable


def test_accuracy_near_chance_logs_a_warning(lenet, caplog):
    path, images, labels = lenet
    sweep = run_gaussian_sweep(path, images, np.roll(labels, 1), factors=[1])
    assert "is low (chance is" in sweep.notes[0]
    assert sweep.notes[0] in caplog.text
    assert not run_gaussian_sweep(*lenet, factors=[1]).notes


def test_omitted_read_noise_adds_a_note(lenet):
    sweep = hw.weight_sweep(hw.open_device("generic", d_read_a=1e-3), *lenet, factors=[1], trials=1)
    assert "omits per-read noise" in sweep.notes[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (lambda x, y: {"images": np.where(x > 0.99, np.nan, x)}, "images must be finite"),
        (
            lambda x, y: {"images": x[:, 0]},
            r"shape \(images, 1, 28, 28\), but the images have \(200, 28, 28\)",
        ),
        (lambda x, y: {"images": x[:0], "labels": y[:0]}, "images is empty"),
        (lambda x, y: {"labels": y[1:]}, "each of the 200 images"),
        (lambda x, y: {"labels": np.eye(10)[y]}, "one class index"),
        (lambda x, y: {"labels": y + 1}, "labels are 0 to 9"),
        (lambda x, y: {"labels": y - 1}, "is -1"),
        (lambda x, y: {"labels": y / 2}, "is 0.5"),
        (lambda x, y: {"layers": ["layer2"]}, "choose from layer1, layer4, layer8, layer10"),
        (lambda x, y: {"layers": [4]}, "Unknown layer 4"),
        (lambda x, y: {"layers": []}, "No layer is chosen"),
        (lambda x, y: {"factors": [1, np.nan]}, "factors must be finite"),
        (lambda x, y: {"factors": [-1]}, "factors must be zero or more"),
        (lambda x, y: {"factors": []}, "factors is empty"),
        (lambda x, y: {"trials": 0}, "trials must be at least 1"),
        (lambda x, y: {"time": -1}, "time since programming"),
        (lambda x, y: {"time": "1d"}, "time must be a valid number"),
        (lambda x, y: {"layers": True}, "layers: true and false are not values"),
        (lambda x, y: {"loss": 5}, "loss is a drop in accuracy"),
        (lambda x, y: {"model": "absent.onnx"}, "Cannot read absent.onnx"),
    ],
)
def test_invalid_arguments_raise_before_any_write(override, message, lenet, interruptible_device, tmp_path):
    arguments = dict(zip(("model", "images", "labels"), lenet, strict=True)) | override(*lenet[1:])
    with pytest.raises(hw.InputError, match=message):
        hw.weight_sweep(interruptible_device, **arguments, out=tmp_path / "run.h5")
    assert not interruptible_device.synapses.written
    assert not list(tmp_path.iterdir())


def test_overflowed_scores_count_as_misclassified(model_builder):
    for activation in ("Identity", "Neg"):  # a chain, and a graph for ONNX Runtime
        graph = model_builder((4,))
        graph.append_node("MatMul", graph.add_weights(4, 3, scale=1e15)).append_node(activation)
        sweep = run_gaussian_sweep(
            graph.build_model(), graph.draw_images(30) * 1e20, np.arange(30) % 3, factors=[1e6]
        )
        assert sweep.clean_accuracy > 0
        assert (sweep.accuracy == 0).all()


OTHER_VECTOR_WIDTH_PROGRAM = """
from unittest import mock
with mock.patch("numba.core.codegen.get_host_cpu_features", lambda: "{features}"):
    import hwnoise.kernels.simd
from hwnoise.cli.app import main
main()
"""


@pytest.mark.parametrize("arguments", [["weights", "--factors=1,3"], ["analog", "--times=0", "--dac-bits=3"]])
def test_another_vector_width_gives_the_same_accuracy(arguments, cli, cache):
    """Use AVX2's tile and panel sizes on a host with AVX-512, and AVX-512's on any other host."""
    program = OTHER_VECTOR_WIDTH_PROGRAM.format(features="+avx" if simd.LANES == 16 else "+avx512f")
    arguments = [*arguments, "--device=gaussian", "--seed=1", "--limit=150", "--trials=1", "--json"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache.mkdir("other_kernels"))}
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=environment, capture_output=True, check=True
    )
    np.testing.assert_allclose(
        json.loads(process.stdout)["accuracy"], json.loads(cli(*arguments).stdout)["accuracy"], atol=0.007
    )
