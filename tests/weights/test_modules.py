"""The weight experiments on PyTorch modules, against plain PyTorch and against the ONNX path."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.runfile.progress import watch_progress

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class MixedModel(nn.Module):
    """Has two inputs, a tied layer, and one layer of each kind."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(4, 8, 3, groups=2),
            nn.BatchNorm1d(8),
            nn.ReLU(inplace=True),
            nn.ConvTranspose1d(8, 8, 2),
        )
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, signal, offset):
        hidden = self.encoder(self.lstm(self.features(signal).mT)[0])
        hidden += offset[:, None]
        return self.second(self.first(hidden.mean(1)).tanh()), hidden


@pytest.fixture
def mixed():
    """The module, its inputs and its own outputs."""
    torch.manual_seed(0)
    module, inputs = MixedModel().eval(), (torch.randn(10, 4, 6), torch.randn(10, 8))
    with torch.no_grad():
        return module, inputs, module(*inputs)[0]


def run_sweep(*arguments, **options):
    return hw.weight_sweep(
        hw.open_device("gaussian", seed=1), *arguments, **{"factors": [0, 2], "trials": 1} | options
    )


def check_against_perturbed_modules(sweep, inputs, targets):
    for index in np.ndindex(sweep.scores.shape):
        outputs = sweep.perturbed_model(*index).eval()(*(item.clone() for item in inputs))
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        assert sweep.scores[index] == pytest.approx(functional.mse_loss(outputs, targets).item(), 1e-3, 1e-10)


def test_a_sweep_equals_plain_pytorch_with_perturbed_weights(mixed):
    sweep = run_sweep(*mixed, metric="mse", batch_size=4)
    assert (len(sweep.layers), sweep.weight_coverage) == (9, 1)
    assert (sweep.scores[:, 1] > 1e-7).all()
    check_against_perturbed_modules(sweep, *mixed[1:])


class SideEffectModel(nn.Module):
    """Its submodules work through their arguments, and it reads one layer's weights itself."""

    class Collector(nn.Linear):
        def forward(self, values):
            values.append(super().forward(values[-1]))

    def __init__(self):
        super().__init__()
        self.collector, self.relu = self.Collector(3, 3), nn.ReLU(inplace=True)
        self.late, self.early = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, inputs):
        values = [functional.linear(inputs, self.early.weight)]
        self.collector(values)
        self.relu(values[-1])
        return self.late(values[-1])


def test_a_sweep_is_right_for_submodules_with_side_effects():
    torch.manual_seed(0)
    inputs, targets = torch.randn(2, 9, 3)
    check_against_perturbed_modules(
        run_sweep(SideEffectModel(), inputs, targets, metric="mse"), [inputs], targets
    )


def test_a_sweep_computes_what_precedes_a_layer_once():
    sample_counts = []

    class Counter(nn.Module):
        def forward(self, inputs):
            sample_counts.append(len(inputs))
            return inputs * 2

    module = nn.Sequential(Counter(), nn.Linear(3, 3), nn.Sequential(nn.ReLU(), nn.Linear(3, 2)))
    run_sweep(module, torch.ones(50, 3), torch.ones(50, 2), metric="mse", factors=range(10), trials=3)
    assert sample_counts.count(50) == 1
    assert sum(sample_counts) < 60


@pytest.mark.parametrize("options", [{}, {"adc_bits": 24, "adc_bound": "calibrate"}])
@pytest.mark.parametrize("settings", [{}, {"line_resistance": 1e-9, "tile_inputs": 5, "tile_outputs": 5}])
def test_an_ideal_device_gives_the_digital_outputs(settings, options, mixed):
    run = hw.analog_inference(
        hw.open_device("generic", **settings), *mixed, metric="mse", trials=1, **options
    )
    assert run.scores.max() < 1e-9


def test_every_layer_is_analog_and_can_be_selected(mixed):
    device, options = hw.open_device("generic", seed=1), {"metric": "mse", "trials": 1, "times": 0}
    for index in range(9):
        run = hw.analog_inference(device, *mixed, layers=index, output_noise=0.1, **options)
        assert run.scores.item() > 1e-8
        assert len(run.exact_weights) == 8


def test_the_module_and_the_generators_are_not_changed(mixed):
    module, inputs, targets = mixed
    module.train().lstm.eval()
    module.first.register_forward_pre_hook(lambda layer, _: layer.bias.data.mul_(0).size()[:0] or None)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*inputs, targets), 4, shuffle=True)

    def capture_state():
        modules = [(item.training, sorted(vars(item)), len(item._forward_hooks)) for item in module.modules()]
        return modules, copy.deepcopy(module.state_dict()), torch.get_rng_state()

    before = capture_state()
    sweep = run_sweep(module, loader, metric="mse", layers="first")
    hw.analog_inference(hw.open_device("pcm"), module, loader, metric="mse", trials=1, times=0, dac_bits=6)
    after = capture_state()
    assert before[0] == after[0]
    torch.testing.assert_close(before[1:], after[1:], rtol=0, atol=0)
    expected = run_sweep(module, inputs, targets, metric="mse", layers="first")
    np.testing.assert_allclose(sweep.scores, expected.scores, rtol=1e-4)


def build_lenet(path):
    """Return the bundled LeNet as a module."""
    modules = [nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5), nn.Linear(800, 500), nn.Linear(500, 10)]
    for module, layer in zip(modules, hw.list_layers(path), strict=True):
        module.weight.data = torch.tensor(layer.matrix).reshape(module.weight.shape)
        module.bias.data = torch.tensor(layer.bias).float()
    pool = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(modules[0], pool, modules[1], pool, nn.Flatten(), modules[2], nn.ReLU(), modules[3])


