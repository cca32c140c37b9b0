"""The channel calibration against cameras whose parameters are known."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

import hwnoise as hw
from hwnoise.calibration.channels.law import fit_channel_law

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def calibrate_camera(camera, read_frame=None, bench_settings=None, **plan):
    with camera.open_bench(read_frame, **bench_settings or {}) as bench:
        return hw.calibrate(bench, **{"repeats": 12} | plan)  # fewer frames than by default, for speed


def sample_twin(fit, tmp_path, drive, **twin_settings):
    twin = hw.open_device(fit.save(tmp_path / "twin.toml"), seed=1, **twin_settings)
    return twin.neurons.respond(np.tile(drive, (4000, 1)))


def assert_covers(interval, expected):
    """At twice the 95% interval's width, so that the many assertions do not fail by chance."""
    assert abs(interval.value - expected) <= 2 * (interval.high - interval.value) + 1e-12


def test_the_twin_of_1024_pixels_predicts_variances_and_nmse(create_camera, tmp_path):
    camera = create_camera(32)
    with camera.open_bench() as bench:
        fit = hw.calibrate(bench)
        drive = camera.rng.uniform(-1, 1, 1024)
        readings = sample_twin(fit, tmp_path, drive)
        task = {"neurons": 200, "seeds": 1, "input_scale": 0.2, "noise_free": False}
        task |= {"train": 2000, "validation": 300, "test": 2000}
        measured = hw.esn_task(bench, **task)
    predicted = hw.esn_task(hw.open_device(tmp_path / "twin.toml", seed=2), **task)
    assert (fit.verdict, fit.pooled_terms, len(fit.dead_channels)) == ("fits", ["d_a", "d_s", "d_m"], 0)
    assert np.median(np.abs(readings.var(axis=0) / camera.compute_variance(drive) - 1)) < 0.1
    assert np.std(readings.mean(axis=0) - camera.compute_light(drive)) < 0.002
    assert predicted.nmse.value == pytest.approx(measured.nmse.value, rel=0.1)
    for name, expected in {"d_a": 0.003**2, "d_s": 1 / 5000, "d_m": 0, "d_m_common": 0.005**2}.items():
        assert_covers(fit.estimates[name], expected)
    assert fit.crosstalk[[100] * 5, [68, 99, 101, 132, 500]] == pytest.approx(
        [0.02 / 0.92] * 4 + [0], abs=0.005
    )
    light = camera.compute_light(drive)
    assert readings.sum(axis=1).var() == pytest.approx(
        (0.005 * light.sum()) ** 2 + light.sum() / 5000, rel=0.15
    )


@pytest.mark.parametrize("side", [1, 2, 3])
def test_few_channels(create_camera, tmp_path, side):
    camera = create_camera(side, laser_noise=0.02)
    fit, drive = calibrate_camera(camera), np.linspace(0, 0.8, side**2)
    assert fit.verdict == "fits"
    assert sample_twin(fit, tmp_path, drive).var(axis=0) == pytest.approx(
        camera.compute_variance(drive), rel=0.2
    )


def test_terms_that_differ_are_not_pooled(create_camera):
    camera = create_camera(12)
    camera.read_noise = 0.01 * np.exp(0.4 * camera.rng.standard_normal(144))
    camera.read_noise[5] = 0.2
    fit = calibrate_camera(camera)
    assert fit.verdict == "fits"
    assert "d_a" not in fit.pooled_terms
    assert np.median(np.abs(fit.maps["d_a"] / camera.read_noise**2 - 1)) < 0.1
    assert fit.maps["d_a"][5] == pytest.approx(0.04, rel=0.15)
    assert fit.d_s.value == pytest.approx(1 / 5000, rel=0.1)


def test_dead_modulators_and_detectors(create_camera, tmp_path):
    camera = create_camera()
    camera.gains[[9, 30]] = 0

    def read_frame():
        frame = camera.read_frame()
        frame[[20, 45]] = 0.7, 0.003 * camera.rng.standard_normal()
        return frame

    fit, drive = calibrate_camera(camera, read_frame), camera.rng.uniform(-1, 1, 64)
    assert (fit.verdict, fit.dead_channels.tolist()) == ("fits", [9, 20, 30, 45])
    expected, readings = camera.compute_light(drive), sample_twin(fit, tmp_path, drive)
    expected[[20, 45]] = 0.7, 0
    assert readings.mean(axis=0) == pytest.approx(expected, abs=0.01)
    assert readings[:, 20].std() < 1e-6


def test_two_modes_of_common_noise(create_camera, tmp_path):
    camera, gradient = create_camera(laser_noise=0.02), np.linspace(-0.02, 0.02, 64)
    fit = calibrate_camera(camera, lambda: camera.read_frame() + gradient * camera.rng.standard_normal())
    light = camera.compute_light(np.zeros(64))
    expected = (
        np.diag(0.003**2 + light / 5000) + np.outer(gradient, gradient) + 0.02**2 * np.outer(light, light)
    )
    assert (fit.verdict, fit.fit.modes.rank) == ("fits", 2)
    for actual in (fit.compute_covariance(0), np.cov(sample_twin(fit, tmp_path, np.zeros(64)).T)):
        assert np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected)


