"""Echoes, hum and the dark level on a bench."""

import collections
import itertools
import json
import re

import numpy as np
import pytest

import hwnoise as hw

PLAN = {"passes": 3, "repeats": 64, "trace_readings": 128, "dwell": 4}
FULL_SCALE, DARK = 5e-5, 5e-6


def open_bench(respond, **options):
    """Return a bench whose meter reads respond(level, normal deviate)."""
    rng, source = np.random.default_rng(0), {"level": 0.0}
    options = {"drive": (-1, 1), "slot_time": 1e-6, "guard_slots": 0, "seed": 1} | options
    return hw.bench_from_callables(
        lambda level: source.update(level=level),
        lambda: respond(source["level"], rng.normal()),
        limits=(-1, 1),
        ramp_wait=0,
        origin="virtual bench",
        **options,
    )


def read_photodiode(level, deviate):
    x = np.sin(np.pi / 4 * (level + 1)) ** 2
    return DARK + FULL_SCALE * (x + np.sqrt(1e-4 + 1e-3 * x**2) * deviate)


def open_photodiode():
    return open_bench(read_photodiode, response=(0, FULL_SCALE), units=("V", "A"))


def test_dark_is_in_physical_units(covers):
    with open_photodiode() as bench:
        fit = hw.calibrate(bench, dark=DARK, **PLAN)
        with pytest.raises(hw.InputError, match=r"dark=0\.1 is far outside .* not normalised"):
            hw.calibrate(bench, dark=0.1, **PLAN)
    assert (fit.verdict, fit.nuisances) == ("fits", ())
    assert covers(fit.d_a, 1e-4)
    assert covers(fit.d_m, 1e-3)


@pytest.mark.parametrize("precision", [None, 0.01])
def test_finished_run_accepts_a_dark_level(cli, tmp_path, covers, precision):
    path = tmp_path / "run.h5"
    with open_photodiode() as bench:
        fit = hw.calibrate(bench, out=path, precision=precision, **PLAN)
    assert fit.complete
    with pytest.raises(hw.InputError, match="--dark"):
        fit.build_twin()
    stored_bytes, reanalysed = path.read_bytes(), hw.load_run(path).reanalyse(dark=DARK)
    assert covers(reanalysed.d_m, 1e-3)
    process = cli("calibrate", path, "--dark", DARK, "--twin", tmp_path / "twin.toml", "--json")
    assert json.loads(process.stdout)["d_m"]["value"] == pytest.approx(reanalysed.d_m.value)
    assert (tmp_path / "twin.toml").exists()
    assert path.read_bytes() == stored_bytes


@pytest.mark.parametrize("is_linear", [True, False])
def test_replay_separates_an_echo_from_noise(is_linear):
    history = collections.deque([0.0] * 51)

    def read_loop(level, deviate):
        history.append(level)
        earlier = history.popleft()
        # The product is uncorrelated with every earlier drive, so only a replay reveals it.
        return level + 0.3 * earlier * (1 if is_linear else history[10]) + 0.01 * deviate

    with open_bench(read_loop) as bench:
        fit = hw.calibrate(bench, dark=0, **PLAN)
    assert fit.verdict == "no-fit: echo"
    variance = re.search(r"replays differ by a variance of (\S+)\.", " ".join(fit.notes))[1]
    assert float(variance) == pytest.approx(1e-4, rel=0.2)
    with pytest.raises(hw.InputError, match="echo of earlier drives"):
        fit.build_twin()


def test_hum_is_removed_from_every_pass(covers):
    ticks = itertools.count()
    with open_bench(
        lambda level, deviate: level + 0.01 * deviate + 0.03 * np.sin(0.31 * next(ticks))
    ) as bench:
        fit = hw.calibrate(bench, dark=0, **PLAN)
    assert fit.verdict == "fits"
    assert [nuisance.size for nuisance in fit.nuisances] == pytest.approx([0.31 / 2 / np.pi], rel=0.01)
    assert covers(fit.d_a, 1e-4)
