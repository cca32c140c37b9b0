import logging
import math

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.neurons import Readings
from hwnoise.plotting.saving import build_figure
from hwnoise.runfile.progress import watch_progress

SHORT_PLAN = {"passes": 6, "trace_readings": 256, "dwell": 8, "synapses": False}


def calibrate_preset(name, plan=None, seed=0, **settings):
    with hw.open_device(name, seed=seed, **settings) as device:
        return hw.calibrate(device, **SHORT_PLAN | (plan or {}))


def calibrate_multiplexed(plan=None, seed=0, **settings):
    return calibrate_preset("optical", plan, seed, layout="multiplexed", **settings)


def interrupt_calibration(path, block_count):
    def raise_interrupt(kind, done, total):
        if done >= block_count:
            raise KeyboardInterrupt

    with watch_progress(raise_interrupt), pytest.raises(KeyboardInterrupt):
        calibrate_multiplexed({"out": path})


@pytest.mark.parametrize("name", ["sim:optical", "sim:memristor", "sim:serial"])
def test_virtual_bench_calibration_recovers_configured_noise(name, covers):
    fit = calibrate_preset(name, {"passes": 3, "repeats": 64}, d_a=3e-4, d_s=0, d_m=4e-3)
    assert (fit.origin, fit.verdict) == ("virtual bench", "fits")
    assert covers(fit.d_a, 3e-4)
    assert covers(fit.d_m, 4e-3)
    assert fit.d_m.high < 1.5 * fit.d_m.low
    assert fit.physical.d_a.value == pytest.approx(
        fit.d_a.value * fit.build_twin().response_scale.gain ** 2, abs=0
    )


def test_signal_chain_is_separated_from_neuron_noise(covers):
    chain = {"bandwidth": 0.25, "d_floor": 5e-5, "adc_bits": 8, "adc_range": (-0.3, 1.4), "dark": 0.07}
    fit = calibrate_multiplexed({"passes": 16}, extinction=17, guard_slots=3, **chain)
    twin = fit.build_twin().neurons
    assert covers(fit.d_a, 1e-4)
    assert covers(fit.d_m, 1e-3)
    assert covers(fit.estimates["d_floor"], 5e-5)
    assert (twin.layout, twin.guard_slots, twin.correlation_shares) == ("multiplexed", 3, ())
    assert (twin.bandwidth, twin.dark, twin.extinction) == pytest.approx((0.25, 0.07, 17), rel=0.02)
    assert np.ptp(twin.adc_range) / (2**twin.adc_bits - 1) == pytest.approx(1.7 / 255, rel=1e-4)


def test_rise_time_matches_bandwidth():
    fit = calibrate_multiplexed({"dwell": 64}, bandwidth=0.03, d_a=1e-6, d_m=0)
    assert fit.summary()["rise_time"] == pytest.approx(math.log(9) / (2 * math.pi * 0.03), rel=0.05)


def test_d_a_includes_meter_floor_without_dark_readings(monkeypatch, covers):
    with hw.open_device("linear", seed=0, d_a=1e-4, d_floor=1e-4, layout="multiplexed") as device:
        monkeypatch.setattr(device.neurons, "read_dark", lambda key, count: None)
        fit = hw.calibrate(device, **SHORT_PLAN)
    assert any("whole chain" in note for note in fit.notes)
    assert covers(fit.d_a, 2e-4)


def test_flagged_levels_are_excluded_from_twin_drive_range(tmp_path, covers):
    fit = calibrate_multiplexed(adc_bits=12, adc_range=(-0.2, 0.8), impulse_response=(0.95, 0.05))
    assert covers(fit.d_m, 1e-3)
    with hw.open_device(fit.save(tmp_path / "twin.toml")) as twin:
        assert 0.1 < twin.neurons.drive_range[1] < 0.4
        with pytest.raises(hw.InputError, match="outside the range"):
            twin.neurons.respond([0.5])


def test_memristor_memory_is_separated_from_noise(covers):
    fit = calibrate_preset("memristive", layout="multiplexed", memory_time=5, memory_share=0.4, alpha=2)
    twin = fit.build_twin().neurons
    assert twin.transfer == "memristor"
    assert (twin.memory_time, twin.memory_share, twin.alpha) == pytest.approx((5, 0.4, 2), rel=0.05)
    assert covers(fit.d_m, 1e-3)


def test_common_noise_and_fixed_pattern_are_separated_from_white_noise(covers):
    settings = {"d_a_common": 1e-4, "d_m_common": 1e-3, "d_gain": 2e-3, "d_offset": 4e-4}
    fit = calibrate_preset("linear", d_a=2e-4, d_m=2e-3, **settings)
    for name, expected in (settings | {"d_a": 2e-4, "d_m": 2e-3}).items():
        assert covers(fit.estimates[name], expected), name
        assert getattr(fit.build_twin().neurons, name) == pytest.approx(expected, rel=0.6)
    assert fit.estimates["common_share"].low > 0.1


def test_drift_between_passes_is_separated_from_white_noise(covers):
    fit = calibrate_multiplexed({"passes": 16}, d_drift=1e-4, drift_time=1e8)
    assert covers(fit.estimates["d_drift"], 1e-4)
    assert covers(fit.d_a, 1e-4)
    assert fit.build_twin().neurons.d_drift > 0


def test_time_correlation_is_recovered():
    fractions = np.array([0.6, 0, 0, 0.4])
    fit = calibrate_multiplexed({"passes": 16}, correlation_shares=tuple(fractions))
    lags = np.array([1, 2, 4, 8])
    assert fit.neurons.correlation.compute_autocorrelation(lags) == pytest.approx(
        0.4 * (1 - lags / 8), abs=0.03
    )
    assert fit.summary()["lag_one"] == pytest.approx(0.35, abs=0.02)