def test_common_gain_noise_of_a_bipolar_response(create_camera):
    camera = create_camera()

    def read_frame():
        return np.tanh(2 * camera.levels + camera.phases) * camera.rng.normal(1, 0.01) + camera.rng.normal(
            0, 0.01, 64
        )

    fit = calibrate_camera(camera, read_frame)
    assert (fit.verdict, fit.fit.modes.rank) == ("fits", 1)
    assert_covers(fit.estimates["d_m_common"], 1e-4)
    assert_covers(fit.d_a, 1e-4)


@pytest.mark.parametrize("mixing", ["blur", "stray light", "scattered pairs"])
def test_crosstalk_of_any_geometry(create_camera, tmp_path, mixing):
    camera = create_camera(12, crosstalk=0)
    compute_light, partners = camera.compute_light, camera.rng.permutation(144)
    mix = {
        "blur": lambda light: gaussian_filter(light.reshape(12, 12), 0.6).ravel(),
        "stray light": lambda light: light + 0.1 * light.mean(),
        "scattered pairs": lambda light: light + 0.1 * light[partners],
    }[mixing]
    camera.compute_light = lambda levels: mix(compute_light(levels))
    fit = calibrate_camera(camera)
    drive = np.append(camera.rng.uniform(0, 1, 50), np.zeros(94))
    assert fit.verdict == "fits"
    errors = sample_twin(fit, tmp_path, drive[:50]).mean(axis=0) - camera.compute_light(drive)[:50]
    assert np.sqrt(np.mean(errors**2)) < 0.004


@pytest.mark.parametrize(("side", "offset", "weight"), [(16, 1, 0.06), (16, 16, -0.06)])
def test_weak_correlation_between_neighbours_is_reported(create_camera, side, offset, weight):
    camera = create_camera(side)

    def read_frame():
        light = camera.compute_light(camera.levels)
        noise = np.sqrt(1e-5 + light / 5000) * camera.rng.standard_normal(side**2)
        return light + noise + weight * np.roll(noise, offset)

    fit = calibrate_camera(camera, read_frame, passes=3)
    correlation = fit.fit.modes.neighbour_correlation
    assert (fit.verdict, correlation.offset) == ("no-fit: spatial correlation", offset)
    assert correlation.value == pytest.approx(weight, abs=0.015)
    assert any(f"differ by {offset} " in note for note in fit.notes)


def build_faulty_reader(camera, fault):
    state = {"light": np.zeros(64), "levels": np.zeros(64), "sign": np.zeros(64), "noise": np.zeros(64)}

    def read_frame():
        levels, progress = camera.levels, camera.frame_count / 4000
        light, previous_light = camera.compute_light(levels), state["light"]
        state["sign"] = np.where(levels == state["levels"], state["sign"], np.sign(levels - state["levels"]))
        state["light"], state["levels"] = light, levels
        state["noise"] = 0.6 * state["noise"] + 0.006 * camera.rng.standard_normal(64)
        light = {
            "delay": lambda: previous_light,
            "settling": lambda: 0.98 * light + 0.02 * previous_light,
            "hysteresis": lambda: camera.compute_light(levels - 0.01 * state["sign"]),
            "gain drift": lambda: light * (1 + 0.04 * progress),
            "phase drift": lambda: camera.compute_light(levels + 0.03 * progress),
            "drive crosstalk": lambda: camera.compute_light(0.7 * levels + 0.3 * np.roll(levels, 1)),
        }.get(fault, lambda: light)()
        frame = camera.detect_light(light)
        return {
            "slow noise": lambda: frame + state["noise"],
            "spikes": lambda: frame + 0.3 * (camera.rng.random(64) < 3e-4),
            "clipping": lambda: frame.clip(max=0.5),
            "coarse ADC": lambda: np.rint(30 * frame) / 30,
            "compression": lambda: np.tanh(2 * frame),
        }.get(fault, lambda: frame)()

    return read_frame


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("delay", "no-fit: frame lag"),
        ("settling", "no-fit: frame lag"),
        ("hysteresis", "no-fit: hysteresis"),
        ("gain drift", "no-fit: drift"),
        ("phase drift", "no-fit: drift"),
        ("slow noise", "no-fit: correlated noise"),
        ("spikes", "no-fit: outliers"),
        ("clipping", "no-fit: saturation"),
        ("coarse ADC", "no-fit: quantisation"),
        ("compression", "no-fit"),
        ("drive crosstalk", "no-fit: crosstalk"),
    ],
)
def test_a_fault_is_named_in_the_verdict(create_camera, tmp_path, fault, verdict):
    camera = create_camera()
    fit = calibrate_camera(camera, build_faulty_reader(camera, fault))
    assert fit.verdict == verdict
    if fault == "delay":
        with pytest.raises(hw.InputError, match="discard_frames"):
            fit.save(tmp_path / "twin.toml")


