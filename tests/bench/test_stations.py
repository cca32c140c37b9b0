"""Bench files of format 2: named instruments, and kinds of bench that other packages add."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import hwnoise as hw

VERSION_2_FILE = Path(__file__).with_name("stored") / "bench_version_2.toml"


def test_stored_file_of_format_2_runs_and_is_checked_without_switching(
    start_virtual_bench, list_live_outputs, noise_free, cli, tmp_path
):
    bench, path = start_virtual_bench("sim:optical", **noise_free), tmp_path / "bench.toml"
    endpoints = iter((bench.endpoints | bench.control_endpoints).values())
    path.write_text(re.sub('""', lambda _: f'"{next(endpoints).resource}"', VERSION_2_FILE.read_text()))
    description = json.loads(cli("bench", "check", path, "--json").stdout)
    assert list(description["instruments"]) == ["generator", "scope", "supply", "laser"]
    assert description["controls"]["laser_power"]["read_back"] == 0.01
    assert all(command.endswith("?") for command in bench.control_endpoints["laser"].instrument.history)
    with hw.open_device(path) as device:
        np.testing.assert_allclose(device.neurons.respond([-1.0, 1.0]), [0, 0.5], atol=0.005)
    assert list_live_outputs(bench) == []


@pytest.mark.parametrize(
    ("location", "value", "message"),
    [
        ("version", 1, "needs version = 2"),
        ("controls.laser_power.value", 0.02, r"laser_power\]: value=0.02 is outside limits"),
        ("controls.laser_power.safe", None, "safe is missing"),
        ("controls.laser_power.safe", -1.0, "safe=-1 is outside limits"),
        ("controls.laser_power.get", None, "get is missing"),
        ("controls.laser_power.off", None, "on and off must both be set"),
        ("controls.laser_power.set", "POW {value}0", "as a complete argument"),
        ("controls.laser_power.set", "POW {value};:OUTP ON", "one command"),
        ("controls.laser_power.instrument", "lazer", "did you mean 'laser'"),
        ("controls.slot_time", {}, "name of another setting"),
        ("controls.laser-2", {}, "identifier"),
        ("instruments.source", {}, "unique identifier"),
        ("instruments.laser.driver", "rigol_ds1000z", "does not support the instrument role"),
        ("neurons.meter", "camera", "instrument camera is missing"),
        ("source.limits", {"output": [-1, 1]}, "neurons.drive reaches -1.75"),
        ("contols", {}, "did you mean 'controls'"),
    ],
)
def test_invalid_file_is_rejected_before_any_instrument_is_reached(
    start_virtual_bench, tmp_path, location, value, message
):
    bench = start_virtual_bench("sim:optical")
    *table_names, entry = location.split(".")
    table = bench.file
    for name in table_names:
        table = table[name]
    table.pop(entry) if value is None else table.update({entry: value})
    (tmp_path / "bench.toml").write_text(tomli_w.dumps(bench.file))
    with pytest.raises(hw.InputError, match=f"bench.toml.*{message}"):
        hw.open_device(tmp_path / "bench.toml")
    assert not any(item.instrument.history for item in (bench.endpoints | bench.control_endpoints).values())


@pytest.fixture
def documented_kind(repository, tmp_path, monkeypatch):
    """Installs the kind of bench that the manual shows."""
    page = (repository / "docs/guides/bench-kinds.md").read_text(encoding="utf-8")
    (tmp_path / "my_bench.py").write_text(re.search(r"```python.*?\n(.*?)```", page, re.DOTALL)[1])
    (metadata := tmp_path / "my_bench-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my_bench\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hwnoise.bench_kinds]\nnode = my_bench:NodeBench\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_bench", None)


def test_new_kind_of_bench_gets_limits_controls_logging_and_the_guard(
    documented_kind, start_virtual_bench, start_program, list_live_outputs, wait_until, noise_free, tmp_path
):
    bench = start_virtual_bench("sim:optical", meter="keysight_34461a", **noise_free)
    del bench.file["neurons"], bench.file["synapses"]
    bench.file["node"] = {"source": "source", "meter": "meter", "gain": 1.0}
    program = start_program(
        "import sys, hwnoise as hw; device = hw.open_device('bench.toml')\n"
        "device.state_source.start_sequence(0, 1).acquire_states([[0.5]]); print('on'); sys.stdin.read()",
        bench=bench,
    )
    assert list_live_outputs(bench) == ["source", "bias_supply", "laser"]
    program.kill()
    wait_until(lambda: list_live_outputs(bench) == [])
    with hw.open_device(tmp_path / "bench.toml", gain=1.75, laser_power=0.005) as device:
        sequence = device.state_source.start_sequence(0, 1)
        np.testing.assert_allclose(sequence.acquire_states([[-1], [1]]).values.ravel(), [0, 0.4], atol=0.002)
        assert device.describe()["controls"]["laser_power"]["read_back"] == 0.005
        with pytest.raises(hw.InputError, match="beyond the limits"):
            sequence.acquire_states([[2.0]])
        assert list_live_outputs(bench) == []
    with pytest.raises(hw.InputError, match="Unknown setting 'meter'"):
        hw.open_device(tmp_path / "bench.toml", meter="source")


def test_failing_output_does_not_keep_the_others_on(start_virtual_bench, open_device, list_live_outputs):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    device.neurons.respond([0.0])
    device.neurons.station.source.switch_off = lambda: 1 / 0
    with pytest.raises(hw.InstrumentError, match=r"ZeroDivisionError.*switch it off manually"):
        device.close()
    assert list_live_outputs(bench) == ["source"]


def test_unresponsive_control_is_still_sent_off(
    start_virtual_bench, open_device, list_live_outputs, short_timeout, wait_until
):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    device.neurons.respond([0.0])
    bench.control_endpoints["laser"].schedule_reply = lambda reply: []
    laser = device.neurons.station.instruments["laser"]
    with short_timeout(laser), pytest.raises(hw.InstrumentError, match=r"laser.*switch it off manually"):
        device.close()
    wait_until(lambda: list_live_outputs(bench) == [])
