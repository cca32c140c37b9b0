"""Controls from each back end: limits, ramps, safe states, logging, sweeps and tracking."""

import gc
import math

import numpy as np
import pytest
import tomli_w
from hypothesis import given, strategies

import hwnoise as hw
from hwnoise.runfile.log import RunLog

OPTIONS = {"limits": (-1, 1), "drive": (-1, 1), "slot_time": 1e-9, "guard_slots": 0, "ramp_wait": 0}
STUDY = {"neurons": 2, "steps": 2, "repeats": 2}


class Modulator:
    """A bench written without the emulator: power * sin^2(pi (level + bias + drift + 1) / 4) + dark."""

    def __init__(self, noise=0.0):
        self.values, self.calls = {"level": 0.0, "bias": 0.0, "attenuation": 40.0}, []
        self.drift, self.dark, self.noise, self.rng = 0.0, 0.05, noise, np.random.default_rng(0)

    def bind_setter(self, name):
        return lambda value: (self.values.update({name: value}), self.calls.append((name, value)))

    def read_power(self):
        phase = math.pi * (self.values["level"] + self.values["bias"] + self.drift + 1) / 4
        power = 10 ** (-self.values["attenuation"] / 10) * math.sin(phase) ** 2
        return power + self.dark + self.noise * self.rng.standard_normal()

    def open_bench(self, **settings):
        controls = {
            "bias": hw.build_callable_control(self.bind_setter("bias"), limits=(-3, 3), safe=0, ramp_wait=0),
            "attenuation": hw.build_callable_control(
                self.bind_setter("attenuation"), limits=(0, 40), safe=40, value=0, unit="dB", ramp_wait=0
            ),
        }
        options = OPTIONS | {"controls": controls, "origin": "virtual bench"} | settings
        return hw.bench_from_callables(self.bind_setter("level"), self.read_power, **options)


def test_controls_go_on_before_the_source_and_off_after_it_in_reverse_order():
    modulator = Modulator()
    with modulator.open_bench(drive=(0, 1)) as device:
        device.describe()
        assert modulator.calls == []
        device.controls["bias"].store_setpoint(1)
        device.neurons.respond([0.0])
        assert list(dict.fromkeys(name for name, _ in modulator.calls if name != "level")) == list(
            device.controls
        )
        assert modulator.calls.index(("attenuation", 0)) < modulator.calls.index(("level", 0.5))
        modulator.calls.clear()
    assert list(dict.fromkeys(name for name, _ in modulator.calls)) == ["level", "attenuation", "bias"]
    assert modulator.values == {"level": 0, "bias": 0, "attenuation": 40}
    with pytest.raises(hw.InputError, match="closed"):
        device.controls["bias"].set_value(1)


@given(
    initial_value=strategies.floats(-20, 20),
    safe=strategies.floats(2, 10),
    targets=strategies.lists(strategies.floats(-20, 20) | strategies.just(math.nan), max_size=4),
    ramp_step=strategies.floats(0.1, 5),
)
def test_no_value_leaves_the_limits_or_exceeds_the_ramp_step(initial_value, safe, targets, ramp_step):
    values, settings = [initial_value], {"limits": (2, 10), "safe": safe, "ramp_step": ramp_step}
    control = hw.build_callable_control(values.append, lambda: values[-1], **settings, ramp_wait=0)
    with hw.bench_from_callables(float, float, controls={"heater": control}, **OPTIONS) as device:
        device.prepare()
        for target in targets:
            if 2 <= target <= 10:
                device.controls["heater"].set_value(target)
                assert device.controls["heater"].read_value() == target
            else:
                with pytest.raises(hw.InputError, match="heater reaches"):
                    device.controls["heater"].set_value(target)
    assert values[-1] == safe
    assert 2 <= min(values[1:]) <= max(values[1:]) <= 10
    assert np.abs(np.diff(np.clip(values, 2, 10))).max() <= ramp_step * (1 + 1e-9)


@pytest.mark.parametrize("value", ["1", True, None, [1.0], np.ones(1)])
def test_value_that_is_not_a_number_is_rejected(value):
    with Modulator().open_bench() as device, pytest.raises(hw.InputError, match="bias must be a number"):
        device.controls["bias"].set_value(value)


