import csv
import itertools
import math
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.experiments.esn.noise import esn_noise_study
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.plotting.saving import build_figure
from hwnoise.workflows.sweeps import workers as sweep_workers
from hwnoise.workflows.sweeps.grid import iterate_slabs, parse_axes

SMALL_SETTINGS = {"neurons": 4, "steps": 10, "repeats": 8}
GRID = {"gamma": [0.0, 0.3, 0.6, 0.9], "d_a": [1e-3, 1e-2, 1e-1]}
SWEEP_TOML = """\
experiment = "esn_noise"
device = "tanh"
seed = 5

[settings]
neurons = 4
steps = 10
repeats = 8

[grid]
gamma = { start = 0, stop = 0.9, count = 4 }
d_a = { start = 1e-3, stop = 0.1, count = 3, scale = "log" }
"""


def run_small_sweep(grid=GRID, device="tanh", settings=SMALL_SETTINGS, **options):
    return hw.sweep("esn_noise", device, grid, settings=settings, seed=5, **options)


def test_the_grid_matches_the_exact_theory():
    settings = {"neurons": 10, "steps": 60, "repeats": 4000}
    data = run_small_sweep(device="linear", settings=settings).to_xarray()
    steady = data.variance.sel(step=slice(40, None)).mean("step")
    assert steady.dims == ("gamma", "d_a")
    np.testing.assert_allclose(
        steady, (data.d_a / 10 / (1 - data.gamma**2)).transpose(*steady.dims), rtol=0.06
    )


def test_a_point_equals_a_standalone_run_with_its_settings():
    result = run_small_sweep({"seed": [11, 12], **GRID})
    expected = esn_noise_study(hw.open_device("tanh", seed=12, d_a=1e-2), gamma=0.9, **SMALL_SETTINGS)
    np.testing.assert_array_equal(result.variance[1, 3, 1], expected.variance)
    np.testing.assert_array_equal(result.point(1, -1, 1).variance, expected.variance)


def test_an_open_device_supplies_its_settings_and_seed():
    result = hw.sweep("esn_noise", hw.open_device("tanh", seed=5, d_m=0.1), GRID, settings=SMALL_SETTINGS)
    np.testing.assert_array_equal(
        result.variance, run_small_sweep(settings=SMALL_SETTINGS | {"d_m": 0.1}).variance
    )


def test_a_task_from_a_file_is_read_once_and_logged(tmp_path):
    series = np.sin(np.arange(400) / 3)
    np.savetxt(tmp_path / "wave.csv", series, header="signal", comments="")
    settings = {"task": tmp_path / "wave.csv", "horizon": 2, "neurons": 10, "seeds": 2}
    hw.sweep("esn_task", "tanh", {"d_a": [0, 0.1]}, settings=settings, seed=1, out=tmp_path / "run.h5")
    (tmp_path / "wave.csv").unlink()
    result = hw.load_run(tmp_path / "run.h5")
    assert result.nmse[0] < 1e-3 < result.nmse[1] == result.point(1).nmse.value


def test_a_plot_shows_the_metric_at_the_selected_labels():
    result = run_small_sweep()
    ax = result.plot(None, "variance", x="step", gamma=0.6)
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], result.variance[2])
    assert r"$\gamma$ = 0.6" in ax.get_title()
    ax = result.plot()
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], result.mean_variance.T)
    assert len(ax.collections) == 3
    with pytest.raises(hw.InputError, match=r"gamma has no value 0\.5"):
        result.plot(gamma=0.5)


def test_many_series_are_plotted_as_a_heat_map():
    result = run_small_sweep({"gamma": [0.5, 0.1], "d_a": np.geomspace(1e-5, 0.1, 9)})
    (mesh,) = result.plot().collections
    np.testing.assert_array_equal(mesh.get_array(), result.mean_variance[::-1].T)


def test_points_have_independent_noise():
    variances = run_small_sweep({"d_a": [0.1] * 5}).mean_variance
    assert len(set(variances)) == 5


