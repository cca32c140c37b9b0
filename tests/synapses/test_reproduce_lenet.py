import csv
import dataclasses
import json

import numpy as np
import onnx
import onnxruntime
import pandas
import pytest

import hwnoise as hw
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.runfile.log import RunLog
from hwnoise.workflows.studies.lenet import reproduce as workflow
from hwnoise.workflows.studies.lenet.claims import judge_claims, judge_greater, judge_parts, remove_trend

IMAGE_COUNT = 60


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("lenet") / "new" / "study"


@pytest.fixture(scope="module")
def study(output_directory):
    return workflow.reproduce_lenet(output_directory, limit=IMAGE_COUNT, trials=3, seed=1)


def get_verdicts(study, prefixes):
    """Return the verdict of the claim that starts with each of `prefixes`."""
    claims = judge_claims(study)
    return {
        prefix: next(claim.verdict for claim in claims if claim.claim.startswith(prefix))
        for prefix in prefixes
    }


def replace_accuracy(study, curve, high_variance_noise):
    """Return `study` with accuracy `curve(noise, layer, factors)` and a larger sd for one noise."""
    sweeps, rng = {}, np.random.default_rng(0)
    for (variant, noise), sweep in study.sweeps.items():
        record = dataclasses.replace(sweep.record, arrays=dict(sweep.record.arrays))
        sd = 4e-3 if noise == high_variance_noise else 1e-3
        means = np.array([curve(noise, layer, sweep.factors) for layer in sweep.layers])
        record.arrays["accuracy"] = means[..., None] + rng.normal(0, sd, sweep.accuracy.shape)
        sweeps[variant, noise] = type(sweep)(record)
    return dataclasses.replace(study, sweeps=sweeps)


def test_the_statistics_are_those_of_the_bundled_weights(study, output_directory):
    table = pandas.read_csv(output_directory / "weight-statistics.csv", index_col="statistic")
    constants = {tensor.name: tensor for tensor in onnx.load(bundled_lenet()).graph.initializer}
    assert list(table) == ["layer1", "layer4", "layer8", "layer10"]
    for layer in table:
        weights = pandas.Series(onnx.numpy_helper.to_array(constants[f"{layer}.weight"]).ravel(), dtype=float)
        _, mean, sd, low, q1, median, q3, high = weights.describe()
        expected = [mean, sd, low, q1, median, q3, high, high - low, q3 - q1, weights.skew()]
        np.testing.assert_allclose(table[layer], expected, rtol=0.01)


def test_the_accuracy_table_agrees_with_the_run_files(study, output_directory):
    table = pandas.read_csv(output_directory / "accuracy.csv")
    assert len(table) == 3 * 2 * 4 * 50
    for (variant, noise), rows in table.groupby(["variant", "noise"]):
        run = hw.load_run(output_directory / "runs" / f"{variant}-{noise}.h5")
        np.testing.assert_allclose(rows.accuracy, run.accuracy.mean(axis=2).ravel())
        assert run.settings["fresh_draws"] == (variant == "fresh")
        assert run.record.device["synapses"]["cell"] == noise
        assert run.record.device["synapses"]["equal_variance"] == (variant == "equal-variance")
    assert len({run.record.key for run in study.sweeps.values()}) == 6


def test_figures_and_report_are_written(study, output_directory):
    assert (
        len([path for path in output_directory.glob("*.png") if path.read_bytes().startswith(b"\x89PNG")])
        == 6
    )
    with (output_directory / "claims.csv").open(newline="") as stream:
        claims = list(csv.DictReader(stream))
    assert claims == [dataclasses.asdict(claim) for claim in judge_claims(study)]
    assert claims[0]["claim"] in (output_directory / "report.html").read_text(encoding="utf-8")


