"""A converted module in the usual training loops and tools."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hwnoise as hw
from hwnoise.core.errors import InputError
from hwnoise.pytorch import (
    convert_to_analog,
    convert_to_digital,
    get_analog_layers,
    program_layers,
    set_read_time,
)

INPUTS = torch.randn(6, 2, 5, 5, generator=torch.Generator().manual_seed(1))


def build_network():
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 8), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.Linear(8, 3))


@pytest.fixture(params=[{}, {"dac_bits": 8, "adc_bits": 10}], ids=["frozen_weights", "converters"])
def analog(request):
    return convert_to_analog(build_network(), hw.open_device("pcm", seed=1), **request.param)


def test_training_draws_new_errors_and_evaluation_keeps_them(analog):
    first = analog.eval()(INPUTS)
    assert analog(INPUTS).equal(first)
    assert not analog.train()(INPUTS).equal(analog(INPUTS))
    assert analog.eval()(INPUTS).equal(first)
    program_layers(analog, seed=2)
    assert not analog(INPUTS).equal(first)


def test_read_time_changes_the_drift_of_one_programming():
    analog = convert_to_analog(build_network(), hw.open_device("pcm", seed=1, drift_compensation=False))
    first = analog.eval()[5](torch.eye(8)) - analog[5].bias
    set_read_time(analog, 1e7)
    assert 0.4 < (analog[5](torch.eye(8)) - analog[5].bias).norm() / first.norm() < 0.65
    set_read_time(analog, 0)
    assert (analog[5](torch.eye(8)) - analog[5].bias).equal(first)


@pytest.mark.parametrize("change", ["in place", "data", "new data", "new parameter", "state_dict"])
def test_evaluation_notices_changed_weights(analog, change):
    first, last = analog.eval()(INPUTS), analog[5]
    zeros = torch.zeros(3, 8)
    with torch.no_grad():
        match change:
            case "in place":
                last.weight.zero_()
            case "data":
                last.weight.data.zero_()
            case "new data":
                last.weight.data = zeros
            case "new parameter":
                last.weight = nn.Parameter(zeros)
            case "state_dict":
                analog.load_state_dict(analog.state_dict() | {"5.weight": zeros})
    assert not first.equal(last.bias.expand(6, 3))
    assert analog(INPUTS).equal(last.bias.expand(6, 3))


def test_seed_fixes_a_run_and_the_global_generator_is_untouched():
    network, results = build_network(), []
    state = torch.get_rng_state()
    for seed in (1, 1, 2):
        analog = convert_to_analog(network, hw.open_device("pcm", seed=seed, d_read_a=1e-3), output_noise=0.1)
        optimizer = torch.optim.AdamW(analog.double().parameters())
        for _ in range(3):
            optimizer.zero_grad()
            analog(INPUTS.double()).square().sum().backward()
            optimizer.step()
        results.append(analog[0].weight)
    assert results[0].equal(results[1])
    assert not results[0].equal(results[2])
    assert torch.get_rng_state().equal(state)


def test_original_is_unchanged_and_shares_the_state_dict_format():
    network = build_network()
    expected = network(INPUTS)
    analog = convert_to_analog(network, hw.open_device("pcm"), adc_bits=8)
    analog(INPUTS).sum().backward()
    assert type(analog) is nn.Sequential
    assert type(analog[0].weight) is nn.Parameter
    torch.testing.assert_close(analog.state_dict(), network.state_dict(), rtol=0, atol=0)
    assert convert_to_digital(analog)(INPUTS).equal(expected)
    torch.optim.SGD(analog.parameters(), 1.0).step()
    assert network(INPUTS).equal(expected)
    assert network[0].weight.grad is None


def test_copies_have_the_same_errors_and_their_own_weights(analog):
    expected, stream = analog.eval()(INPUTS), io.BytesIO()
    torch.save(analog, stream)
    for duplicate in (copy.deepcopy(analog), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        assert duplicate(INPUTS).equal(expected)
        nn.init.zeros_(duplicate[0].weight)
        assert not duplicate(INPUTS).equal(expected)
    assert analog(INPUTS).equal(expected)


def test_gradient_is_that_of_the_stored_weights():
    analog = convert_to_analog(nn.Linear(5, 4), hw.open_device("pcm", seed=1), adc_bits=3, dac_bits=3)
    inputs, gradient = torch.randn(7, 5, requires_grad=True), torch.randn(7, 4)
    analog(inputs).backward(gradient)
    torch.testing.assert_close(inputs.grad, gradient @ get_analog_layers(analog)["weight"].read_weights())
    torch.testing.assert_close(analog.weight.grad, gradient.T @ inputs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_module_follows_a_change_of_dtype(analog, dtype):
    expected = analog.eval()(INPUTS)
    outputs = analog.to(dtype)(INPUTS.to(dtype))
    assert outputs.dtype == dtype
    torch.testing.assert_close(outputs.float(), expected, atol=0.02, rtol=0)


def test_autocast_gives_reduced_outputs_and_full_gradients(analog):
    expected = analog.eval()(INPUTS)
    with torch.autocast("cpu"):
        outputs = analog(INPUTS)
    outputs.sum().backward()
    assert (outputs.dtype, analog[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(outputs.float(), expected, atol=0.02, rtol=0)


def test_programming_from_inference_mode_supports_gradients(analog):
    with torch.inference_mode():
        expected = analog.eval()(INPUTS)
    outputs = analog(INPUTS)
    outputs.sum().backward()
    assert outputs.equal(expected)


def test_compiled_module_has_the_eager_errors_and_gradients(analog):
    torch.compiler.reset()
    duplicate = copy.deepcopy(analog)
    compiled = torch.compile(duplicate, backend="aot_eager")
    for is_training in (True, True, False):
        expected, actual = (model.train(is_training)(INPUTS) for model in (analog, compiled))
        torch.testing.assert_close(actual, expected)
        (expected.sum() + actual.sum()).backward()
    torch.testing.assert_close(duplicate[0].weight.grad, analog[0].weight.grad)


def test_concurrent_calls_all_get_the_errors(analog):
    expected = analog.eval()(INPUTS)
    with ThreadPoolExecutor(3) as pool:
        assert all(outputs.equal(expected) for outputs in pool.map(analog, [INPUTS] * 30))


def test_interrupted_call_restores_the_parameters(analog):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    analog[3].register_forward_hook(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        analog(INPUTS)
    assert type(analog[0].weight) is nn.Parameter


def test_training_compensates_the_mean_drift():
    inputs, device = torch.randn(64, 8), hw.open_device("pcm", seed=1, drift_compensation=False)
    teacher = nn.Linear(8, 4, bias=False).requires_grad_(False)
    analog = convert_to_analog(nn.Linear(8, 4, bias=False), device, time=1e7)
    optimizer = torch.optim.SGD(analog.parameters(), 0.2)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.mse_loss(analog(inputs), teacher(inputs)).backward()
        optimizer.step()
    # Drift with the exponent 0.05 leaves (1e7 / 20)^-0.05 = 0.52 of a conductance.
    assert (teacher.weight.norm() / analog.weight.norm()).item() == pytest.approx(0.52, abs=0.05)


def test_bench_is_not_rewritten_by_a_training_loop():
    writes = []
    device = hw.crossbar_from_callables(writes.append, lambda inputs: inputs @ writes[-1].T, shape=(4, 4))
    analog = convert_to_analog(nn.Linear(4, 4), device)
    analog(torch.rand(2, 4)).sum().backward()
    torch.optim.SGD(analog.parameters(), 0.1).step()
    write_count = len(writes)
    with pytest.raises(InputError, match="use train_in_situ"):
        analog(torch.rand(2, 4))
    assert len(writes) == write_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "6"}, "Unknown layer '6'"),
        ({"layers": 0, "digital_layers": "0"}, "leave no analog layer"),
        ({"time": 1e9}, "time=1e.09 s is unknown"),
        ({"adc_bit": 3}, "adc_bit"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(InputError, match=message):
        convert_to_analog(build_network(), hw.open_device("rram"), **options)


def test_invalid_inputs_and_weights_name_the_layer():
    analog = convert_to_analog(build_network(), hw.open_device("pcm"), adc_bits=8)
    with pytest.raises(InputError, match=r"0.weight must have 2 channels .* \[1, 3, 5, 5\]"):
        analog(torch.ones(1, 3, 5, 5))
    with pytest.raises(InputError, match=r"3.weight must have shape \[..., 36\], not \[1, 64\]"):
        analog(torch.ones(1, 2, 6, 6))
    nn.init.constant_(analog[3].weight, torch.nan)
    with pytest.raises(InputError, match=r"The weights of 3\.weight must be finite"):
        analog(INPUTS)
