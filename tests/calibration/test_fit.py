import json
import re

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, signal, stats

import hwnoise as hw
from hwnoise.calibration.fitting.spectrum import analyse_trace
from hwnoise.calibration.statistics.correlation import Correlation, fit_correlation
from hwnoise.calibration.statistics.variance_fit import VarianceProblem

BIPOLAR_LEVELS = np.linspace(-1, 1, 17)


def compute_transmission(drive):
    return np.sin(np.pi / 4 * (drive + 1)) ** 2


def test_solver_maximises_scipy_gamma_likelihood():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 12)
    design, dof = np.vander(x, 3, increasing=True), np.full(12, 20.0)
    measured = design @ [1, 2, 5] * rng.chisquare(dof) / dof

    def compute_nll(terms):
        return -stats.gamma.logpdf(measured, dof / 2, scale=design @ terms / (dof / 2)).sum()

    reference = optimize.minimize(compute_nll, [1, 1, 1], bounds=[(1e-9, None)] * 3, tol=1e-12)
    problem = VarianceProblem(design, measured, dof)
    terms = problem.fit_terms()
    assert terms == pytest.approx(reference.x, abs=5e-3)
    high = problem.compute_profile_interval(terms, 2).high
    profile = optimize.minimize(
        lambda others: compute_nll([*others, high]), [1, 1], bounds=[(1e-9, None)] * 2, tol=1e-12
    )
    assert 2 * (profile.fun - reference.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.02)


@pytest.mark.parametrize(("count", "correlation"), [(100, 0.0), (1000, 0.9)])
def test_intervals_have_nominal_coverage(validation_script, count, correlation):
    # In 80 calibrations, a true coverage of 95% is measured below 86% with p = 0.001.
    for check in validation_script.check_coverage(80, count, correlation, minimum=0.86):
        assert check.value <= 0.05 if "no-fit" in check.name else check.passed, check


@given(st.floats(-9, 9), st.sampled_from([-1, 1]))
def test_terms_scale_with_their_power_of_the_response(readings, exponent, sign):
    drive, response = readings(count=100, terms=(1e-3, 5e-3, 1e-2), dark=0.1)
    factor = sign * 10**exponent
    unscaled, scaled = hw.fit_noise(drive, response), hw.fit_noise(drive, factor * response)
    for name, power in (("d_a", 2), ("d_s", 1), ("d_m", 0)):
        expected = np.array(list(vars(getattr(unscaled, name)).values())) * abs(factor) ** power
        assert list(vars(getattr(scaled, name)).values()) == pytest.approx(expected, rel=2e-3, abs=0)


def test_absent_term_is_an_upper_bound(readings):
    fit = hw.fit_noise(*readings(terms=(1e-4, 1e-3, 0)))
    assert fit.d_m.low == 0 < fit.d_m.high < 3e-4
    assert fit.d_s.low > 0
    assert "below" in str(fit)


def test_small_misfit_widens_intervals_and_large_misfit_is_no_fit():
    rng, drive = np.random.default_rng(0), np.linspace(0, 1, 20).repeat(20_000)
    noise, ripple = 0.01 * rng.standard_normal(len(drive)), np.tile([1, -1], 10).repeat(20_000)
    exact, small_misfit, large_misfit = (
        hw.fit_noise(drive, drive + noise * np.sqrt(1 + size * ripple)) for size in (0, 0.04, 0.2)
    )
    assert [fit.verdict for fit in (exact, small_misfit, large_misfit)] == ["fits", "fits", "no-fit"]
    assert small_misfit.d_a.high - small_misfit.d_a.low > 2.5 * (exact.d_a.high - exact.d_a.low)
    table = large_misfit.build_twin().neurons
    assert table.d_a == table.d_m == 0
    assert table.noise_table_variance == pytest.approx(np.tile([1.2e-4, 0.8e-4], 10), rel=0.05)