@pytest.mark.parametrize("slow_terms", [{"d_flicker": 1e-4, "flicker_octaves": 8}, {"d_telegraph": 5e-5}])
def test_additive_slow_noise_is_independent_of_twin_signal(tmp_path, slow_terms):
    with hw.open_device("optical", seed=0, layout="multiplexed", **slow_terms) as device:
        fit = hw.calibrate(device, **SHORT_PLAN | {"passes": 16})
        assert fit.build_twin().neurons.d_a == pytest.approx(1e-4, rel=0.3)
        assert abs(hw.compare(device, fit.save(tmp_path / "twin.toml"), runs=16).difference.value) < 0.05


def test_hysteresis_is_the_difference_between_sweeps(monkeypatch, covers):
    with hw.open_device("linear", seed=0, d_a=1e-5, layout="multiplexed") as device:
        start = device.neurons.start

        def start_with_backlash(key, repeats, n):
            sequence = start(key, repeats, n)
            step = sequence.step

            def step_with_backlash(drive):
                directions = np.sign(np.diff(drive[0], prepend=drive[0, 0]))
                last_direction = directions[np.maximum.accumulate(np.where(directions, np.arange(n), 0))]
                result = step(drive)
                return Readings(result.values - 0.01 * last_direction, result.flags, result.times)

            monkeypatch.setattr(sequence, "step", step_with_backlash)
            return sequence

        monkeypatch.setattr(device.neurons, "start", start_with_backlash)
        fit = hw.calibrate(device, **SHORT_PLAN | {"dwell": 32})
    assert fit.estimates["hysteresis"].value == pytest.approx(0.02, rel=0.1)
    assert any("sweeps up and down differ" in note for note in fit.notes)


def test_acquisition_continues_until_precision_is_reached():
    loose, tight, unreachable = (
        calibrate_multiplexed({"passes": 2, "precision": precision, "most_passes": 20})
        for precision in (0.2, 0.06, 0.001)
    )
    assert loose.passes == 2 < tight.passes < 20 == unreachable.passes
    assert tight.complete
    assert tight.d_m.value - tight.d_m.low <= 0.06 * tight.d_m.value
    assert "was not reached after 20 passes" in unreachable.notes[-1]


def test_synapse_table_matches_device_and_rejects_later_times(tmp_path):
    weights = np.random.default_rng(0).standard_normal((200, 200)).astype(np.float32)
    with hw.open_device("pcm", seed=0, mapping="offset") as device:
        fit = hw.calibrate(device, synapse_times=(0, 3600))
        with hw.open_device(fit.save(tmp_path / "twin.toml"), seed=0) as twin:
            for time in (0, 3600):
                errors = [
                    source.synapses.program(weights, 1).values(time) - weights for source in (device, twin)
                ]
                assert errors[1].std() == pytest.approx(errors[0].std(), rel=0.05)
                assert errors[1].mean() == pytest.approx(errors[0].mean(), abs=0.1 * float(errors[0].std()))
            with pytest.raises(hw.InputError, match="7,200 s is unknown"):
                twin.synapses.program(weights, 1).values(7200)


def test_interrupted_calibration_loads_and_resumes_bit_identically(tmp_path):
    interrupt_calibration(tmp_path / "run.h5", block_count=7)
    partial = hw.load_run(tmp_path / "run.h5")
    assert (partial.passes, partial.complete, partial.verdict) == (3, False, "fits")
    resumed = hw.resume(tmp_path / "run.h5")
    assert resumed.d_a == calibrate_multiplexed().d_a
    assert resumed.build_twin().source["run_file"] == "run.h5"
    assert len(build_figure(resumed.draw).axes) == 5


def test_calibration_without_readings_has_no_twin(tmp_path):
    interrupt_calibration(tmp_path / "run.h5", block_count=1)
    empty, complete = hw.load_run(tmp_path / "run.h5"), calibrate_multiplexed()
    assert empty.summary().keys() == complete.summary().keys()
    assert empty.compute_derived_arrays().keys() == complete.compute_derived_arrays().keys()
    assert "partial" in str(empty)
    with pytest.raises(hw.InputError, match="no readings yet"):
        empty.save(tmp_path / "twin.toml")


def test_write_count_is_logged_for_a_bench(caplog):
    with caplog.at_level(logging.INFO, "hwnoise"):
        calibrate_preset("sim:optical", {"neurons": False, "synapses": True, "synapse_writes": 3})
    assert "60 synapse writes" in caplog.text


@pytest.mark.parametrize(
    ("name", "plan", "message"),
    [
        ("gaussian", {}, "no neurons or synapse cells"),
        ("optical", {"drive_range": (-2, 1)}, "exceeds the device's range"),
        ("optical", {"level": 5}, "did you mean 'levels'"),
        ("optical", {"precision": 2}, "precision must be less than 1"),
        ("sim:optical", {"synapses": True, "synapse_times": (0, 5)}, "5 s is unknown"),
    ],
)
def test_invalid_plan_is_rejected_before_acquisition(tmp_path, name, plan, message):
    with pytest.raises(hw.InputError, match=message):
        calibrate_preset(name, plan | {"out": tmp_path / "run.h5"})
    assert not list(tmp_path.iterdir())


def test_drift_is_reported_only_for_changed_quantities(tmp_path):
    first = calibrate_multiplexed(seed=1).save(tmp_path / "first.toml")
    assert not hw.compare_calibrations(first, calibrate_multiplexed(seed=2)).drifted
    changed = hw.compare_calibrations(first, calibrate_multiplexed(seed=2, d_m=1.5e-3, gain=0.97))
    names = {change.figure for change in changed.changes if change.is_significant}
    assert {"d_m", "response at 1"} <= names
    assert "d_a" not in names