def test_failure_enters_the_safe_state_and_the_next_use_restores_the_setpoint():
    modulator = Modulator()
    with modulator.open_bench() as device:
        device.controls["attenuation"].set_value(10)
        modulator.dark = None
        with pytest.raises(hw.InstrumentError):
            device.neurons.respond([1.0])
        assert modulator.values["attenuation"] == 40
        modulator.dark = 0
        assert device.neurons.respond([1.0]) == pytest.approx([0.1])
        device.controls["attenuation"].enter_safe_state()
        assert device.neurons.respond([1.0]) == pytest.approx([1e-4])
        device.controls["attenuation"].set_value(10)
        assert modulator.values["attenuation"] == 10


def test_setting_one_control_switches_no_other_output_on():
    modulator = Modulator()
    with modulator.open_bench() as device:
        device.controls["bias"].set_value(1)
        assert modulator.values == {"level": 0, "bias": 1, "attenuation": 40}


def test_control_whose_query_fails_is_still_ramped_down_and_switched_off():
    events, readings = [], [0.0] * 2
    settings = {"limits": (0, 4), "safe": 0, "value": 4, "ramp_step": 1, "ramp_wait": 0}
    laser = hw.build_callable_control(
        events.append, readings.pop, switch=lambda on: events.append(str(on)), **settings
    )
    with hw.bench_from_callables(float, float, controls={"laser": laser}, **OPTIONS) as device:
        device.prepare()
    assert events == [0, "True", 1, 2, 3, 4, 3, 2, 1, 0, "False"]


def test_change_waits_for_the_tolerance_and_times_out():
    setpoints, readings = [], iter([20.0, 24.0, 29.95, 29.95])
    settings = {"limits": (15, 40), "safe": 20, "tolerance": 0.1, "settle_timeout": 5, "ramp_wait": 0}
    oven = hw.build_callable_control(setpoints.append, lambda: next(readings, 20.0), **settings)
    with hw.bench_from_callables(float, float, controls={"oven": oven}, **OPTIONS) as device:
        device.controls["oven"].set_value(30)
        assert device.describe()["controls"]["oven"]["read_back"] == 29.95
        oven.settings = oven.settings.replace(settle_timeout=0.01)
        with pytest.raises(hw.InstrumentError, match="oven reads 20 instead of 35"):
            device.controls["oven"].set_value(35)
        assert setpoints[-1] == 20


def test_referenced_control_keeps_an_unreferenced_bench_open():
    modulator = Modulator()
    control = modulator.open_bench().controls["attenuation"]
    gc.collect()
    control.set_value(3)
    assert modulator.values["attenuation"] == 3
    del control
    assert modulator.values["attenuation"] == 40


def test_qcodes_parameter_controls_the_laser_of_a_served_bench(
    start_virtual_bench, open_device, noise_free, stack
):
    from qcodes.instrument import VisaInstrument
    from qcodes.validators import Numbers

    bench = start_virtual_bench("sim:optical", **noise_free)
    address = bench.file["instruments"].pop("laser")["address"]
    del bench.file["controls"]["laser_power"]
    laser = VisaInstrument("laser", address, terminator="\n", visalib="@py", device_clear=False)
    stack.callback(laser.close)
    commands = {"set_cmd": "POW {}", "get_cmd": "POW?", "get_parser": float}
    power = laser.add_parameter("power", unit="W", vals=Numbers(0, 0.01), **commands)
    with pytest.raises(hw.InputError, match=r"0\.02, which QCoDeS rejects"):
        hw.build_qcodes_control(power, limits=(0, 0.02), safe=0)
    with pytest.raises(hw.InputError, match="settable"):
        hw.build_qcodes_control(laser.IDN, limits=(0, 1), safe=0)
    with open_device(bench) as device:
        hw.attach_control(
            device, "power", hw.build_qcodes_control(power, limits=(0, 0.01), safe=0, ramp_wait=0)
        )
        device.controls["power"].set_value(0.0025)
        assert device.neurons.respond([1.0]) == pytest.approx([0.25], abs=0.005)
        assert (device.controls["power"].unit, device.recipe) == ("W", None)
    assert power() == 0