@pytest.mark.parametrize(
    ("kind", "transfer"),
    [
        ("linear", lambda drive: 0.7 * drive),
        ("tanh", lambda drive: 0.8 * np.tanh(2.5 * drive)),
        ("sinh", lambda drive: 0.2 * np.sinh(2 * drive)),
        ("sin2", lambda drive: 0.9 * np.sin(1.7 * (drive + 0.4)) ** 2),
        ("sin2", lambda drive: 0.02 + 0.9 * compute_transmission(drive)),
        ("tanh", lambda drive: 1 / (1 + np.exp(-4 * drive))),
        ("table", lambda drive: np.maximum(drive, 0.1 * drive)),
    ],
)
def test_twin_reproduces_transfer_curve_and_variances(readings, tmp_path, kind, transfer):
    fit = hw.fit_noise(*readings(BIPOLAR_LEVELS, 1000, transfer=transfer, dark=0.05), dark=0.05)
    assert fit.summary()["transfer"] == kind
    drive = np.linspace(-1, 1, 9)
    with hw.open_device(fit.save(tmp_path / "twin.toml"), seed=0) as twin:
        responses = twin.neurons.respond(np.tile(drive, (20_000, 1)))
    assert responses.mean(axis=0) == pytest.approx(0.05 + transfer(drive), abs=4e-3)
    assert responses.var(axis=0) == pytest.approx(1e-4 + 1e-3 * transfer(drive) ** 2, rel=0.1)


@pytest.mark.parametrize(
    "transfer", [np.tanh, np.positive, np.negative, np.sinh, compute_transmission, np.sqrt]
)
def test_twin_of_physical_readings_is_normalised_and_stores_scales(readings, tmp_path, transfer):
    drive, response = readings(np.linspace(0, 1, 13), 2000, transfer=transfer)
    fit = hw.fit_noise(20 * drive, 3e-6 + 5e-5 * response, dark=3e-6)
    with hw.open_device(fit.save(tmp_path / "twin.toml"), seed=0) as twin:
        neurons = twin.neurons
        assert neurons.drive_range == (-1, 1)
        responses = neurons.respond(
            np.full(50_000, (15 - neurons.drive_scale.offset) / neurons.drive_scale.gain)
        )
    amperes = neurons.response_scale.offset + neurons.response_scale.gain * responses.astype(float)
    assert amperes.mean() == pytest.approx(3e-6 + 5e-5 * transfer(0.75), rel=2e-3)
    assert amperes.var() == pytest.approx(25e-10 * (1e-4 + 1e-3 * transfer(0.75) ** 2), rel=0.06, abs=0)
    assert fit.normalised.d_a.value == pytest.approx(neurons.model.d_a)
    assert fit.physical.d_a == fit.d_a


@pytest.mark.parametrize(
    ("levels", "terms", "dark"),
    [(np.append(0, np.geomspace(1e-9, 1e-2, 15)), (1e-20, 0, 1e-4), 0), (None, (1e-8, 0, 1e-7), 1e4)],
)
def test_noise_is_resolved_over_a_wide_dynamic_range(readings, covers, levels, terms, dark):
    fit = hw.fit_noise(*readings(levels, terms=terms, dark=dark))
    assert (fit.verdict, fit.d_a.low > 0) == ("fits", True)
    assert covers(fit.d_a, terms[0])
    assert covers(fit.d_m, terms[2])


def test_glitches_are_excluded_with_a_note_and_heavy_tails_are_retained(readings, covers):
    drive, response = readings()
    response[[1234, 4000]] = -999, 0
    fit = hw.fit_noise(drive, response)
    assert any("glitches: 2, the first being reading 1,235" in note for note in fit.notes)
    assert covers(fit.d_a, 1e-4)
    assert covers(fit.d_m, 1e-3)
    noise = 0.01 * np.random.default_rng(0).standard_t(3, len(drive))
    levels = hw.fit_noise(drive, drive + noise).neurons.levels
    assert levels.sample_variance == pytest.approx(noise.reshape(11, -1).var(axis=1, ddof=1))


