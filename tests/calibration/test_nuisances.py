"""Predictable components of a file's readings are removed, or else named."""

import contextlib
import importlib.util

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import signal

import hwnoise as hw

D_A, D_M = 1e-4, 1e-3
LEVELS, SIZE = np.linspace(0, 1, 21), 8400
TIME = np.arange(SIZE)
DRIVES = {
    "staircase": LEVELS.repeat(400),
    "repeated staircase": np.tile(LEVELS.repeat(80), 5),
    "up and down": np.r_[LEVELS, LEVELS[::-1]].repeat(200),
    "random": np.random.default_rng(1).permutation(LEVELS.repeat(400)),
    "triangle": 1 - abs(2 * (TIME / 1203.7 % 1) - 1),
    "sine": 0.5 - 0.5 * np.cos(TIME / 151.3),
}


def add_noise(x, seed=0):
    return x + np.sqrt(D_A + D_M * x**2) * np.random.default_rng(seed).normal(size=len(x))


def get_sizes(fit):
    causes = {nuisance.cause for nuisance in fit.nuisances}
    return {cause: sum(x.size for x in fit.nuisances if x.cause == cause) for cause in causes}


@pytest.fixture(scope="module")
def fit_correctly(covers):
    """A function that calibrates, asserts that the terms are the true ones, and returns the result."""

    def fit_and_check(drive, response):
        fit = hw.fit_noise(drive, response, dark=0, interval=1e-3)
        assert fit.verdict == "fits"
        assert fit.neurons.law.fitted.max() == pytest.approx(
            D_A + D_M * fit.neurons.law.x.max() ** 2, rel=0.15
        )
        assert fit.d_a.high < 2 * fit.d_a.low
        assert covers(fit.d_a, D_A)
        assert covers(fit.d_m, D_M)
        return fit

    return fit_and_check


@pytest.mark.parametrize("order", DRIVES)
def test_clean_readings_have_no_nuisance(fit_correctly, order):
    assert fit_correctly(DRIVES[order], add_noise(DRIVES[order])).nuisances == ()


def test_setpoints_are_not_merged_into_plateaus():
    drive = DRIVES["up and down"]
    assert hw.fit_noise(drive, add_noise(drive)).neurons.levels.drive == pytest.approx(LEVELS)


def test_short_sawtooth_periods_are_not_smoothed_away(fit_correctly):
    drive = TIME / 250.37 % 1
    fit_correctly(drive, add_noise(drive))


