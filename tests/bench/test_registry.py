"""Drivers from other packages, found through the entry-point group."""

import json
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import tomli_w

import hwnoise as hw
from hwnoise.drivers.bench.parser import parse_bench
from hwnoise.drivers.bench.template import render_bench_file

IMPORTS = "from hwnoise.drivers.registry import Driver\nfrom hwnoise.drivers.roles import *\n"
LOOPBACK_DRIVER = """
class Loopback(Sweeper):
    sweep_memory, level, on = 100, 0.0, False
    def close(self): pass
    def is_on(self): return self.on
    def abort_sweep(self): return self.level
    def _send_level(self, level): self.level = level
    def _send_output(self, on): self.on = on
    def _send_sweep(self, levels): return Samples.from_readings(levels, np.arange(len(levels)), 1.0)
    def read_samples(self, count): return self.read_points(count, lambda: self.level, 1.0)

class Smu(Loopback):
    is_source_measure_unit = True

DRIVER, SMU_DRIVER = Driver(source=Loopback), Driver(source=Smu)
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that puts a distribution with the module `my_smu` and its entry points on `sys.path`."""

    def write_distribution(code, **entry_points):
        (tmp_path / "my_smu.py").write_text(code)
        (directory := tmp_path / "my_smu-0.1.dist-info").mkdir()
        (directory / "METADATA").write_text("Name: my-smu\nVersion: 0.1\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (directory / "entry_points.txt").write_text("\n".join(["[hwnoise.drivers]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    yield write_distribution
    sys.modules.pop("my_smu", None)


def test_documented_driver_works_in_init_check_and_a_run(
    repository, install_plugin, cli, start_virtual_bench, noise_free, tmp_path
):
    page = (repository / "docs/guides/new-driver.md").read_text("utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", page, re.M | re.S))
    entry_points = tomllib.loads(blocks["toml"])["project"]["entry-points"]["hwnoise.drivers"]
    install_plugin(blocks["python"], **entry_points)
    bench, path = (
        start_virtual_bench("sim:memristor", has_stale_settings=False, **noise_free),
        tmp_path / "smu.toml",
    )
    assert cli("bench", "init", path, "--source", "my_smu").returncode == 0
    address = bench.file["source"]["address"]
    path.write_text(path.read_text().replace('address = ""', f'address = "{address}"'))
    assert json.loads(cli("bench", "check", path, "--json").stdout)["mode"] == "point"
    with hw.open_device(path, drive=[-0.4, 0.4], response=[0, 5e-5]) as device:
        np.testing.assert_allclose(device.neurons.respond([1.0, -1.0]), [1, -1], atol=1e-3)
    assert not bench.endpoints["source"].instrument["output", 1]


def test_driver_needs_no_address_settings_or_template(install_plugin, tmp_path):
    install_plugin(IMPORTS + LOOPBACK_DRIVER, loopback="my_smu:DRIVER")
    (tmp_path / "bench.toml").write_text(render_bench_file("loopback", None))
    with hw.open_device(tmp_path / "bench.toml") as device:
        assert device.neurons.respond([1.0, -0.5]).tolist() == [0.5, -0.25]


def test_memristor_synapses_need_the_capability_and_not_a_driver_name(install_plugin, repository):
    install_plugin(IMPORTS + LOOPBACK_DRIVER, keithley_loopback="my_smu:DRIVER", smu="my_smu:SMU_DRIVER")
    file = tomllib.loads((repository / "drivers/memristor_2450.toml").read_text())
    del file["limits"]["compliance"]
    parse_bench("bench", file | {"source": {"driver": "smu"}}, {})
    with pytest.raises(hw.InputError, match="need a source-measure unit"):
        parse_bench("bench", file | {"source": {"driver": "keithley_loopback"}}, {})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import missing_dependency", "No module named 'missing_dependency'"),
        ("1 / 0", "ZeroDivisionError"),
        ("", "has no attribute 'DRIVER'"),
        ("DRIVER = 3", "expected a Driver, not 3"),
        ("DRIVER = Driver(source=dict)", "dict must subclass Source"),
        ("DRIVER = Driver(source=Sweeper)", "Sweeper must subclass Source and implement its methods"),
    ],
)
def test_broken_entry_point_is_named_and_does_not_affect_other_drivers(install_plugin, code, message):
    install_plugin(IMPORTS + code, broken="my_smu:DRIVER")
    file = tomllib.loads(render_bench_file("board", None)) | {"source": {"driver": "broken"}}
    with pytest.raises(hw.InputError, match=rf"\[source\]: .* 'broken' from my_smu:DRIVER: .*{message}"):
        parse_bench("bench", file, {})


def test_plugin_cannot_silently_replace_a_driver(install_plugin):
    install_plugin("", board="my_smu:DRIVER")
    with pytest.raises(hw.InputError, match=r"'board' has conflicting entry points: .*my_smu:DRIVER"):
        render_bench_file("board", None)


def test_driver_in_an_unsupported_role_is_rejected():
    with pytest.raises(hw.InputError, match="'rigol_ds1000z' does not support the source role"):
        render_bench_file("rigol_ds1000z", None)


def test_only_the_named_drivers_are_imported(start_virtual_bench, tmp_path):
    (tmp_path / "bench.toml").write_text(tomli_w.dumps(start_virtual_bench("sim:serial").file))
    code = "import sys, hwnoise; hwnoise.open_device('bench.toml').close(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert [name for name in modules if "drivers.instruments." in name or name == "pyvisa"] == [
        "hwnoise.drivers.instruments.board"
    ]