def test_drive_noise_is_identified_on_a_tanh_curve(covers):
    rng, drive = np.random.default_rng(0), np.linspace(-1, 1, 21).repeat(3000)
    response = np.tanh(2 * (drive + 0.01 * rng.standard_normal(len(drive))))
    fit = hw.fit_noise(drive, response + 0.005 * rng.standard_normal(len(drive)), dark=0)
    assert fit.verdict == "fits"
    assert covers(fit.estimates["d_drive"], 1e-4)


class TestDarkLevel:
    def test_is_the_zero_drive_level(self, readings, covers):
        fit = hw.fit_noise(*readings(terms=(1e-4, 1e-3, 0), dark=0.3))
        assert "x is measured from the zero-drive level." in fit.notes
        assert covers(fit.d_a, 1e-4)

    @pytest.mark.parametrize(
        "case",
        [
            {"levels": BIPOLAR_LEVELS, "transfer": compute_transmission},
            {"levels": np.linspace(0.1, 1, 10)},
            {"levels": np.linspace(-1, 1, 10)},
        ],
    )
    def test_is_zero_if_consistent_with_the_data_and_otherwise_required(self, readings, covers, case):
        case |= {"terms": (1e-4, 2e-3, 1e-3)}
        assert "from zero, which is consistent with the data" in hw.fit_noise(*readings(**case)).notes[0]
        with pytest.raises(hw.InputError, match=r"suggest 0\.(19|2)\d* rather than zero.*--dark"):
            hw.fit_noise(*readings(**case, dark=0.2))
        assert covers(hw.fit_noise(*readings(**case, dark=0.2), dark=0.2).d_a, 1e-4)


class TestConverter:
    def test_clipped_levels_are_excluded_with_a_reason(self, readings, covers):
        drive, response = readings()
        fit = hw.fit_noise(drive, response.clip(max=0.83))
        excluded = fit.to_json()["left_out"]
        assert [level["drive"] for level in excluded] == pytest.approx([0.8, 0.9, 1.0])
        assert all("rail" in level["reason"] for level in excluded)
        assert covers(fit.d_m, 1e-3)
        assert fit.build_twin().neurons.drive_range == pytest.approx((0, 0.7))

    @pytest.mark.parametrize("overload", [9.9e37, -9.9e37, 9.91e37])
    def test_overload_is_flagged(self, readings, covers, overload):
        drive, response = readings()
        response[-5:] = overload
        fit = hw.fit_noise(drive, response)
        assert fit.to_json()["left_out"] == [
            {"drive": 1, "reason": "1.25% of its readings are clipped, overloaded or in compliance"}
        ]
        assert covers(fit.d_m, 1e-3)

    def test_step_is_detected_and_its_variance_subtracted(self, readings, covers):
        drive, response = readings(count=5000, terms=(3e-5, 0, 0))
        rounded = np.array([float(f"{value:.4f}") for value in np.round(response * 127.5) / 127.5])
        fit = hw.fit_noise(drive, rounded)
        assert fit.summary()["adc_step"] == pytest.approx(2 / 255, rel=1e-3)
        assert covers(fit.d_a, 3e-5)
        assert fit.d_a.high < 3.2e-5

    def test_averaged_codes_are_a_grid_despite_rounding(self, readings):
        drive, response = readings(terms=(1e-5, 0, 0))
        codes, other = np.round(response * 600), np.arange(len(drive)) % 7
        fit = hw.fit_noise(drive, (codes + other) / 600 - other / 600)
        assert fit.summary()["adc_step"] == pytest.approx(1 / 600)

    def test_zero_photon_count_is_not_a_rail(self, covers):
        drive = np.linspace(0, 5, 11).repeat(2000)
        fit = hw.fit_noise(drive, np.random.default_rng(0).poisson(drive))
        assert fit.neurons.levels.used.all()
        assert covers(fit.d_s, 1)

    def test_noise_below_the_step_is_an_upper_bound(self, readings):
        drive, response = readings(np.linspace(0, 1, 200), 50, terms=(1e-6, 0, 0))
        fit = hw.fit_noise(drive, np.round(response * 127.5) / 127.5)
        assert fit.d_a.low == 0
        assert fit.d_a.value == pytest.approx(1e-6, rel=0.5)
        assert 1e-6 < fit.d_a.high < (2 / 255) ** 2
        assert any("below half a step" in note for note in fit.notes)

    @pytest.mark.parametrize("terms", [(0, 0, 0), (0, 0, 1e-3)])
    def test_noise_free_level_is_not_a_rail(self, readings, covers, terms):
        fit = hw.fit_noise(*readings(terms=terms))
        assert (fit.verdict, fit.d_a.value, fit.to_json()["left_out"]) == ("fits", 0, [])
        assert covers(fit.d_m, terms[2])


