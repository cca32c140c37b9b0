import json
import tracemalloc

import numpy as np
import onnx
import pytest

import hwnoise as hw
from hwnoise.inference.datasets import load_images
from hwnoise.inference.images import prepare_images

FAST_OPTIONS = ("--device", "gaussian", "--limit", 200, "--trials", 1, "--seed", 3, "--json")


def test_weights_command_matches_python_api(cli, lenet, tmp_path):
    arguments = "--layers", "layer4", "layer10", "--factors", "0.5,1", "2:3:0.5", "--out", tmp_path / "run.h5"
    output = json.loads(cli("weights", *arguments, *FAST_OPTIONS).stdout)
    options = {"layers": ["layer4", "layer10"], "factors": [0.5, 1, 2, 2.5, 3], "trials": 1}
    assert output == hw.weight_sweep(hw.open_device("gaussian", seed=3), *lenet, **options).to_json()
    assert output == hw.load_run(tmp_path / "run.h5").to_json()
    rerun = cli("weights", *arguments, *FAST_OPTIONS)
    assert (rerun.returncode, "already exists" in rerun.stderr) == (2, True)


def test_analog_command_matches_python_api(cli, lenet):
    arguments = "--times", 0, 3600, "--dac-bits", 5, "--adc-bits", 6, "--output-noise", 0.2
    output = json.loads(
        cli("analog", *arguments, "--neurons", "optical", *FAST_OPTIONS, "--device", "pcm").stdout
    )
    options = {"times": [0, 3600], "dac_bits": 5, "adc_bits": 6, "output_noise": 0.2, "trials": 1}
    run = hw.analog_inference(
        hw.open_device("pcm", seed=3), *lenet, neurons=hw.open_device("optical"), **options
    )
    assert output == run.to_json()


def test_commands_print_tables_and_layer_sizes(cli):
    assert "most sensitive first" in cli("weights", *FAST_OPTIONS[:-1]).stdout
    assert "clipped" in cli("analog", *FAST_OPTIONS[:-1]).stdout
    layers = json.loads(cli("layers", "--json").stdout)["layers"]
    assert [layer["weights"] for layer in layers] == [500, 25_000, 400_000, 5000]


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("weights", "--times"),
        ("weights", "--neurons"),
        ("weights", "--noisy-layers"),
        ("weights", "--dac-bits"),
        ("analog", "--factors"),
        ("analog", "--loss"),
    ],
)
def test_option_of_the_other_experiment_is_rejected(command, option, cli):
    process = cli(command, *FAST_OPTIONS, option, 1)
    assert (process.returncode, f"No such option: {option}" in process.stderr) == (2, True)
    assert option not in cli(command, "--help").stdout.split()


def test_custom_model_requires_scaling_options(cli, lenet, tmp_path):
    digits, labels = load_images(None)
    np.savez(tmp_path / "digits.npz", images=digits, labels=labels)
    arguments = "weights", "--data", tmp_path / "digits.npz", *FAST_OPTIONS, "--factors", 1, lenet[0]
    misscaled = cli(*arguments, "--std", "1e3")
    assert "is low (chance is" in misscaled.stderr
    assert "is low (chance is" in json.loads(misscaled.stdout)["notes"][0]
    for scaling in (["--invert"], ["--divide", 255, "--mean", 0, "--invert"]):
        assert json.loads(cli(*arguments, *scaling).stdout)["clean_accuracy"] > 0.97


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--factors", "one"], "--factors takes numbers"),
        (["--factors", "3:1:1"], "must ascend"),
        (["--factors", "0:1:1e-12"], "must ascend"),
        (["--layers", "conv"], "choose from layer1, layer4"),
        (["--std", "0"], "std must be positive"),
        (["--mean", "1,2,3"], "mean has 3 values"),
        (["--limit", "0"], "limit must be at least 1"),
        (["--device", "tanh"], "has no synapses"),
        (["absent.onnx"], "Cannot read absent.onnx"),
    ],
)
def test_invalid_option_prints_one_error_line(arguments, message, cli):
    process = cli("weights", *FAST_OPTIONS, *arguments)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr


@pytest.mark.parametrize(
    ("stored_shape", "input_shape", "rearrange"),
    [
        ((6, 5), (1, 6, 5), lambda x: x[:, None]),
        ((6, 5), (6, 5, 1), lambda x: x[..., None]),
        ((6, 5), (30,), lambda x: x.reshape(-1, 30)),
        ((30,), (1, 6, 5), lambda x: x.reshape(-1, 1, 6, 5)),
        ((6, 5, 3), (3, 6, 5), lambda x: x.transpose(0, 3, 1, 2)),
        ((6, 5, 3), (3, "height", "width"), lambda x: x.transpose(0, 3, 1, 2)),
        ((3, 6, 5), (6, 5, 3), lambda x: x.transpose(0, 2, 3, 1)),
    ],
)
def test_images_are_reshaped_for_the_model(stored_shape, input_shape, rearrange, model_builder):
    images = np.random.default_rng(0).integers(0, 256, (4, *stored_shape), np.uint8)
    prepared = prepare_images(
        model_builder(input_shape).append_node("Relu").build_model(), images, invert=True, mean=0.5, std=2
    )
    np.testing.assert_allclose(prepared, rearrange((1 - images / 255 - 0.5) / 2), atol=1e-6)


def test_scaling_is_per_channel(model_builder):
    model = model_builder((3, 6, 5)).append_node("Relu").build_model()
    for shape in ((2, 6, 5, 3), (2, 3, 6, 5)):
        prepared = prepare_images(model, np.full(shape, 7.0), mean=[1, 3, 7], std=[2, 1, 1])
        assert prepared.mean(axis=(0, 2, 3)).tolist() == [3, 4, 0]


def test_incompatible_images_are_rejected(model_builder):
    with pytest.raises(hw.InputError, match="shape"):
        prepare_images(model_builder((1, 6, 5)).append_node("Relu").build_model(), np.zeros((2, 5, 6)))
    bytes_model = (
        model_builder((4,), dtype=np.uint8).append_node("Cast", to=onnx.TensorProto.FLOAT).build_model()
    )
    assert prepare_images(bytes_model, np.full((2, 4), 200, np.uint8)).tolist() == [[200] * 4] * 2
    with pytest.raises(hw.InputError, match="takes uint8 values"):
        prepare_images(bytes_model, np.full((2, 4), 200, np.uint8), divide=255)


@pytest.mark.parametrize(
    "encode", [lambda x: x.astype(np.int64), lambda x: x / 255, lambda x: 255 - x, hw.black_on_white]
)
def test_bundled_lenet_accepts_every_digit_encoding(encode, cli, lenet, tmp_path):
    digits, labels = load_images(None)
    np.savez(tmp_path / "digits.npz", images=encode(digits[:200]), labels=labels[:200])
    process = cli(
        "weights", "--data", tmp_path / "digits.npz", *FAST_OPTIONS, "--factors", 1, "--layers", "layer10"
    )
    assert json.loads(process.stdout)["clean_accuracy"] == np.mean(hw.classify(*lenet[:2]) == lenet[2])


def test_preparing_images_makes_one_copy(model_builder):
    model, images = (
        model_builder((3, 64, 64)).append_node("Relu").build_model(),
        np.zeros((200, 64, 64, 3), np.uint8),
    )
    tracemalloc.start()
    prepared = prepare_images(model, images, mean=[1, 2, 3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prepared.flags.c_contiguous
    assert peak < 1.3 * prepared.nbytes