def test_lenet_agrees_with_its_onnx_model(lenet):
    path, images, labels = lenet
    module = build_lenet(path)
    sweeps = [run_sweep(model, images, labels, factors=[1, 3]) for model in (path, module)]
    np.testing.assert_allclose(sweeps[1].accuracy, sweeps[0].accuracy, atol=0.005)  # the same draws
    options = {"times": 86_400, "trials": 8, "dac_bits": 7, "adc_bits": 9, "output_noise": 0.06}
    runs = [
        hw.analog_inference(hw.open_device("pcm", seed=1), model, images, labels, **options)
        for model in (path, module)
    ]
    assert runs[0].clean_accuracy == runs[1].clean_accuracy
    expected, actual = (run.interval() for run in runs)
    assert abs(actual.value - expected.value) <= np.hypot(*(x.high - x.value for x in (expected, actual)))


def test_perplexity_equals_the_loss_of_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2, initializer_range=0.5
    )
    module, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (6, 8))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(8) < torch.arange(3, 9)[:, None]).long()}
    labels = tokens.where(inputs["attention_mask"] == 1, -100)
    sweep = run_sweep(module, inputs, metric="perplexity")
    for row in (0, 5, 8):
        loss = sweep.perturbed_model(row, 1, 0)(**inputs, labels=labels).loss
        assert sweep.scores[row, 1, 0] == pytest.approx(loss.exp().item(), rel=1e-4)
    run = hw.analog_inference(hw.open_device("generic"), module, inputs, labels, metric="perplexity", times=0)
    assert run.scores == pytest.approx(module(**inputs, labels=labels).loss.exp().item(), rel=1e-4)
    assert run.exact_weights == ["transformer.wte.weight", "transformer.wpe.weight"]
    assert module.config.use_cache


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_a_single_score_is_compared_with_its_threshold(activation):
    torch.manual_seed(0)
    linear, inputs = nn.Linear(3, 1), torch.randn(30, 3)
    assert run_sweep(nn.Sequential(linear, activation), inputs, linear(inputs) > 0).clean_accuracy == 1


def test_a_function_gets_the_type_of_the_targets(mixed):
    module, inputs, targets = mixed
    by_tensor = run_sweep(*mixed, metric=functional.l1_loss, layers=0)
    by_array = run_sweep(
        module, inputs, targets.numpy(), metric=lambda x, y: np.mean(np.abs(x - y)), layers=0
    )
    np.testing.assert_allclose(by_tensor.scores, by_array.scores, rtol=1e-5)
    assert by_tensor.metric == "l1_loss"


def test_a_wrong_input_shape_gets_one_error(mixed):
    module, (signal, offset), targets = mixed
    with pytest.raises(
        hw.InputError, match=r"cannot run a batch with inputs\[0\] of shape \(2, 3, 6\).*channels"
    ):
        run_sweep(module, (signal[:, :3], offset), targets, metric="mse")
    with pytest.raises(hw.InputError, match=r"missing 1 required positional argument: 'offset'"):
        run_sweep(module, signal, targets, metric="mse")
    with pytest.raises(hw.InputError, match="cannot take this model"):
        hw.sweep("weight_sweep", "pcm", {"trials": [1]}, settings={"model": module})


def test_a_run_resumes_with_the_same_module_and_data_only(mixed, tmp_path):
    def interrupt_halfway(kind, done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    module, inputs, targets = mixed
    options, path = {"metric": "mse", "times": [0, 60], "trials": 2, "batch_size": 6}, tmp_path / "run.h5"
    expected = hw.analog_inference(hw.open_device("pcm", seed=1), *mixed, **options)
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_halfway):
        hw.analog_inference(hw.open_device("pcm", seed=1), *mixed, **options, out=path)
    program = (
        f"import sys, hwnoise; print(hwnoise.load_run({str(path)!r})); assert 'torch' not in sys.modules"
    )
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "pass model, inputs to hwnoise.resume" in output
    with pytest.raises(hw.InputError, match=r"resume\(path, model=..., inputs=..., targets=...\)"):
        hw.resume(path)
    with pytest.raises(hw.InputError, match="model differs"):
        hw.resume(path, model=MixedModel(), inputs=inputs, targets=targets)
    with pytest.raises(hw.InputError, match="differ from the run's data"):
        hw.resume(path, model=module, inputs=inputs, targets=targets + 1)
    resumed = hw.resume(path, model=copy.deepcopy(module), inputs=inputs, targets=targets)
    assert np.array_equal(resumed.scores, expected.scores)


@pytest.mark.parametrize("options", [{}, {"dac_bits": 8}])
def test_the_memory_saving_mode_gives_the_same_scores(options, mixed, monkeypatch):
    def run_inference():
        device = hw.open_device("pcm", seed=1)
        return hw.analog_inference(
            device, *mixed, metric="mse", times=[0, 1e5], trials=2, batch_size=4, **options
        )

    expected = run_inference()
    monkeypatch.setattr("hwnoise.pytorch.module_model._MAX_RESIDENT_WEIGHTS", 0)
    np.testing.assert_allclose(run_inference().scores, expected.scores, rtol=0.02)


def test_a_bench_is_written_once_per_layer_and_trial(mixed, interruptible_device):
    hw.analog_inference(interruptible_device, *mixed, metric="mse", trials=2, batch_size=3)
    assert len(interruptible_device.synapses.written) == 2 * 9