class TestTimeDependence:
    def test_mixing_between_shuffled_readings_is_not_noise(self, readings, covers):
        drive, outputs = readings(count=3000, shuffle=True)
        floor = 0.007 * np.random.default_rng(1).standard_normal(len(drive))
        fit = hw.fit_noise(drive, signal.lfilter([0.7, 0.25, 0.05], [1], outputs) + floor)
        assert fit.build_twin().neurons.impulse_response == pytest.approx([0.7, 0.25, 0.05], abs=2e-3)
        assert covers(fit.estimates["d_floor"], 0.007**2)
        assert covers(fit.d_a, 1e-4)
        assert covers(fit.d_m, 1e-3)

    def test_filter_without_a_stable_inverse_is_rejected(self, readings):
        drive, response = readings(shuffle=True)
        with pytest.raises(hw.InputError, match="shift the response by the delay"):
            hw.fit_noise(drive, signal.lfilter([0.36, 0.05, 0.3, 0, 0, 0.29], [1], response))

    def test_staircase_with_measured_drive_and_slow_edges(self, covers):
        rng, steps = np.random.default_rng(0), np.linspace(0, 1, 9).repeat(2000)
        drive, x = (signal.lfilter([1 - pole], [1, -pole], steps) for pole in (0.8, 0.95))
        measured = np.round((drive + 0.002 * rng.standard_normal(len(x))) * 200) / 200
        fit = hw.fit_noise(measured, 0.1 + x + np.sqrt(1e-5 + 1e-4 * x * x) * rng.standard_normal(len(x)))
        assert fit.neurons.levels.drive == pytest.approx(np.linspace(0, 1, 9), abs=1e-3)
        assert fit.verdict == "fits"
        assert covers(fit.d_a, 1e-5)
        assert covers(fit.d_m, 1e-4)

    def test_ramp_is_binned_and_detrended(self, readings, covers):
        fit = hw.fit_noise(
            *readings(np.linspace(0, 1, 20_000), 1, terms=(1e-6, 0, 1e-5), transfer=np.tanh), dark=0
        )
        assert covers(fit.d_a, 1e-6)
        assert covers(fit.d_m, 1e-5)

    @pytest.mark.parametrize(
        "wave",
        [
            0.5 - 0.5 * np.cos(np.arange(20_000) / 500),
            np.arange(20_000) / 3001 % 1,
            np.linspace(0, 1, 30).repeat(700),
        ],
        ids=["sine", "sawtooth", "close levels"],
    )
    def test_drive_channel_noise_and_delay_are_not_attributed_to_the_neuron(self, readings, wave):
        _, response = readings(wave, 1, terms=(1e-5, 0, 1e-4))
        measured = np.round(200 * wave + 1.6 * np.random.default_rng(1).standard_normal(len(wave))) / 200
        fit = hw.fit_noise(measured[5:], response[:-5], dark=0)
        assert fit.verdict == "fits"
        assert (fit.d_a.value, fit.neurons.law.fitted[-1]) == pytest.approx((1e-5, 1.1e-4), rel=0.15)

    def test_clustered_drive_preserves_sample_variances(self, readings):
        drive, response = readings(count=3)
        fit = hw.fit_noise(drive + 1e-4 * np.cos(np.arange(33)), response)
        assert fit.neurons.levels.sample_variance == pytest.approx(
            response.reshape(11, 3).var(axis=1, ddof=1)
        )

    def test_fractions_reproduce_autoregressive_correlation(self):
        noise = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal(400_000))
        correlation, lags = fit_correlation([noise]), np.array([1, 2, 4])
        counts = np.array([10.0, 100.0, 1000.0])
        exact = 19 - 180 * (1 - 0.9**counts) / counts
        assert correlation.compute_mean_inflation(counts) == pytest.approx(exact, rel=0.1)
        assert correlation.compute_autocorrelation(lags) == pytest.approx(0.9**lags, abs=0.04)
        assert correlation.compute_variance_inflation(100_000) == pytest.approx(1.81 / 0.19, rel=0.15)

    def test_white_noise_has_no_slow_component(self):
        rng = np.random.default_rng(0)
        assert all(fit_correlation([rng.standard_normal(4096)]).is_white for _ in range(60))

    @given(st.lists(st.floats(0.01, 1), min_size=1, max_size=8), st.integers(2, 300))
    def test_closed_form_mean_inflation_equals_sum_over_lags(self, fractions, count):
        correlation, lags = Correlation(np.array(fractions) / sum(fractions)), np.arange(1, count)
        summed = 1 + 2 * correlation.compute_autocorrelation(lags) @ (1 - lags / count)
        assert correlation.compute_mean_inflation(count)[0] == pytest.approx(summed)

    @pytest.mark.parametrize(
        ("kind", "slope"), [("white", 0), ("1/f", -1), ("telegraph", None), ("drift", -2)]
    )
    def test_noise_type_is_classified(self, kind, slope):
        rng = np.random.default_rng(0)
        white = rng.standard_normal(2**16)
        trace = {
            "white": white,
            "1/f": np.fft.irfft(np.fft.rfft(white) / np.sqrt(np.arange(1, 2**15 + 2))),
            "telegraph": np.cumsum(rng.random(2**16) < 0.01) % 2 + 0.05 * white,
            "drift": np.cumsum(white),
        }[kind]
        spectrum = analyse_trace(trace, 0.0, 1e-3)
        assert spectrum.fractions[kind] > 0.75
        if slope is None:
            assert spectrum.telegraph_time == pytest.approx(0.05, rel=0.35)
        else:
            assert spectrum.slope == pytest.approx(slope, abs=0.15)
        if kind == "white":
            assert np.median(spectrum.density) == pytest.approx(
                np.median(signal.welch(trace, 1e3)[1]), rel=0.05
            )