def test_feature_maps_are_the_layers_outputs(study):
    maps = study.feature_maps
    shapes = [(20, 24, 24)] * 2 + [(20, 12, 12)] + [(50, 8, 8)] * 2 + [(50, 4, 4), (10,)]
    for outputs in (maps.clean, *maps.perturbed):
        assert [output.shape for output in outputs] == shapes
        np.testing.assert_array_equal(outputs[1], outputs[0].clip(0))
        np.testing.assert_array_equal(outputs[5], outputs[4].reshape(50, 4, 2, 4, 2).max(axis=(2, 4)))
    assert maps.label == maps.clean[-1].argmax() == 7
    assert maps.compute_correlations().max() < 0.9


def test_quantized_accuracy_matches_onnx_runtime(study):
    model, (digits, labels) = onnx.load(bundled_lenet()), load_images(None)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == "layer8.weight")
    weights = onnx.numpy_helper.to_array(tensor)
    largest = np.abs(weights).max()
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.rint(weights / largest) * largest, tensor.name))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (scores,) = session.run(None, {"image": black_on_white(digits[:IMAGE_COUNT])})
    assert study.bits_accuracy[0, 2, 0] == np.mean(scores.argmax(axis=1) == labels[:IMAGE_COUNT]) < 0.9


def test_difference_is_decided_only_if_its_interval_excludes_zero():
    assert judge_greater(np.array([1.0, 1.1, 0.9]), 0.7) == "holds"
    assert judge_greater(np.array([1.0, 1.1, 0.9]), 0.8) == "not shown"
    assert judge_greater(np.array([1.0, 1.1, 0.9]), 1.3) == "does not hold"
    claim = judge_parts("All", {"a": "holds", "b": "not shown", "c": "does not hold"}, "Values.")
    assert claim.verdict == "does not hold"
    assert claim.why == "Values. False for c. Within sampling error for b."


@pytest.mark.parametrize("trials", [2, 5])
def test_false_positive_rate_is_five_percent(trials):
    rng, trend = np.random.default_rng(0), np.linspace(1, 0, 50)[:, None]
    pairs = trend + rng.normal(0, 0.1, (2000, 2, 50, trials))
    is_decided = [judge_greater(*map(remove_trend, pair)) != "not shown" for pair in pairs]
    assert np.mean(is_decided) == pytest.approx(0.05, abs=0.015)


CURVE_CLAIMS = (
    "More noise",
    "Layer 1's accuracy",
    "That level",
    "Convolutional layers are",
    "Convolutional layers deg",
    "Layer 10 degrades",
    "Gaussian noise harms",
    "It does so",
    "Layer 10's Gaussian",
    "Gaussian curves",
)


@pytest.mark.parametrize("expected", ["holds", "does not hold"])
def test_curve_verdicts_match_synthetic_accuracy(study, expected):
    def compute_essay_curve(noise, layer, factors):
        width = {"layer1": 1, "layer4": 2, "layer8": 20, "layer10": 8}[layer] / (1 + (noise == "gaussian"))
        return 0.2 + 0.78 * np.exp(-factors / width)

    def compute_opposite_curve(noise, layer, factors):
        if layer == "layer1":
            return np.where(factors < 8, 1.0, 0.5)
        return 1.2 - compute_essay_curve("uniform" if noise == "gaussian" else "gaussian", layer, factors) / (
            1 + (noise == "gaussian") * 9
        )

    case = (compute_essay_curve, "gaussian") if expected == "holds" else (compute_opposite_curve, "uniform")
    synthetic_study = replace_accuracy(study, *case)
    assert get_verdicts(synthetic_study, CURVE_CLAIMS) == dict.fromkeys(CURVE_CLAIMS, expected)


