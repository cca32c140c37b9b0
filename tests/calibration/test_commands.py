import json
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.twin import Twin

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "calibration"
STORED_TWIN = Path(__file__).parent / "stored" / "twin_version_1.toml"
READINGS = (EXAMPLES / "virtual_readings.csv", "--dark", 0.016)
COMMANDS = dict(re.findall(r"^\| `(\S+)` \|.*`hwnoise (.*)` \|$", (EXAMPLES / "README.md").read_text(), re.M))


@pytest.mark.parametrize(
    "name", [path.relative_to(EXAMPLES).as_posix() for path in EXAMPLES.rglob("*.*") if path.suffix != ".md"]
)
def test_readme_command_of_each_example_succeeds(cli, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    assert f"calibration/{name}" in COMMANDS[name]
    seed = ["--seed", 0] if "--device" in COMMANDS[name] else []
    process = cli(*shlex.split(COMMANDS[name]), *seed, "--json")
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["complete"]
    assert result.get("verdict") in ("fits", "agree", None)


def test_example_twin_matches_example_readings(cli, tmp_path):
    process = cli(
        "calibrate", *READINGS, "--twin", tmp_path / "twin.toml", "--figure", tmp_path / "fit.png", "--json"
    )
    actual, expected = (
        tomllib.loads(path.read_text(encoding="utf-8"))
        for path in (tmp_path / "twin.toml", EXAMPLES / "virtual_readings_twin.toml")
    )
    assert actual["neurons"] == {
        name: value if isinstance(value, str) else pytest.approx(value, rel=1e-3)
        for name, value in expected["neurons"].items()
    }
    assert actual["source"]["device"] == "virtual_readings.csv"
    result = json.loads(process.stdout)
    assert result["origin"] == "file"
    assert result["d_m"]["low"] < 1e-3 < result["d_m"]["high"]
    assert (tmp_path / "fit.png").stat().st_size > 10_000


def test_twin_saved_from_run_file_matches_the_run(cli, tmp_path):
    first = cli("calibrate", *READINGS, "--out", tmp_path / "run.h5", "--json")
    second = cli("calibrate", tmp_path / "run.h5", "--twin", tmp_path / "twin.toml", "--json")
    assert json.loads(second.stdout) == json.loads(first.stdout)
    assert "no significant change" in cli("drift", tmp_path / "run.h5", tmp_path / "twin.toml").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a file of readings or --device"),
        ((*READINGS, "--device", "tanh"), "either a file of readings or --device"),
        ((*READINGS, "--precision", 0.1), "--precision needs --device"),
        (("--device", "tanh", "--drive", "CH1"), "--drive needs a file"),
        (("missing.csv",), "Cannot read missing.csv"),
        ((READINGS[0],), "--dark"),
        (("--device", "tanh", "--out", "run.h5", "--twin", "existing.toml"), "already exists"),
        (("--device", "tanh", "--out", "run.h5", "--twin", "missing/twin.toml"), "does not exist"),
        (("--device", "tanh", "--out", "run.h5", "--figure", "fit.jpg"), "must end in .png"),
        (("--device", "tanh", "--out", "duplicate", "--twin", "duplicate"), "different files"),
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("existing.toml").write_text("original")
    process = cli("calibrate", *arguments)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_version_1_twin_reproduces_its_statistics():
    with hw.open_device(STORED_TWIN, seed=0) as twin:
        responses = twin.neurons.respond(np.zeros(100_000))
        stored = twin.synapses.cells.write(np.ones(100_000), 0).values()
        assert twin.describe()["twin_of"]["device"] == "sim:optical"
    assert (responses.mean(), responses.var(), stored.var()) == pytest.approx((0.52, 3.5e-4, 1.1e-3), rel=0.1)


def test_newer_twin_version_is_rejected(tmp_path):
    text = STORED_TWIN.read_text(encoding="utf-8").replace("version = 1", "version = 3\nnew_setting = true")
    (tmp_path / "twin.toml").write_text(text, encoding="utf-8")
    with pytest.raises(hw.InputError, match=r"format version 3.*upgrade hwnoise"):
        hw.open_device(tmp_path / "twin.toml")


def test_twin_round_trips_with_toml_syntax_in_source_name(readings):
    twin = hw.fit_noise(*readings()).build_twin()
    twin.source["device"] = 'a"\n[neurons]\nd_a = 1 # \\'
    assert Twin.parse(tomllib.loads(twin.to_toml())) == twin