@pytest.mark.parametrize(
    ("drive", "response", "options", "message"),
    [
        ([0, 0, 1, 1], [0, np.nan, 1, 1], {}, "response must be finite, but holds NaN at index 1"),
        ([0, 0, 1], [0, 1], {}, r"shapes \(3,\) and \(2,\)"),
        ([[0, 1]], [[0, 1]], {}, "flat arrays"),
        ([], [], {}, "drive is empty"),
        ([0, 1, 2, 3], [0, 1, 2, 3], {}, "repeated readings"),
        ([0, 0, 1, 1], [9.9e37] * 4, {}, "clipped or overloaded"),
        ([0, 0, 1, 1], [0, 0.1, 1, 1.1], {"dark": np.inf}, "dark must be finite"),
        ([0, 0, 1, 1], [0, 0.1, 1, 1.1], {"interval": 0}, "interval must be positive"),
        ([0, 0, 1, 1], [0, 0.1, 1, 1.1], {"layout": "serial"}, "Unknown layout"),
    ],
)
def test_invalid_arrays_raise_input_error(drive, response, options, message):
    with pytest.raises(hw.InputError, match=message):
        hw.fit_noise(drive, response, **options)


@given(
    st.lists(
        st.tuples(st.sampled_from([-1, 0, 0.5, 1, 2, 3, 7]), st.integers(-4, 4)), min_size=1, max_size=40
    ),
    st.sampled_from([None, 0.0]),
)
def test_small_inputs_give_a_valid_twin_or_input_error(rows, dark):
    try:
        fit = hw.fit_noise(*np.array(rows, float).T, dark=dark)
    except hw.InputError:
        return
    for term in (fit.d_a, fit.d_s, fit.d_m):
        assert 0 <= term.low <= term.value <= term.high
    assert fit.build_twin().to_toml()
    assert json.dumps(fit.to_json(), allow_nan=False)


