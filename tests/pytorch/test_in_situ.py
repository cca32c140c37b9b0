"""Training with the forward pass on an emulated array, on a user's crossbar and on a virtual bench."""

import copy
import itertools

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hwnoise as hw
from hwnoise.core.errors import InputError
from hwnoise.device.pulse_model import PulseModel, PulseResponse
from hwnoise.pytorch import convert_to_analog, train_in_situ

INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))
TARGETS = INPUTS @ torch.tensor([[1.0, -0.5], [0.3, 0.8], [-0.7, 0.2], [0.1, -1.0]])
BATCHES = list(zip(INPUTS.split(16), TARGETS.split(16), strict=True))
PULSES = PulseModel(
    potentiation=PulseResponse(step=(0.02, -0.02), d_step=1e-6, d_gain=0.01, lag=0.3),
    depression=PulseResponse(step=(0.0, -0.02), d_step=1e-6),
)
mse_loss = nn.functional.mse_loss


def open_mask(writes, transmission=0.6):
    """Open an array whose gain the training does not know."""

    def multiply_inputs(inputs):
        return transmission * inputs @ writes[-1].T

    return hw.crossbar_from_callables(
        lambda levels: writes.append(levels.copy()), multiply_inputs, shape=(4, 4)
    )


def open_pulsed_twin(model=PULSES):
    twin = hw.open_device("generic", seed=2)
    twin.pulse_model = model
    return twin


@pytest.mark.parametrize(("method", "epochs"), [("pat", 20), ("spsa", 60)])
def test_training_corrects_a_gain_that_only_the_hardware_has(method, epochs):
    module = nn.Linear(4, 2, bias=False)
    run = train_in_situ(module, open_mask([]), BATCHES, mse_loss, method, epochs=epochs, learning_rate=0.15)
    assert mse_loss(run.module(INPUTS), TARGETS) < 1e-3
    assert mse_loss(0.6 * module(INPUTS), TARGETS) < 1e-3


def test_error_free_training_equals_pytorch():
    module = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    reference = copy.deepcopy(module)
    run = train_in_situ(
        module, hw.open_device("generic"), iter(BATCHES), mse_loss, epochs=2, schedule="constant"
    )
    optimizer, losses = torch.optim.Adam(reference.parameters(), 3e-3), []
    for inputs, targets in BATCHES * 2:
        optimizer.zero_grad()
        (loss := mse_loss(reference(inputs), targets)).backward()
        losses.append(loss.item())
        optimizer.step()
    np.testing.assert_allclose(run.losses, losses, rtol=1e-5)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_gradient_comes_from_the_twin_and_not_from_the_device():
    module = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    initial = copy.deepcopy(module)
    twin = hw.open_device("generic", stuck_off=1.0)
    train_in_situ(module, hw.open_device("pcm", seed=1), BATCHES, mse_loss, twin=twin)
    torch.testing.assert_close(module[0].weight, initial[0].weight, atol=3e-3, rtol=0)
    assert (module[1].weight - initial[1].weight).abs().max() > 5e-3


@pytest.mark.parametrize("method", ["pat", "spsa"])
def test_write_count_is_shown_before_the_first_write(method, caplog):
    writes, counts_at_message = [], []
    caplog.handler.addFilter(lambda record: counts_at_message.append(len(writes)) or True)
    shared = nn.Linear(4, 4)
    module = nn.Sequential(shared, nn.Linear(4, 4), shared)
    device = open_mask(writes)
    run = train_in_situ(module, device, [(INPUTS, INPUTS)] * 3, mse_loss, method)
    assert run.write_count == sum(levels.size for levels in writes)
    assert f"{run.write_count:,} weight writes" in caplog.records[0].message
    assert counts_at_message[0] == 0


def test_training_adapts_to_the_stuck_cells_of_one_array():
    module, device = (
        nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2)),
        hw.open_device("generic", seed=1, stuck_on=0.1),
    )
    run = train_in_situ(module, device, BATCHES, mse_loss, epochs=40, learning_rate=0.03)
    same_array = hw.open_device("generic", seed=1, stuck_on=0.1, fault_map="fixed")
    assert mse_loss(convert_to_analog(module, same_array)(INPUTS), TARGETS) < 0.02
    assert mse_loss(module(INPUTS), TARGETS) > 0.1
    assert 'fault_map="fixed"' in run.notes[0]


def test_max_weight_clips_the_analog_weights():
    module = nn.Linear(4, 2)
    train_in_situ(module, hw.open_device("generic"), BATCHES, mse_loss, learning_rate=0.3, max_weight=0.25)
    assert module.weight.abs().max() == 0.25


