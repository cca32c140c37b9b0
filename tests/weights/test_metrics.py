"""Metrics, several inputs and streamed batches, on ONNX models and against NumPy."""

import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from onnx import TensorProto, helper, numpy_helper
from scipy.special import log_softmax, softmax

import hwnoise as hw
from hwnoise.inference import evaluator, metrics
from hwnoise.runfile.progress import watch_progress

RANDOM = np.random.default_rng(0)
TABLE, HEAD = (RANDOM.normal(0, 1, shape).astype(np.float32) for shape in ((11, 6), (6, 11)))
TOKENS = RANDOM.integers(0, 11, (12, 7))
MASK = (np.arange(7) < RANDOM.integers(3, 8, (12, 1))).astype(np.int64)
FEATURES, OFFSETS = RANDOM.normal(0, 1, (2, 40, 6)).astype(np.float32)
EXPECTED = RANDOM.normal(0, 1, (40, 11))


def build_model(nodes, inputs):
    constants = [numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(HEAD, "head")]
    inputs = [helper.make_tensor_value_info(*entry) for entry in inputs]
    nodes = [helper.make_node(op_type, names, [output]) for op_type, names, output in nodes]
    graph = helper.make_graph(nodes, "test", inputs, [helper.make_empty_tensor_value_info("y")], constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


LANGUAGE_MODEL = build_model(
    [("Gather", ["table", "input_ids"], "h"), ("MatMul", ["h", "head"], "y")],
    [(name, TensorProto.INT64, ["n", "t"]) for name in ("input_ids", "attention_mask")],
)
REGRESSOR = build_model(
    [("Add", ["a", "b"], "h"), ("MatMul", ["h", "head"], "z"), ("Softmax", ["z"], "y")],
    [(name, TensorProto.FLOAT, ["n", 6]) for name in "ab"],
)


def run_sweep(model, *data, **options):
    options = {"factors": [0, 3], "trials": 2, "layers": "head"} | options
    return hw.weight_sweep(hw.open_device("gaussian", seed=1), model, *data, **options)


def compute_perplexity(tokens, targets, is_scored):
    log_probabilities = log_softmax((TABLE[tokens] @ HEAD).astype(float), axis=-1)
    return np.exp(-np.take_along_axis(log_probabilities, targets[..., None], -1)[..., 0][is_scored].mean())


@pytest.mark.parametrize("is_left_padded", [False, True])
def test_perplexity_scores_next_tokens_without_padding(is_left_padded):
    mask = MASK[:, ::-1] if is_left_padded else MASK
    expected = compute_perplexity(TOKENS[:, :-1], TOKENS[:, 1:], (mask[:, :-1] & mask[:, 1:]) == 1)
    inputs = {"input_ids": TOKENS, "attention_mask": mask}
    labels = np.where(mask, TOKENS, -100)
    for data in ([inputs], [inputs, TOKENS], [inputs | {"labels": labels}], [(TOKENS, mask), labels]):
        assert run_sweep(LANGUAGE_MODEL, *data, metric="perplexity").clean_score == pytest.approx(expected)


def test_shifted_targets_are_not_shifted_again():
    inputs, targets = (TOKENS[:, :-1], np.ones((12, 6), int)), TOKENS[:, 1:]
    run = run_sweep(LANGUAGE_MODEL, inputs, targets, metric="perplexity", ignore_index=0)
    assert run.clean_score == pytest.approx(compute_perplexity(inputs[0], targets, targets != 0))
    is_correct = (TABLE[inputs[0]] @ HEAD).argmax(-1) == targets
    assert run_sweep(LANGUAGE_MODEL, inputs, targets).clean_accuracy == pytest.approx(is_correct.mean())


def test_batches_of_different_lengths_are_weighted_by_token():
    batches = [{"input_ids": TOKENS[:3, :4], "attention_mask": MASK[:3, :4] * 0 + 1}]
    batches.append({"input_ids": TOKENS[3:], "attention_mask": MASK[3:] * 0 + 1})
    is_scored = np.ones((12, 6), bool)
    is_scored[:3, 3:] = False
    run = hw.analog_inference(
        hw.open_device("generic"), LANGUAGE_MODEL, iter(batches), metric="perplexity", trials=1
    )
    expected = compute_perplexity(TOKENS[:, :-1], TOKENS[:, 1:], is_scored)
    assert [run.clean_score, *run.scores.ravel()] == pytest.approx([expected] * (1 + run.scores.size), 1e-5)


def test_mse_keeps_the_final_softmax_and_skips_missing_targets():
    targets = np.where(EXPECTED > 1, np.nan, EXPECTED)
    sweep = run_sweep(REGRESSOR, {"b": OFFSETS, "a": FEATURES}, targets, metric="mse")
    matrix = hw.list_layers(sweep.perturbed_model(0, 1, 1))[0].matrix
    for score, weights in ((sweep.clean_score, HEAD), (sweep.scores[0, 1, 1], matrix.T)):
        assert score == pytest.approx(np.nanmean((softmax((FEATURES + OFFSETS) @ weights, 1) - targets) ** 2))
    assert "raises mse" in str(sweep)
    assert sweep.plot().get_ylabel() == "mean squared error"
    assert sweep.to_xarray()["mean_score"].dims == ("layer", "factor")
    assert not hasattr(sweep, "accuracy")


def compute_correlation(outputs, targets):
    return np.corrcoef(outputs.ravel(), targets.ravel())[0, 1]


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.sampled_from(["mse", compute_correlation]))
def test_scores_do_not_depend_on_the_batch_size(size, metric):
    batches = [
        (FEATURES[i : i + size], OFFSETS[i : i + size], EXPECTED[i : i + size]) for i in range(0, 40, size)
    ]
    unbatched = run_sweep(REGRESSOR, (FEATURES, OFFSETS), EXPECTED, metric=metric)
    np.testing.assert_allclose(
        run_sweep(REGRESSOR, batches, metric=metric).scores, unbatched.scores, rtol=1e-5
    )


