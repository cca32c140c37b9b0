"""The device contract, tested on the emulator and on every virtual bench."""

import json

import numpy as np
import pytest

import hwnoise as hw

DEVICES = {
    "emulator": ("optical", {}),
    "multiplexed emulator": ("optical", {"layout": "multiplexed", "guard_slots": 4}),
    "sim:optical": ("sim:optical", {}),
    "sim:memristor": ("sim:memristor", {}),
    "sim:serial": ("sim:serial", {}),
    "DS1000Z": ("sim:optical", {"meter": "rigol_ds1000z"}),
    "34465A": ("sim:optical", {"meter": "keysight_34465a"}),
    "2400": ("sim:memristor", {"source": "keithley_2400"}),
    "34461A": ("sim:optical", {"meter": "keysight_34461a", "curve_reads": 2}),
    "PM100D": ("sim:optical", {"meter": "thorlabs_pm100", "curve_reads": 2}),
}
CURVES = {
    "optical": lambda drive: np.sin(np.pi / 4 * (drive + 1)) ** 2,
    "sim:optical": lambda drive: np.sin(np.pi / 4 * (drive + 1)) ** 2,
    "sim:memristor": lambda drive: np.sinh(drive) / np.sinh(1),
    "sim:serial": lambda drive: np.tanh(1.2 * drive),
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    name, settings = DEVICES[request.param]
    with hw.open_device(name, seed=1, **settings) as device:
        yield device


def test_description_is_json_and_names_the_origin(device):
    description = json.loads(json.dumps(device.describe(), allow_nan=False))
    assert description["origin"] == ("virtual bench" if device.name.startswith("sim:") else "emulator")
    assert description["drive_range"] == [-1, 1]
    assert "127.0.0.1" not in json.dumps(description)


def test_each_reading_belongs_to_its_drive(device):
    drive = np.random.default_rng(0).uniform(-1, 1, (3, 17))
    drive[0, :2] = -1, 1
    readings = device.neurons.start(5, 3, 17).step(drive)
    assert readings.values.shape == readings.flags.shape == readings.times.shape == (3, 17)
    assert readings.flags.dtype == np.uint8
    assert not readings.flags.any()
    np.testing.assert_allclose(readings.values, CURVES[device.name](drive), atol=0.16)


def test_times_follow_the_layout(device):
    layout, sequence = device.neurons.layout, device.neurons.start(5, 2, 3)
    first, second = (sequence.step(np.zeros((2, 3))).times for _ in range(2))
    if layout.kind == "parallel":
        expected, step = np.zeros((2, 3)), layout.step_time
    else:
        slots = np.arange(2 * (layout.guard_slots + 3)).reshape(2, -1)
        expected = slots[:, layout.guard_slots :] * layout.slot_time
        step = max(layout.step_time, slots.size * layout.slot_time)
    np.testing.assert_allclose(first, expected, rtol=1e-4, atol=1e-12)
    # A list sweep ends with one more slot, at the rest level.
    np.testing.assert_allclose(
        second - first, step, atol=1.01 * layout.slot_time * device.name.startswith("sim:")
    )


def test_noise_has_the_configured_variance(device):
    for drive in (-1.0, 1.0):
        values = device.neurons.respond(np.full(620, drive))[20:]
        expected = 1e-4 + 1e-3 * CURVES[device.name](drive) ** 2
        assert values.var(ddof=1) == pytest.approx(expected, rel=4.5 * np.sqrt(2 / len(values)))


def test_a_second_call_has_independent_noise(device):
    first, second = (device.neurons.respond(np.zeros(200)) for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3


def test_dark_readings_hold_none_of_the_neurons_noise(device):
    dark = device.neurons.read_dark(3, 200)
    if dark is None:
        assert "2400" in device.details["instruments"]["source"]
        return
    assert dark.values.shape == dark.flags.shape == dark.times.shape == (1, 200)
    assert dark.values.var() < 2e-5
    assert abs(dark.values.mean()) < 0.03


@pytest.mark.parametrize(
    ("drive", "message"),
    [([[0, 1.0001]], "outside the range"), ([[0, np.nan]], "finite"), ([[0, 0, 0]], "shape")],
)
def test_bad_drive_is_rejected(device, drive, message):
    with pytest.raises(hw.InputError, match=message):
        device.neurons.start(0, 1, 2).step(drive)


def test_reservoir_saturates_its_drive_and_counts_it(device):
    reservoir = hw.Reservoir(w_in=[1.0, -1.0], w_res=np.zeros((2, 2)), gamma=0.0)
    run = device.neurons.start(0, 1, 2).run(reservoir, [0.5, 3.0], record_states=True)
    assert run.saturated == 2
    np.testing.assert_allclose(run.states[1, 0], CURVES[device.name](np.array([1, -1])), atol=0.16)


def test_synapses_store_signed_weights(device):
    weights = np.random.default_rng(1).normal(size=(4, 5)).astype(np.float32)
    stored = device.synapses.program(weights, 7).values()
    assert stored.shape == weights.shape
    assert 0 < np.sqrt(np.mean((stored - weights) ** 2)) < 0.06 * np.abs(weights).max()


@pytest.mark.parametrize("name", ["optical", "sim:optical", "sim:memristor", "sim:serial"])
def test_one_seed_fixes_the_readings(name):
    def acquire_readings(seed):
        with hw.open_device(name, seed=seed) as device:
            sequence = device.neurons.start(device.keys.fresh(), 2, 30)
            steps = [sequence.step(np.zeros((2, 30))).values.ravel() for _ in range(3)]
            return np.concatenate([*steps, device.synapses.cells.write(np.full(5, 0.5), 1).values()])

    first = acquire_readings(4)
    np.testing.assert_array_equal(first, acquire_readings(4))
    assert (first != acquire_readings(5)).mean() > 0.5


@pytest.mark.parametrize("name", ["optical", "sim:optical", "sim:memristor", "sim:serial"])
def test_unknown_setting_is_rejected(name):
    with pytest.raises(hw.InputError, match="'d_z'"):
        hw.open_device(name, d_z=1)