def test_worker_processes_produce_the_same_bits_and_exit_with_their_parent(assert_same_bits, tmp_path):
    code = """if True:
        import os, sys, hwnoise
        from hwnoise.runfile.progress import watch_progress
        with watch_progress(lambda kind, done_count, total_count: done_count == total_count and os._exit(9)):
            hwnoise.sweep(sys.argv[1], workers=2, out=sys.argv[2])
    """
    (tmp_path / "grid.toml").write_text(SWEEP_TOML)
    command = [sys.executable, "-c", code, tmp_path / "grid.toml", tmp_path / "run.h5"]
    # The pipes close only after the workers have also exited.
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == 9
    assert_same_bits(hw.load_run(tmp_path / "run.h5"), run_small_sweep(workers=1))


def test_seeds_are_pooled_in_a_plot_unless_one_is_selected():
    result = run_small_sweep({"seed": [1, 2, 3], **GRID})
    curves = [line.get_ydata() for line in result.plot().lines]
    np.testing.assert_array_equal(curves, np.median(result.mean_variance, axis=0).T)
    curves = [line.get_ydata() for line in result.plot(seed=2).lines]
    np.testing.assert_array_equal(curves, result.mean_variance[1].T)


def test_a_short_third_dimension_gets_a_panel_for_each_label():
    result = run_small_sweep(GRID | {"d_m": [0, 0.1]})
    panels = build_figure(result.draw).axes
    assert [ax.get_title() for ax in panels] == [r"$D_\mathrm{M}$ = 0", r"$D_\mathrm{M}$ = 0.1"]
    np.testing.assert_array_equal(panels[0].lines[2].get_ydata(), result.mean_variance[:, 2, 0])


def test_a_count_may_be_an_integral_float():
    result = run_small_sweep({"steps": np.linspace(2, 6, 3)}, settings={"neurons": 2, "repeats": 4})
    assert np.isfinite(result.variance).sum(axis=1).tolist() == [2, 4, 6]
    with pytest.raises(hw.InputError, match=r"At steps = 4\.5"):
        run_small_sweep({"steps": np.linspace(2, 7, 3)}, settings={"neurons": 2})


def test_a_fixed_list_may_be_a_range():
    settings = {"limit": 10, "trials": 1, "layers": [3], "factors": {"start": 0, "stop": 1, "count": 3}}
    result = hw.sweep("weight_sweep", "pcm", {"time": [0]}, settings=settings)
    assert result.to_xarray().factor.values.tolist() == [0, 0.5, 1]


def test_a_long_sweep_starts_worker_processes(monkeypatch, assert_same_bits):
    worker_counts = []

    def run_serially(job, queue, worker_count):
        worker_counts.append(worker_count)
        return sweep_workers.run_locally(job, queue, 1)

    monkeypatch.setenv("HWNOISE_THREADS", "4")
    monkeypatch.setattr(sweep_workers, "_run_in_processes", run_serially)
    monkeypatch.setattr(sweep_workers, "_MIN_PROFILING_SECONDS", 0)
    monkeypatch.setattr(sweep_workers, "_WORKER_STARTUP_SECONDS", 0)
    monkeypatch.setattr(sweep_workers.time, "process_time", lambda: 0.0)
    assert_same_bits(run_small_sweep(), run_small_sweep(workers=1))
    assert len(worker_counts) == 1


def test_a_sweep_file_equals_the_python_call(cli, tmp_path, assert_same_bits):
    (tmp_path / "grid.toml").write_text(SWEEP_TOML)
    process = cli("sweep", tmp_path / "grid.toml")
    assert process.returncode == 0, process.stderr
    assert "mean_variance" in process.stdout
    assert_same_bits(hw.load_run(tmp_path / "grid.h5"), run_small_sweep())