def test_a_function_within_the_memory_limits_gives_the_same_scores_or_a_note(monkeypatch):
    def compute_error(outputs, targets):
        return np.mean((outputs - targets) ** 2)

    data, options = ((FEATURES, OFFSETS), EXPECTED), {"factors": [0, 1, 2, 3, 4], "batch_size": 7}
    expected = run_sweep(REGRESSOR, *data, metric="mse", **options)
    monkeypatch.setattr(evaluator, "_MAX_RETAINED_OUTPUTS", 3 * EXPECTED.size)
    monkeypatch.setattr(metrics, "MAX_GROUP_ELEMENTS", 200)
    sweep = run_sweep(REGRESSOR, *data, metric=compute_error, **options)
    np.testing.assert_allclose(sweep.scores, expected.scores)
    assert "calls of the metric function" in sweep.notes[0]


@pytest.mark.parametrize("higher_is_better", [True, None])
def test_a_function_ranks_layers_like_the_named_metric(higher_is_better, lenet):
    model, images, labels = lenet
    options = {"factors": [1, 4], "layers": [0, 3], "loss": 0.1}
    sweep = run_sweep(
        model,
        inputs=images[:60],
        targets=labels[:60],
        metric=lambda outputs, targets: np.mean(outputs.argmax(1) == targets),
        higher_is_better=higher_is_better,
        **options,
    )
    expected = run_sweep(model, images=images[:60], labels=labels[:60], **options)
    np.testing.assert_allclose(sweep.scores, expected.accuracy)
    np.testing.assert_allclose(sweep.critical_factors(), expected.critical_factors())