@pytest.mark.parametrize("shift", [-12, 12])
def test_staircase_with_lagging_or_leading_response(shift):
    drive = np.linspace(0, 1, 15).repeat(2000)
    x = np.roll(drive, shift)
    response = x + np.sqrt(1e-6 + 1e-5 * x**2) * np.random.default_rng(0).normal(size=x.size)
    fit = hw.fit_noise(drive[20:-20], response[20:-20])
    assert (fit.d_a.value, fit.d_m.value) == pytest.approx((1e-6, 1e-5), rel=0.15)


@pytest.mark.parametrize("by_drive_first", [False, True])
def test_rows_sorted_by_response_give_the_same_terms(by_drive_first):
    drive = np.tile(np.linspace(0, 1, 17), 400)
    response = drive + np.sqrt(2e-4 + 3e-3 * drive**2) * np.random.default_rng(0).normal(size=drive.size)
    order = np.lexsort((response, drive * by_drive_first))
    fit, clean = hw.fit_noise(drive[order], response[order]), hw.fit_noise(drive, response)
    assert fit.verdict == "fits"
    assert (fit.d_a.value, fit.d_m.value) == pytest.approx((clean.d_a.value, clean.d_m.value), rel=0.01)
    assert ["sorted" in " ".join(result.notes) for result in (fit, clean)] == [True, False]


def test_glitch_in_sorted_rows_is_reported_by_its_input_row():
    drive = np.tile(np.linspace(0, 1, 17), 400)
    response = drive + 0.02 * np.random.default_rng(0).normal(size=drive.size)
    response[8] = 50
    order = np.argsort(response)
    assert "being reading 6,800." in " ".join(hw.fit_noise(drive[order], response[order]).notes)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_dark_level_in_the_wrong_unit_gets_a_note(sign):
    rng = np.random.default_rng(0)
    drive = rng.choice(BIPOLAR_LEVELS, 10_000)
    response = sign * (600 * compute_transmission(drive) - 35) + rng.normal(0, 2, len(drive))
    side = "below" if sign > 0 else "above"
    notes = " ".join(hw.fit_noise(drive, response, dark=-0.035 * sign).notes)
    match = re.search(rf"{side} the specified dark level at 3 of 17 levels, by up to (\S+)%", notes)
    assert float(match[1]) == pytest.approx(100 * 35 / 600, abs=0.1)
    assert "--dark" not in " ".join(hw.fit_noise(drive, response, dark=-35 * sign).notes)
    bipolar = sign * drive + rng.normal(0, 0.01, len(drive))
    assert "--dark" not in " ".join(hw.fit_noise(drive, bipolar, dark=0).notes)


@pytest.mark.parametrize("ripple", [0.0, 0.03])
def test_a_significant_misfit_within_the_tolerance_is_explained(ripple):
    rng = np.random.default_rng(0)
    drive = rng.choice(np.linspace(0, 1, 9), 300_000)
    response = drive + rng.normal(0, 0.01 * np.sqrt(1 + ripple * np.cos(8 * np.pi * drive)))
    fit = hw.fit_noise(drive, response, dark=0)
    assert fit.verdict == "fits"
    assert ("significant, but within the 5%" in " ".join(fit.notes)) == bool(ripple)