def test_a_sweep_resumes_without_the_files_that_it_read(interrupt_after, assert_same_bits, tmp_path):
    digits, labels = load_images(None)
    np.savez(tmp_path / "digits.npz", images=digits[:20], labels=labels[:20])
    (tmp_path / "net.onnx").write_bytes(bundled_lenet().read_bytes())
    (tmp_path / "grid.toml").write_text(
        'experiment = "weight_sweep"\nseed = 1\n[grid]\ndevice = ["pcm", "uniform"]\ntrials = [1, 2]\n'
        '[settings]\nmodel = "net.onnx"\ndata = "digits.npz"\ninvert = true\nfactors = [1, 5]\n'
    )
    with interrupt_after(1):
        hw.sweep(tmp_path / "grid.toml", out=tmp_path / "run.h5")
    for name in ("digits.npz", "net.onnx", "grid.toml"):
        (tmp_path / name).unlink()
    settings = {
        "model": bundled_lenet(),
        "factors": [1, 5],
        "images": black_on_white(digits[:20]),
        "labels": labels[:20],
    }
    expected = hw.sweep(
        hw.weight_sweep, grid={"device": ["pcm", "uniform"], "trials": [1, 2]}, settings=settings, seed=1
    )
    assert_same_bits(hw.resume(tmp_path / "run.h5"), expected)
    assert expected.to_xarray().accuracy.dims == ("device", "trials", "layer", "factor", "trial")


def test_a_custom_reservoir_is_stored(tmp_path):
    reservoir = hw.Reservoir(w_in=np.ones(3), w_res=np.eye(3)[::-1], w_out=np.arange(3.0), gamma=0.4)
    settings = {"reservoir": reservoir, "inputs": np.sin(np.arange(9)), "repeats": 5, "seed": 2}
    run_small_sweep({"d_m": [0.1, 0.2]}, settings=settings, out=tmp_path / "run.h5")
    expected = hw.esn_noise(hw.open_device("tanh", seed=2, d_m=0.2), reservoir, settings["inputs"], repeats=5)
    np.testing.assert_array_equal(hw.load_run(tmp_path / "run.h5").point(1).variance, expected.variance)


def test_shorter_arrays_are_padded_and_an_axis_keeps_its_name():
    result = run_small_sweep({"steps": [3, 7, 5], "repeats": [4]}, settings={"neurons": 2, "d_a": 0.1})
    assert np.isfinite(result.variance[:, 0]).sum(axis=1).tolist() == [3, 7, 5]
    assert result.axes["repeats"].tolist() == [4]
    assert result.result_repeats.ravel().tolist() == [4, 4, 4]


def test_labels_that_differ_between_points_are_stored_per_point(cli, tmp_path):
    settings = {"limit": 10, "trials": 1, "layers": ["layer10"]}
    result = hw.sweep(
        "weight_sweep", "uniform", {"factors": [[1, 2], [3]]}, settings=settings, out=tmp_path / "run.h5"
    )
    np.testing.assert_array_equal(result.factor_label, [[1, 2], [3, np.nan]])
    assert "factor" not in result.to_xarray().coords
    rows = csv.DictReader(cli("export", result.path, "--out", "-").stdout.splitlines())
    assert [row["factor"] for row in rows] == ["1.0", "2.0", "3.0", ""]
    assert [tick.get_text() for tick in result.plot(x="factor").get_xticklabels()] == ["1 / 3", "2"]


def test_none_disables_a_setting():
    result = run_small_sweep(
        {"device.adc_bits": [2, "none"]}, "optical", SMALL_SETTINGS | {"d_a": 0, "d_m": 0}, keep=["mean"]
    )
    exact = esn_noise_study(hw.open_device("optical", d_a=0, d_m=0), **SMALL_SETTINGS).mean
    assert result.figures == ["mean"]
    assert [np.array_equal(mean, exact) for mean in result.mean] == [False, True]