def test_pymeasure_property_sends_exactly_the_ramps():
    from pymeasure.instruments import Instrument
    from pymeasure.test import expected_protocol

    class Supply(Instrument):
        def __init__(self, adapter):
            super().__init__(adapter, "supply", includeSCPI=False)

        voltage = Instrument.control("VOLT?", "VOLT %g", "The voltage.")
        current = Instrument.measurement("CURR?", "The current.")
        shutter = Instrument.setting("SHUT %g", "The shutter's position.")

    def list_commands(*values):
        return [(f"VOLT {value}", None) for value in values]

    protocol = [("VOLT?", "0"), *list_commands(1, 2, 3, 4), *[("VOLT?", "4")] * 2, *list_commands(3, 2, 1, 0)]
    settings = {"limits": (0, 4), "safe": 0, "ramp_step": 1, "ramp_wait": 0}
    with expected_protocol(Supply, protocol) as supply:
        for name in ("volts", "current"):
            with pytest.raises(hw.InputError, match=f"no writable property '{name}'"):
                hw.build_pymeasure_control(supply, name, **settings)
        assert hw.build_pymeasure_control(supply, "shutter", **settings).read_value() == 0
        controls = {"bias": hw.build_pymeasure_control(supply, "voltage", **settings)}
        with hw.bench_from_callables(float, float, controls=controls, **OPTIONS) as device:
            device.controls["bias"].set_value(4)


def test_controls_of_the_virtual_bench_scale_and_shift_its_curve(noise_free):
    drive = np.linspace(-1, 1, 9)
    with hw.open_device("sim:optical", seed=0, laser_power=0.005, bias_voltage=0.875, **noise_free) as device:
        expected = 0.5 * np.sin(np.pi * (drive + 1.5) / 4) ** 2
        np.testing.assert_allclose(device.neurons.respond(drive), expected, atol=0.004)


@pytest.fixture
def fail_after_block(monkeypatch):
    """A function that makes the first finished block of a run file raise `InstrumentError`, once."""

    def install_failure(file_name):
        finish, pending_names = RunLog.finish, {file_name}

        def finish_then_fail(log, *blocks):
            finish(log, *blocks)
            if log.record.path and log.record.path.name in pending_names:
                pending_names.clear()
                raise hw.InstrumentError("The meter is disconnected.")

        monkeypatch.setattr(RunLog, "finish", finish_then_fail)

    return install_failure


def test_resume_restores_the_logged_setpoints(fail_after_block, tmp_path):
    fail_after_block("run.h5")
    with hw.open_device("sim:optical", seed=1) as device, pytest.raises(hw.InstrumentError):  # noqa: PT012
        device.controls["laser_power"].set_value(0.003)
        hw.esn_noise_study(device, neurons=32, steps=12, repeats=32, out=tmp_path / "run.h5")
    with hw.open_device("sim:optical") as device:
        result = hw.resume(tmp_path / "run.h5", device)
        assert device.controls["laser_power"].read_value() == 0.003
    assert result.record.device["controls"]["laser_power"]["read_back"] == 0.003


def test_sweep_of_a_control_keeps_the_bench_on_between_points(start_virtual_bench, tmp_path):
    bench, powers = start_virtual_bench("sim:optical", step_time=None), [0.004, 0.007, 0.01]
    (tmp_path / "bench.toml").write_text(tomli_w.dumps(bench.file))
    result = hw.sweep(
        "esn_noise", tmp_path / "bench.toml", {"laser_power": powers}, settings=STUDY, out=tmp_path / "s.h5"
    )
    history = list(bench.control_endpoints["laser"].instrument.history)
    assert (history.count(":OUTP ON"), history[-2]) == (1, ":OUTP OFF")
    assert result.to_xarray()["laser_power"].attrs["units"] == "W"
    descriptions = [result.point(index).record.device for index in range(3)]
    assert [item["controls"]["laser_power"]["read_back"] for item in descriptions] == powers
    assert [item["recipe"]["settings"]["laser_power"] for item in descriptions] == powers
    assert len({item["seed"] for item in descriptions}) == 3