def test_pulses_quantise_the_updates():
    step = PulseResponse(step=(0.01, 0.0))
    module = nn.Linear(4, 2, bias=False)
    initial = module.weight.detach().clone()
    twin = open_pulsed_twin(PulseModel(potentiation=step))
    run = train_in_situ(
        module, hw.open_device("generic", seed=1), BATCHES, mse_loss, twin=twin, learning_rate=0.03
    )
    pulses = (module.weight - initial) / 0.01  # the full range is 2 / sqrt(4) = 1
    torch.testing.assert_close(pulses, pulses.round(), atol=1e-3, rtol=0)
    assert 0 < pulses.round().abs().sum() <= run.pulse_count


def test_pulsed_training_converges_with_soft_bounds():
    run = train_in_situ(nn.Linear(4, 2), open_pulsed_twin(), BATCHES, mse_loss, epochs=30, learning_rate=0.1)
    assert run.pulse_count > 0
    assert run.summary()["final_loss"] < 0.1 * run.losses[0]


def interrupt_at_call(call_index):
    calls = itertools.count()

    def compute_loss(outputs, targets):
        if next(calls) == call_index:
            raise KeyboardInterrupt
        return mse_loss(outputs, targets)

    return compute_loss


@pytest.mark.parametrize(("method", "has_twin"), [("pat", True), ("spsa", False)])
def test_resumed_run_equals_an_uninterrupted_one(method, has_twin, tmp_path, cli):
    def build_module():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 2))

    batches = DataLoader(TensorDataset(INPUTS, TARGETS), 16, shuffle=True)
    module, path, twin = build_module(), tmp_path / "run.h5", open_pulsed_twin() if has_twin else None
    initial, state = copy.deepcopy(module), torch.get_rng_state()
    options = {"method": method, "twin": twin, "epochs": 3, "output_noise": 0.05}
    expected = train_in_situ(module, hw.open_device("pcm", seed=1), batches, mse_loss, **options)
    assert torch.get_rng_state().equal(state)
    with pytest.raises(KeyboardInterrupt):
        train_in_situ(
            initial, hw.open_device("pcm", seed=1), batches, interrupt_at_call(6), out=path, **options
        )
    assert 0 < np.isfinite(hw.load_run(path).losses).sum() < 12
    assert "hwnoise.resume(path, module=" in cli("resume", path).stderr
    arguments = {"batches": batches, "loss_function": mse_loss, "twin": twin}
    with pytest.raises(InputError, match="module is not that of the run"):
        hw.resume(path, module=nn.Linear(4, 2), **arguments)
    resumed_module, loaded_module = build_module(), build_module()
    resumed = hw.resume(path, module=resumed_module, **arguments)
    resumed.load_weights(loaded_module)
    np.testing.assert_array_equal(resumed.losses, expected.losses)
    assert resumed.module(INPUTS).equal(expected.module(INPUTS))
    for result in (resumed_module, loaded_module):
        torch.testing.assert_close(result.state_dict(), module.state_dict(), rtol=0, atol=0)
    with h5py.File(path) as file:
        assert file["checkpoint"].dtype == np.float64


def test_virtual_bench_resumes_with_the_remaining_writes(tmp_path):
    module, path = nn.Linear(2, 1, bias=False), tmp_path / "run.h5"
    batches = [(torch.eye(2), torch.tensor([[0.8], [-0.6]]))] * 6
    with hw.open_device("sim:crossbar", seed=1, shape=(2, 2)) as device, pytest.raises(KeyboardInterrupt):
        train_in_situ(module, device, batches, interrupt_at_call(4), learning_rate=0.3, out=path)
    run = hw.resume(path, module=module, batches=batches, loss_function=mse_loss)
    assert run.origin == "virtual bench"
    assert run.losses[-1] < 0.3 * run.losses[0]
    assert any("takes 3 steps and 6 weight writes" in text for _, text in run.record.events)
    with pytest.raises(InputError, match="bench is closed"):
        run.module(torch.eye(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "backprop"}, "method"),
        ({"epochs": 0}, "epochs"),
        ({"batches": []}, "batches has no batch"),
        ({"batches": [INPUTS]}, r"pair \(inputs, targets\)"),
        ({"batches": [(INPUTS[:, :3], TARGETS)]}, r"shape \[..., 4\], not \[64, 3\]"),
        ({"loss_function": lambda outputs, targets: outputs}, "one number, not shape"),
        ({"loss_function": lambda outputs, targets: outputs.sum() * np.nan}, "returned nan"),
        ({"loss_function": lambda outputs, targets: 1.0}, "needs a differentiable"),
        ({"pulsed_updates": True}, "needs a twin with a pulse model"),
        ({"twin": "twin.toml"}, "twin must be an emulator"),
    ],
)
def test_invalid_argument_is_refused_before_any_write(options, message):
    writes = []
    with pytest.raises(InputError, match=message):
        train_in_situ(
            nn.Linear(4, 2), open_mask(writes), **{"batches": BATCHES, "loss_function": mse_loss} | options
        )
    assert not writes
