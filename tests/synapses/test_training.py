import argparse
import runpy

import numpy as np
import onnxruntime
import pytest

import hwnoise as hw
from hwnoise.inference.datasets import black_on_white, load_images

torch = pytest.importorskip("torch")
pytest.importorskip("mlxtend")


@pytest.fixture(scope="module")
def script(repository):
    return argparse.Namespace(**runpy.run_path(str(repository / "scripts" / "train_lenet.py")))


def test_exported_model_matches_trained_network(script):
    digits, labels = load_images(None)
    options = argparse.Namespace(seed=0, epochs=1, factor=1.0, time=0.0)
    baseline, noisy = (
        script.train_network(digits[:128], labels[:128], device, options)
        for device in (None, hw.open_device("rram"))
    )
    assert not torch.equal(baseline[0].weight, noisy[0].weight)
    images = black_on_white(digits[:9])
    session = onnxruntime.InferenceSession(script.export_onnx(noisy).SerializeToString())
    (exported_scores,) = session.run(None, {"image": images})
    np.testing.assert_allclose(
        exported_scores, noisy(torch.from_numpy(images)).softmax(1).detach(), atol=1e-6
    )


def test_injected_errors_match_the_device_and_pass_gradients(script):
    network = script.build_lenet()
    weights = network.get_parameter("7.weight")
    stored = script.perturb_weights(network, hw.open_device("gaussian", seed=1), 0.5, 0.0)["7.weight"]
    assert (stored - weights).std().item() == pytest.approx(0.5 * weights.std().item(), rel=0.01)
    stored.sum().backward()
    assert (weights.grad == 1).all()