class TestDelay:
    @pytest.mark.parametrize("order", DRIVES)
    @pytest.mark.parametrize("delay", [40, -65])
    def test_is_measured_and_removed(self, fit_correctly, order, delay):
        fit = fit_correctly(DRIVES[order], np.roll(add_noise(DRIVES[order]), delay))
        assert get_sizes(fit)["delay"] == pytest.approx(delay, abs=0 if order in list(DRIVES)[:4] else 3)

    @settings(max_examples=10)
    @given(st.integers(-1500, 1500).filter(bool))
    def test_any_integer_delay_of_shuffled_levels_is_found(self, delay):
        fit = hw.fit_noise(DRIVES["random"], np.roll(add_noise(DRIVES["random"]), delay))
        assert get_sizes(fit) == {"delay": delay}

    @pytest.mark.parametrize("delay", [0.5, 2.3, -7.7])
    def test_fractional_delay_before_the_noise(self, fit_correctly, delay):
        drive = DRIVES["random"]
        fit = fit_correctly(drive, add_noise(np.tanh(np.interp(TIME - delay, TIME, drive)) / np.tanh(1)))
        assert get_sizes(fit)["delay"] == pytest.approx(delay, abs=0.01)

    @pytest.mark.parametrize("delay", [2.3, 2.7])
    def test_fractional_delay_after_the_noise(self, fit_correctly, delay):
        drive = DRIVES["random"]
        fit_correctly(drive, np.interp(TIME - delay, TIME, add_noise(drive)))

    @pytest.mark.parametrize("order", ["staircase", "sine"])
    def test_interpolated_noise_of_an_ordered_drive_is_named(self, order):
        response = np.interp(TIME - 20.3, TIME, add_noise(DRIVES[order]))
        assert hw.fit_noise(DRIVES[order], response, dark=0).verdict == "no-fit: interpolation"

    def test_filter_before_the_noise_is_named(self):
        response = add_noise(signal.lfilter([0.6], [1, -0.4], DRIVES["random"]))
        assert hw.fit_noise(DRIVES["random"], response, dark=0).verdict == "no-fit: delay"

    def test_delay_beyond_the_search_is_named(self):
        fit = hw.fit_noise(DRIVES["random"], np.roll(add_noise(DRIVES["random"]), SIZE // 2))
        assert fit.verdict == "no-fit: response independent of drive"
        with pytest.raises(hw.InputError, match="does not depend on the drive"):
            fit.build_twin()

    def test_glitch_keeps_its_row_number(self):
        response = np.roll(add_noise(DRIVES["random"]), 40)
        response[5000] = 50
        assert "being reading 5,001." in " ".join(hw.fit_noise(DRIVES["random"], response).notes)


def test_echo_of_shuffled_levels_is_named_with_its_lag():
    drive = DRIVES["random"]
    fit = hw.fit_noise(drive, add_noise(drive + 0.05 * np.roll(drive, 77)), dark=0)
    assert fit.verdict == "no-fit: echo"
    assert "lag of 77 readings" in " ".join(fit.notes)
    assert fit.to_json()["nuisances"][0]["is_removed"] is False


def test_echo_of_a_staircase_is_removed_as_a_transient(fit_correctly):
    drive = DRIVES["repeated staircase"]
    assert "settling" in get_sizes(fit_correctly(drive, add_noise(0.9 * drive + 0.1 * np.roll(drive, 25))))


class TestDrift:
    @pytest.mark.parametrize("order", ["repeated staircase", "random", "triangle"])
    def test_gain_drift_is_removed(self, fit_correctly, order):
        fit = fit_correctly(DRIVES[order], add_noise(DRIVES[order] * np.linspace(1.075, 0.925, SIZE)))
        assert get_sizes(fit) == {"drift": pytest.approx(0.15, rel=0.1)}

    @pytest.mark.parametrize(
        "offset",
        [
            np.linspace(0, 0.1, SIZE),
            np.linspace(-0.05, 0.05, SIZE),
            0.05 * np.sin(TIME / 500),
            0.05 * (TIME > 3000),
        ],
        ids=["from zero", "about zero", "oscillation", "step"],
    )
    def test_offset_drift_is_removed(self, fit_correctly, offset):
        assert "drift" in get_sizes(fit_correctly(DRIVES["random"], add_noise(DRIVES["random"]) + offset))

    def test_stationary_slow_noise_is_not_drift(self):
        innovations = np.random.default_rng(0).normal(size=SIZE)
        noise = signal.lfilter([0.01 * np.sqrt(1 - 0.9**2)], [1, -0.9], innovations)
        for drive in DRIVES["repeated staircase"], DRIVES["random"]:
            assert hw.fit_noise(drive, drive + noise, dark=0).nuisances == ()


class TestHysteresis:
    @pytest.mark.parametrize("order", ["up and down", "random", "triangle", "sine"])
    def test_small_loop_is_removed(self, fit_correctly, order):
        drive = DRIVES[order]
        steps = np.sign(np.diff(drive, prepend=-1))
        direction = steps[np.maximum.accumulate(np.where(steps, TIME, 0))]
        fit = fit_correctly(drive, add_noise(drive) - 0.02 * direction)
        assert get_sizes(fit) == {"hysteresis": pytest.approx(0.04, rel=0.1)}

    def test_single_triangle_whose_branches_share_their_drives(self, fit_correctly):
        drive = np.r_[np.linspace(0, 1, SIZE // 2), np.linspace(1, 0, SIZE // 2)]
        fit_correctly(drive, add_noise(drive) + np.repeat([-0.02, 0.02], SIZE // 2))

    @pytest.mark.parametrize("falling_count", [200, 199], ids=["different grids", "one grid"])
    def test_iv_loop_is_named_and_has_no_twin(self, falling_count):
        segments = np.linspace(0, 1, 100), np.linspace(1, -1, falling_count), np.linspace(-1, 0, 100)
        voltage = np.tile(np.concatenate(segments), 20)
        latest_switch = np.maximum.accumulate(np.where(abs(voltage) > 0.8, np.arange(len(voltage)), 0))
        current = voltage * np.where(voltage[latest_switch] > 0.8, 1e-4, 1e-5)
        fit = hw.fit_noise(voltage, current * np.random.default_rng(0).normal(1, 1e-3, len(voltage)))
        assert fit.verdict == "no-fit: hysteresis"
        with pytest.raises(hw.InputError, match="each branch separately"):
            fit.build_twin()


@pytest.mark.parametrize("order", ["staircase", "random", "sine"])
def test_hum_and_its_harmonic_are_removed(fit_correctly, order):
    phase = 2 * np.pi * 0.05 * TIME + 0.3 * np.sin(TIME / 2000)
    fit = fit_correctly(
        DRIVES[order], add_noise(DRIVES[order]) + 0.02 * np.sin(phase) + 0.01 * np.sin(3 * phase)
    )
    assert [nuisance.size for nuisance in fit.nuisances] == pytest.approx([0.05, 0.15], rel=2e-3)
    assert "Hz, of amplitude 0.0" in fit.nuisances[0].description


@pytest.mark.parametrize("order", ["staircase", "random", "triangle"])
def test_spikes_are_excluded(fit_correctly, order):
    rng = np.random.default_rng(2)
    spikes = (rng.random(SIZE) < 0.01) * rng.normal(0, 0.2, SIZE)
    fit = fit_correctly(DRIVES[order], add_noise(DRIVES[order]) + spikes)
    assert np.count_nonzero(abs(spikes) > 0.2) <= get_sizes(fit)["spikes"] <= np.count_nonzero(spikes)


@pytest.mark.parametrize("decimals", [3, 15])
@pytest.mark.parametrize("is_filled", [TIME % 400 >= 388, TIME >= 8100], ids=["each level", "end"])
def test_zero_fill_is_excluded(fit_correctly, is_filled, decimals):
    drive = DRIVES["staircase"]
    fit = fit_correctly(drive, np.where(is_filled, 0, add_noise(drive).round(decimals)))
    assert get_sizes(fit) == {"zero fill": pytest.approx(is_filled.sum(), abs=1)}


@pytest.mark.parametrize("order", DRIVES)
def test_swapped_columns_are_refused_and_a_measured_drive_is_not(fit_correctly, order):
    measured = DRIVES[order] + np.random.default_rng(3).normal(0, 0.002, SIZE)
    with pytest.raises(hw.InputError, match="swapped"):
        hw.fit_noise(add_noise(DRIVES[order]), measured)
    fit_correctly(measured, add_noise(DRIVES[order]))


@pytest.mark.parametrize("channel_count", [4, 263])
def test_channels_are_not_repeats(channel_count):
    drive, gains = DRIVES["random"][:200], np.random.default_rng(4).normal(1, 0.05, channel_count)
    with pytest.raises(hw.InputError, match=f"The {channel_count} readings .* different channels"):
        hw.fit_noise(drive.repeat(channel_count), add_noise(np.outer(drive, gains).ravel()))


def test_spin_ice_spectrum_is_not_repeats(reference_data):
    with pytest.raises(hw.InputError, match="channels"):
        hw.calibrate_file(reference_data / "recordings" / "spinice_pw_sine.npz")


def test_aborted_scan_gives_the_true_term(reference_data, covers):
    assert covers(hw.calibrate_file(reference_data / "lab-files" / "aborted_scan_zero_fill.h5").d_m, D_M)


@pytest.mark.parametrize("target", [np.arange(8), np.linspace(0, 1, 8), np.linspace(200, 10, 8)])
def test_synapse_target_on_another_scale_is_refused(tmp_path, target):
    conductance = np.linspace(10, 200, 8).repeat(40) + np.random.default_rng(0).normal(0, 3, 320)
    rows = np.c_[target.repeat(40), conductance]
    np.savetxt(tmp_path / "cells.csv", rows, "%.4f", ",", header="target,conductance (uS)", comments="")
    with pytest.raises(hw.InputError, match="different scales"):
        hw.calibrate_file(tmp_path / "cells.csv")


def test_nuisances_are_removed_from_a_record_longer_than_the_tests_sample(fit_correctly):
    drive = np.random.default_rng(5).permutation(LEVELS.repeat(10_000))
    time = np.arange(len(drive))
    response = add_noise(drive * np.linspace(1.05, 0.95, len(drive))) + 0.02 * np.sin(0.377 * time)
    assert get_sizes(fit_correctly(drive, np.roll(response, 9))).keys() == {"delay", "drift", "spectral line"}


def test_run_file_takes_a_dark_level_in_the_unit_of_its_source(tmp_path):
    rows = np.c_[DRIVES["staircase"], 10 * np.log10(0.1 + add_noise(DRIVES["staircase"]))]
    np.savetxt(tmp_path / "power.csv", rows, "%.6f", ",", header="drive,response (dBm)", comments="")
    hw.calibrate_file(tmp_path / "power.csv", out=tmp_path / "run.h5")
    assert hw.load_run(tmp_path / "run.h5").reanalyse(dark=-10).summary()["dark"] == pytest.approx(0.1)


@settings(max_examples=25)
@given(st.sampled_from(list(DRIVES)), st.integers(20, 70), st.integers(0, 4))
def test_degenerate_responses_give_a_result_or_an_input_error(order, stride, kind):
    drive, rng = DRIVES[order][::stride], np.random.default_rng(stride)
    noise, hum = rng.standard_cauchy(len(drive)), np.sin(0.7 * np.arange(len(drive)))
    response = (drive, rng.poisson(3 * drive), drive + 0.1 * noise > 0.5, drive + 0.01 * noise, drive + hum)[
        kind
    ]
    with contextlib.suppress(hw.InputError), np.errstate(invalid="raise"):
        fit = hw.fit_noise(drive, response.astype(float), dark=0)
        assert 0 <= fit.d_a.low <= fit.d_a.value <= fit.d_a.high


def test_study_of_random_nuisances_at_a_small_size(repository):
    spec = importlib.util.spec_from_file_location("study", repository / "scripts" / "validate_nuisances.py")
    study = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(study)
    outcomes = [outcome for *_, outcome in study.run_cases(0, 28, is_clean=False, verbose=False)]
    # At a rate of 2%, more than three of 28 are wrong with p = 0.002.
    assert sum(outcome.is_wrong for outcome in outcomes) <= 3
    assert sum(outcome.verdict == "fits" for outcome in outcomes) >= 18


@pytest.mark.parametrize("shape", [TIME / SIZE, np.sin(7 * TIME / SIZE)], ids=["linear", "curved"])
def test_offset_drift_over_few_levels_is_removed(covers, shape):
    drive = np.linspace(0, 1, 6).repeat(SIZE // 6)
    fit = hw.fit_noise(drive, add_noise(drive) + 0.15 * shape, dark=0)
    assert "drift" in get_sizes(fit)
    assert fit.verdict == "fits"
    assert covers(fit.d_a, D_A)
    assert fit.d_a.high < 1.5 * D_A


@pytest.mark.parametrize("lag", [3, 20])
def test_short_echo_before_the_noise_is_named(lag):
    drive = np.random.default_rng(2).choice(LEVELS, 4 * SIZE)
    assert hw.fit_noise(drive, add_noise(drive + 0.12 * np.roll(drive, lag))).verdict == "no-fit: echo"


def test_short_echo_after_the_noise_is_inverted(fit_correctly):
    response = add_noise(drive := np.random.default_rng(2).choice(LEVELS, 4 * SIZE))
    fit_correctly(drive, 0.88 * response + 0.12 * np.roll(response, 3))


@pytest.mark.parametrize("gains", [(1, 1.1), (1, 0.95, 1.1), (1, 1.1, 0.9, 1.05)])
def test_interleaved_channels_are_not_a_spectral_line(gains):
    drive = LEVELS.repeat(396)
    with pytest.raises(hw.InputError, match="different channels"):
        hw.fit_noise(drive, add_noise(drive * np.resize(gains, len(drive))))


def test_hum_with_a_whole_period_is_removed(fit_correctly):
    drive = DRIVES["staircase"]
    fit_correctly(drive, add_noise(drive) + 0.03 * np.sin(2 * np.pi * TIME / 5))


@pytest.mark.parametrize(
    "drive",
    [
        np.random.default_rng(3).random(SIZE),
        np.random.default_rng(3).choice(LEVELS, SIZE),
        np.resize(LEVELS[::4], SIZE),
    ],
    ids=["continuous", "drawn levels", "cycle"],
)
def test_swapped_columns_of_a_random_or_cyclic_drive_are_rejected(drive):
    with pytest.raises(hw.InputError, match="swapped"):
        hw.fit_noise(add_noise(drive), drive)


@pytest.mark.parametrize("step", [1e-9, 1 / 32, 1 / 256])
@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_quantised_or_uniform_response_is_not_a_drive(distribution, step):
    drive = getattr(np.random.default_rng(4), distribution)(size=SIZE)
    x = drive if distribution == "uniform" else np.tanh(0.85 * drive)
    assert hw.fit_noise(drive, step * np.round(add_noise(x) / step), dark=0).verdict == "fits"


def test_dark_level_is_extrapolated_from_the_start_of_a_ramp():
    drive = np.linspace(0, 1, SIZE)
    x = 0.5 * drive + 0.5 * np.tanh(4 * drive) ** 3
    assert hw.fit_noise(drive, add_noise(x)).neurons.dark.value == 0


def test_partly_excluded_bins_of_a_ramp_lie_on_the_transfer_curve():
    drive = np.linspace(0, 1, 17_675)
    levels = hw.fit_noise(drive, add_noise(drive), dark=0).neurons.levels.select_for_fit()
    assert (abs(levels.mean - levels.drive) < 4 * levels.mean_error).all()


def test_rejected_law_after_a_removal_names_it():
    drive = DRIVES["random"]
    noise = np.sqrt(D_A + D_M * np.sin(9 * drive) ** 2) * np.random.default_rng(5).normal(size=SIZE)
    assert hw.fit_noise(drive, drive + noise, dark=0).verdict == "no-fit"
    assert hw.fit_noise(drive, drive + noise + 0.05 * TIME / SIZE, dark=0).verdict == "no-fit: drift"