def test_sweep_of_callables_resumes_with_the_same_result(fail_after_block, tmp_path):
    def run_sweep(modulator, out):
        device = modulator.open_bench()
        device.controls["bias"].store_setpoint(0.5)
        return device, hw.sweep(
            "esn_noise", device, {"attenuation": [3, 10, 20]}, settings=STUDY, seed=1, out=out
        )

    modulator = Modulator()
    device, expected = run_sweep(modulator, tmp_path / "whole.h5")
    assert modulator.values["attenuation"] == device.controls["attenuation"].setpoint == 0
    fail_after_block("point-000001.h5")
    with pytest.raises(hw.InstrumentError):
        run_sweep(modulator := Modulator(), tmp_path / "run.h5")
    assert modulator.values["attenuation"] == 40
    with pytest.raises(hw.InputError, match=r"pass device to hwnoise\.resume"):
        hw.resume(tmp_path / "run.h5")
    with Modulator().open_bench() as device:
        result = hw.resume(tmp_path / "run.h5", device)
    states = [[run.point(index).states for index in range(3)] for run in (result, expected)]
    np.testing.assert_array_equal(*states)
    assert states[0][0].mean() > states[0][1].mean() > states[0][2].mean()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"attenuation": [0, 41]}, "attenuation reaches 41"),
        ({"atenuation": [0]}, "did you mean 'attenuation'"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_output_goes_on(grid, message):
    modulator = Modulator()
    with modulator.open_bench() as device, pytest.raises(hw.InputError, match=message):
        hw.sweep("esn_noise", device, grid, settings=STUDY)
    assert set(modulator.calls) <= {("level", 0)}


@pytest.mark.parametrize("bias", [0.0, -1.0, 1.0], ids=["quadrature", "minimum", "maximum"])
def test_tracking_cancels_drift_and_ignores_power_and_dark_level(bias):
    modulator = Modulator(noise=1e-3)
    with modulator.open_bench(track="bias", track_interval=1e-9) as device:
        device.controls["bias"].store_setpoint(bias)
        device.prepare()
        for modulator.drift, modulator.dark, attenuation in [(0.1, 0.05, 0), (0.1, 0.2, 3), (-1.4, 0.2, 3)]:
            device.controls["attenuation"].set_value(attenuation)
            device.neurons.respond([0.0])
            assert modulator.values["bias"] + modulator.drift == pytest.approx(bias, abs=0.01)


def test_tracking_holds_its_offset_without_light_and_stops_at_the_limits():
    modulator = Modulator(noise=1e-3)
    with modulator.open_bench(track="bias", track_interval=1e-9) as device:
        device.controls["bias"].set_value(2.5)
        device.prepare()
        device.controls["attenuation"].set_value(40)
        device.neurons.respond([0.0])
        assert modulator.values["bias"] == 2.5
        assert "no signal 1 times" in device.controls["bias"].pop_events()[-1]
        device.controls["attenuation"].set_value(0)
        modulator.drift = -0.7
        with pytest.raises(hw.InstrumentError, match=r"for tracking, beyond limits"):
            device.neurons.respond([0.0])
        assert modulator.values == {"level": 0, "bias": 0, "attenuation": 40}


def test_tracking_rejects_an_unknown_control_and_one_without_effect():
    with Modulator().open_bench(track="bais") as device, pytest.raises(hw.InputError, match="mean 'bias'"):
        device.prepare()
    controls = {"heater": hw.build_callable_control(float, limits=(-1, 1), safe=0, ramp_wait=0)}
    device = Modulator(noise=1e-3).open_bench(track="heater", controls=controls)
    with device, pytest.raises(hw.InstrumentError, match="heater has no measurable effect"):
        device.prepare()


def test_resumed_run_returns_to_the_logged_working_point(fail_after_block, tmp_path):
    fail_after_block("run.h5")
    with Modulator().open_bench(track="bias") as device, pytest.raises(hw.InstrumentError):
        hw.esn_noise_study(device, neurons=32, steps=12, repeats=32, out=tmp_path / "run.h5")
    modulator = Modulator()
    modulator.drift = 0.6
    with modulator.open_bench(track="bias") as device:
        hw.resume(tmp_path / "run.h5", device)
        assert modulator.values["bias"] == pytest.approx(-0.6, abs=0.01)
    assert "Tracking corrected the control bias" in hw.load_run(tmp_path / "run.h5").record.events[-1][1]


def test_tracking_reduces_the_drift_of_the_virtual_modulator():
    def measure_deviation(track):
        settings = {"d_bias_drift": 0.01, "bias_drift_time": 300, "step_time": 1.0, "track": track}
        deviations = []
        for seed in range(3):
            with hw.open_device("sim:optical", seed=seed, **settings) as device:
                sequence = device.neurons.start(seed, 1, 200)
                means = np.array([sequence.step(np.zeros((1, 200))).values.mean() for _ in range(80)])
            deviations.append(means - means[0])
        return np.sqrt(np.mean(np.square(deviations)))

    assert measure_deviation("bias_voltage") < measure_deviation(None) / 4