def test_slight_clipping_is_excluded_from_the_law_and_kept_in_the_twin(create_camera, tmp_path):
    camera = create_camera()
    fit = calibrate_camera(camera, lambda: camera.read_frame().clip(max=0.95))
    assert fit.verdict == "fits"
    assert_covers(fit.d_s, 1 / 5000)
    camera.write_frame(np.full(64, 0.75))
    expected = np.array([camera.read_frame().clip(max=0.95) for _ in range(2000)])
    readings = sample_twin(fit, tmp_path, camera.levels)
    assert readings.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.008)
    assert readings.std(axis=0) == pytest.approx(expected.std(axis=0), abs=0.004)


@pytest.mark.parametrize("source", ["measured", "specified", "inferred"])
def test_a_black_level(create_camera, source):
    camera = create_camera()
    black = 0.2 + (source != "inferred") * 0.02 * camera.rng.standard_normal(64)

    def read_frame():
        return black + camera.detect_light(camera.is_lit * camera.compute_light(camera.levels))

    bench_settings = {"dark": source == "measured", "dark_wait": 0}
    fit = calibrate_camera(camera, read_frame, bench_settings, dark=black if source == "specified" else None)
    assert fit.verdict == "fits"
    assert fit.maps["dark"] == pytest.approx(black, abs=0.01)
    assert fit.d_a.value == pytest.approx(0.003**2, rel=0.2)
    assert_covers(fit.d_s, 1 / 5000)


def test_a_normalised_dark_frame_is_reported_and_covered(create_camera):
    camera, black = create_camera(4), np.full(16, 0.02 * 4095)
    with camera.open_bench(lambda: black + 4095 * camera.read_frame(), response=(0, 4095)) as bench:
        fit = hw.calibrate(bench, repeats=12, dark=black / 4095)
    corrected = fit.reanalyse(dark=black)
    assert_covers(corrected.d_a, 0.003**2)
    assert fit.d_a.value < corrected.d_a.low
    assert fit.d_a.high >= corrected.d_a.high * 0.999
    # A dark level of 0.5 counts is above the lowest response if it is taken as normalised.
    results = fit, corrected, fit.reanalyse(dark=0), fit.reanalyse(dark=0.5)
    assert ["looks normalised" in str(result) for result in results] == [True, False, False, False]


def test_a_map_shows_the_bound_of_an_unresolved_term(create_camera):
    fit = calibrate_camera(create_camera(4))
    (text,) = fit.plot(Figure().add_subplot(), "d_m").texts
    assert text.get_text() == f"below {fit.d_m.high:.2g} in all channels"


def test_noise_on_the_drive(create_camera, tmp_path):
    camera = create_camera(crosstalk=0)

    def read_frame():
        return camera.detect_light(camera.compute_light(camera.levels + camera.rng.normal(0, 0.03, 64)))

    fit = calibrate_camera(camera, read_frame)
    assert fit.verdict == "fits"
    assert fit.build_twin().neurons.d_drive == pytest.approx(0.03**2, rel=0.1)


@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_bench_without_noise_or_without_response(create_camera, tmp_path, is_noisy):
    camera = create_camera(4)
    if is_noisy:
        fit = calibrate_camera(camera, lambda: camera.rng.normal(size=16), passes=2)
        assert fit.verdict == "no-fit: no response"
        with pytest.raises(hw.InputError, match="None of the 16 channels responds"):
            fit.save(tmp_path / "twin.toml")
        return
    fit, drive = (
        calibrate_camera(camera, lambda: camera.compute_light(camera.levels), passes=2),
        np.linspace(-1, 1, 16),
    )
    assert (fit.verdict, fit.d_a.high) == ("fits", 0)
    assert sample_twin(fit, tmp_path, drive) == pytest.approx(
        np.tile(camera.compute_light(drive), (4000, 1)), abs=5e-4
    )


def test_precision_adds_passes(create_camera):
    fit = calibrate_camera(create_camera(4), passes=1, levels=9, precision=0.1, pattern_frames=0)
    assert 1 < fit.record.arrays["pass_taken"].sum() < 64
    assert fit.is_precise


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    strategies.tuples(*3 * [strategies.floats(1e-3, 1)]), strategies.floats(-6, 6), strategies.integers(1, 9)
)
def test_exact_variances_give_their_law_in_any_unit(terms, exponent, channel_count):
    scale, signal = 10**exponent, np.outer(np.linspace(0, 1, 9), np.arange(1, channel_count + 1))
    variance = terms[0] + terms[1] * signal + terms[2] * signal**2
    law = fit_channel_law(scale * signal, scale**2 * variance, np.full(signal.shape, 50.0))
    assert law.fits
    assert law.pooled / scale ** np.array([2, 1, 0]) == pytest.approx(terms, rel=1e-3)