def test_weight_verdicts_match_synthetic_weights(study):
    prefixes = ("Each layer's mean", "Each layer is skewed", "Layer 8 is", "Layer 1 has")
    rng, shapes = np.random.default_rng(0), {"layer1": 9, "layer4": 6, "layer8": 2.5, "layer10": 6}
    left = {layer: shape - rng.gamma(shape, size=20_000) for layer, shape in shapes.items()}
    right = {layer: 1 - weights / shapes[layer] for layer, weights in left.items()}
    for weights, expected in ((left, "holds"), (right, "does not hold")):
        assert get_verdicts(dataclasses.replace(study, weights=weights), prefixes) == dict.fromkeys(
            prefixes, expected
        )


def test_unperturbed_feature_maps_fail_their_claims(study):
    maps = study.feature_maps
    same = dataclasses.replace(study, feature_maps=dataclasses.replace(maps, perturbed=[maps.clean] * 3))
    assert set(get_verdicts(same, ["The last feature", "The perturbed network"]).values()) == {
        "does not hold"
    }


def test_the_command_prints_the_study(study, cli, monkeypatch):
    calls = []
    monkeypatch.setattr(workflow, "reproduce_lenet", lambda out, **options: calls.append(options) or study)
    output = json.loads(
        cli("reproduce", "lenet", "--out", "x", "--data", "mnist", "--seed", 1, "--json").stdout
    )
    assert (calls[0]["data"], calls[0]["seed"]) == ("mnist", 1)
    assert output["claims"] == [dataclasses.asdict(claim) for claim in judge_claims(study)]
    assert (output["origin"], output["images"]) == ("emulator", IMAGE_COUNT)
    text = cli("reproduce", "lenet", "--out", "x").stdout
    assert all(phrase in text for phrase in ("skewness", "layer10", "The essay's claims", "seed 1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--trials", 1], "at least 2"), (["--limit", 0], "at least 1"), (["--loss", 5], "below 1")],
)
def test_invalid_options_create_no_files(cli, tmp_path, options, message):
    run = cli("reproduce", "lenet", "--out", tmp_path / "study", *options)
    assert (run.returncode, message in run.stderr, list(tmp_path.rglob("*.*"))) == (2, True, [])


def test_images_with_low_clean_accuracy_are_rejected(cli, tmp_path):
    digits, labels = load_images(None)
    np.savez(tmp_path / "transposed.npz", images=digits[:100].swapaxes(1, 2), labels=labels[:100])
    run = cli("reproduce", "lenet", "--out", tmp_path / "study", "--data", tmp_path / "transposed.npz")
    assert (run.returncode, "upright digits" in run.stderr) == (2, True)


def test_an_existing_file_stops_the_study_before_it_starts(cli, tmp_path):
    (tmp_path / "claims.csv").write_text("existing")
    run = cli("reproduce", "lenet", "--out", tmp_path)
    assert (run.returncode, "already exists" in run.stderr) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("claims.csv", "existing")]


def test_an_interrupted_study_continues_with_its_seed(study, tmp_path, monkeypatch):
    finish_blocks, options = RunLog.finish, {"limit": IMAGE_COUNT, "trials": 3}

    def interrupt_second_sweep(log, *blocks):
        finish_blocks(log, *blocks)
        if len(list(tmp_path.glob("runs/*.h5"))) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunLog, "finish", interrupt_second_sweep)
        with pytest.raises(KeyboardInterrupt):
            workflow.reproduce_lenet(tmp_path, seed=1, **options)
    with pytest.raises(hw.HwnoiseError, match="interrupted study with other images, seed=1"):
        workflow.reproduce_lenet(tmp_path, seed=2, limit=20, trials=3)
    monkeypatch.setattr(workflow, "FIGURES", {})
    (tmp_path / "ranking.csv").write_text("partial")
    resumed = workflow.reproduce_lenet(tmp_path, **options)
    assert resumed.seed == 1
    assert all(
        np.array_equal(run.accuracy, study.sweeps[key].accuracy) for key, run in resumed.sweeps.items()
    )
    with pytest.raises(hw.HwnoiseError, match=r"report\.html already exists"):
        workflow.reproduce_lenet(tmp_path, **options)