def test_ignored_labels_are_left_out_of_accuracy(lenet):
    model, images, labels = lenet
    masked = run_sweep(model, images, np.where(np.arange(200) < 50, labels, -100), layers=0)
    assert np.array_equal(masked.scores, run_sweep(model, images[:50], labels[:50], layers=0).scores)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"metric": lambda outputs, targets: np.nan}, "metric function returned NaN"),
        ({"metric": lambda outputs, targets: outputs}, r"one number, not an array of shape \(40, 11\)"),
        ({"metric": "f1"}, "Unknown metric 'f1'"),
        ({"higher_is_better": True}, "contradicts metric='mse'"),
        ({"inputs": FEATURES}, "inputs are a, b, but inputs has 1 array"),
        ({"inputs": {"a": FEATURES, "c": OFFSETS}}, "inputs are a, b, but inputs has a, c"),
        ({"inputs": (FEATURES, OFFSETS[:, :5])}, r"input b must have shape \(samples, 6\), not \(40, 5\)"),
        ({"inputs": (FEATURES, OFFSETS[:5])}, "same sample count"),
        ({"inputs": "data.npz"}, "inputs must be an array, a tuple"),
        ({"targets": EXPECTED[:, 0]}, r"outputs of shape \(\d+, 11\) and targets of shape \(\d+,\)"),
        ({"targets": None}, "metric='mse' requires targets"),
        ({"targets": EXPECTED * np.nan}, "No target is scored"),
        ({"labels": EXPECTED}, "targets and labels are the same argument"),
    ],
)
@pytest.mark.parametrize("experiment", [hw.weight_sweep, hw.analog_inference])
def test_invalid_arguments_raise_before_any_write(
    experiment, override, message, interruptible_device, tmp_path
):
    arguments = {"inputs": (FEATURES, OFFSETS), "targets": EXPECTED, "metric": "mse"} | override
    with pytest.raises(hw.InputError, match=message):
        experiment(interruptible_device, REGRESSOR, **arguments, out=tmp_path / "run.h5")
    assert not interruptible_device.synapses.written
    assert not list(tmp_path.iterdir())


def interrupt_halfway(kind, done, total):
    if done > total // 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_resume_needs_only_what_the_file_cannot_hold(is_streamed, tmp_path):
    batches, path = [(FEATURES, OFFSETS, EXPECTED)] * 2, tmp_path / "run.h5"
    arguments = {"inputs": batches, "metric": compute_correlation}
    if not is_streamed:
        arguments = {"inputs": (FEATURES, OFFSETS), "targets": EXPECTED, "metric": "mse"}
    expected = hw.analog_inference(hw.open_device("pcm", seed=1), REGRESSOR, **arguments, times=0)
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_halfway):
        hw.analog_inference(hw.open_device("pcm", seed=1), REGRESSOR, **arguments, times=0, out=path)
    if is_streamed:
        with pytest.raises(hw.InputError, match=r"resume\(path, inputs=..., targets=..., metric=...\)"):
            hw.resume(path)
        with pytest.raises(hw.InputError, match="differ from the run's data"):
            hw.resume(path, inputs=batches[:1], metric=compute_correlation)
    assert np.array_equal(hw.resume(path, **arguments if is_streamed else {}).scores, expected.scores)


def test_a_budget_follows_the_direction_of_the_metric():
    targets, device = (
        softmax((FEATURES + OFFSETS) @ HEAD, 1),
        hw.open_device("generic", weight_bits=2, seed=1),
    )
    run = hw.inference_budget(
        device, REGRESSOR, (FEATURES, OFFSETS), targets, metric="mse", dac_bits=10, trials=2
    )
    assert run.costliest == "weight_bits"
    assert run.costs["weight_bits"].value == pytest.approx(run.scores[0].mean(), rel=0.01)


def test_commands_and_sweeps_take_a_metric(cli, tmp_path):
    model, data = tmp_path / "model.onnx", tmp_path / "tokens.npz"
    model.write_bytes(LANGUAGE_MODEL.SerializeToString())
    np.savez(data, input_ids=TOKENS, attention_mask=MASK)
    expected = compute_perplexity(TOKENS[:, :-1], TOKENS[:, 1:], MASK[:, 1:] == 1)
    process = cli("analog", model, "--data", data, "--metric", "perplexity", "--device", "pcm", "--json")
    assert json.loads(process.stdout)["clean_score"] == pytest.approx(expected)
    fixed = {
        "model": LANGUAGE_MODEL,
        "inputs": (TOKENS, MASK),
        "metric": "perplexity",
        "trials": 1,
        "times": [0],
    }
    sweep = hw.sweep("analog_inference", "generic", {"weight_bits": [2, 16]}, settings=fixed, workers=1)
    coarse, fine = np.ravel(sweep.mean_score)
    assert fine == pytest.approx(expected, rel=1e-3)
    assert coarse != pytest.approx(expected, rel=1e-2)