def test_a_diverged_point_is_marked_and_the_sweep_continues():
    result = run_small_sweep({"alpha": [1, 1000, 0.5]}, "linear", SMALL_SETTINGS | {"d_a": 0.1})
    assert result.complete
    assert result.outcome.tolist() == [1, 3, 1]
    assert np.isnan(result.mean_variance).tolist() == [False, True, False]
    assert "1 of 3 points diverged. At alpha = 1000" in result.notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"gama": [0.1]}}, "did you mean 'gamma'"),
        ({"grid": {"d_x": [0.1]}}, "Unknown setting of tanh 'd_x'"),
        ({"grid": {"d_a": [0.1, 0.2, -1]}}, "At d_a = -1.*d_a must be"),
        ({"grid": {"gamma": [0.1, math.nan]}}, "finite"),
        ({"grid": {"gamma": ["0.1", "high"]}}, "gamma|wrong type"),
        ({"grid": {"gamma": []}}, "from 1 to"),
        ({"grid": {"gamma": 0.5}}, "belongs under settings"),
        ({"grid": {"gamma": {"start": 0, "stop": 1, "cnt": 3}}}, "did you mean 'count'"),
        ({"grid": {"d_a": {"start": 0, "stop": 1, "count": 3, "scale": "log"}}}, "zero"),
        ({"grid": {}}, "at least one setting"),
        ({"grid": {"steps": [5]}}, "both an axis .* and a fixed setting"),
        ({"grid": {"d_a": [0.1], "device.d_a": [0.2]}}, "the same setting"),
        ({"device": None}, "needs a device"),
        ({"keep": ["varience"]}, "did you mean 'variance'"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
    ],
)
def test_an_invalid_request_is_rejected_before_a_file_is_created(tmp_path, arguments, message):
    with pytest.raises(hw.InputError, match=message):
        run_small_sweep(**arguments, out=tmp_path / "run.h5")
    assert not list(tmp_path.iterdir())


def test_an_oversized_sweep_is_rejected_with_its_size(tmp_path):
    grid = {name: np.linspace(0, 0.9, 1000) for name in ("gamma", "d_a", "d_m")}
    settings = SMALL_SETTINGS | {"steps": 10_000}
    with pytest.raises(hw.InputError, match=r"needs \d+ TB of memory"):
        run_small_sweep(grid, settings=settings)
    with pytest.raises(hw.RunFileError, match=r"needs \d+ TB, but its disk"):
        run_small_sweep(grid, settings=settings, out=tmp_path / "run.h5")
    with pytest.raises(hw.InputError, match=r"1,000,000,000,000 points.* 8 TB"):
        run_small_sweep(grid | {"d_s": grid["d_a"]})


def test_memory_does_not_grow_with_the_grid(interrupt_after, tmp_path):
    grid = {"gamma": np.linspace(0, 0.9, 100), "d_a": np.linspace(0, 0.1, 1000)}
    run_small_sweep()
    tracemalloc.start()
    with interrupt_after(20):
        run_small_sweep(
            grid,
            settings=SMALL_SETTINGS | {"steps": 100},
            keep=["variance"],
            out=tmp_path / "run.h5",
            workers=1,
        )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < (tmp_path / "run.h5").stat().st_size / 5


def test_an_integer_range_yields_integers():
    axes = parse_axes({"neurons": {"start": 10, "stop": 1000, "count": 3, "scale": "log"}})
    assert repr(axes) == "{'neurons': [10, 100, 1000]}"


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_slabs_cover_a_range_of_points_in_order(shape, data):
    flat_indices = np.arange(math.prod(shape)).reshape(shape)
    points = range(*sorted(data.draw(st.tuples(*[st.integers(0, flat_indices.size)] * 2))))
    slabs = list(iterate_slabs(points, tuple(shape)))
    assert list(itertools.chain(*(flat_indices[slab].flat for slab, _ in slabs))) == list(points)
    assert all(flat_indices[slab].size == count for slab, count in slabs)
    assert len(slabs) < 2 * len(shape)


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 8))
def test_the_queue_issues_each_unfinished_point_once(done, batch_size):
    queue, points = sweep_workers.PointQueue(np.array(done), 1), []
    queue._batch_size = batch_size
    while queue.pending_count:
        points += queue.take_points()
    assert points == [point for point, is_done in enumerate(done) if not is_done]


def test_sweep_result_is_picklable():
    sweep = hw.sweep("esn_noise", "linear", {"d_a": [0, 1]}, settings={"neurons": 2, "steps": 3}, seed=1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sweep)).mean_variance, sweep.mean_variance)
