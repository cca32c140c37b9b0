import json
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import hwnoise as hw
from hwnoise.drivers.bench.callables import bench_from_callables
from hwnoise.drivers.transport import discovery

VERSION_1_FILE = Path(__file__).with_name("stored") / "bench_version_1.toml"
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "drivers"
BENCH_BY_FILE = {
    "board.toml": ("sim:serial", {"adc_range": (-1.25, 1.25)}),
    "memristor_2400_prologix.toml": ("sim:memristor", {"source": "keithley_2400"}),
    "memristor_2450.toml": ("sim:memristor", {}),
    "optical_33500b_infiniivision.toml": ("sim:optical", {}),
    "optical_33500b_rigol.toml": ("sim:optical", {"meter": "rigol_ds1000z"}),
    "optical_templates_pm100d.toml": ("sim:optical", {"meter": "thorlabs_pm100"}),
    VERSION_1_FILE.name: ("sim:memristor", {}),
}
RESPONSE_BOUNDS = {"sim:optical": [0, 1], "sim:memristor": [-1, 1], "sim:serial": np.tanh([-1.2, 1.2])}


def fill_addresses(path, bench, directory):
    """Write a copy of the file with the virtual instruments' addresses, and return its path."""
    addresses = (bench.file[role]["address"] for role in bench.endpoints)
    text = re.sub('address = ""', lambda _: f'address = "{next(addresses)}"', path.read_text())
    (directory / "bench.toml").write_text(text)
    return directory / "bench.toml"


def save_bench_file(file, directory):
    (directory / "bench.toml").write_text(tomli_w.dumps(file))
    return directory / "bench.toml"


def test_every_example_file_has_a_test():
    examples = {
        path.relative_to(EXAMPLE_DIRECTORY).as_posix()
        for path in EXAMPLE_DIRECTORY.rglob("*")
        if path.is_file()
    }
    compiled_by_test_firmware = {"hwnoise_board/hwnoise_board.ino", "hwnoise_board/protocol.h"}
    examples.remove("crossbar_2450_34980a.toml")  # tests/arrays runs it
    # test_reservoirs.py runs these.
    examples -= {f"{kind}_33500b_infiniivision.toml" for kind in ("delay_loop", "electrodes")}
    assert examples == BENCH_BY_FILE.keys() - {VERSION_1_FILE.name} | compiled_by_test_firmware


@pytest.mark.parametrize(
    "path",
    [
        *sorted(path for path in EXAMPLE_DIRECTORY.glob("*.toml") if path.name in BENCH_BY_FILE),
        VERSION_1_FILE,
    ],
    ids=lambda path: path.name,
)
def test_file_runs_on_virtual_instruments_and_is_not_logged_as_real(
    path, start_virtual_bench, attach_prologix, noise_free, tmp_path
):
    name, settings = BENCH_BY_FILE[path.name]
    bench = start_virtual_bench(name, **noise_free, **settings)
    if "prologix" in path.name:
        attach_prologix(bench, source=24)
    if "templates" in path.name:
        bench.endpoints["source"].instrument.gated = False
    with pytest.raises(hw.InputError, match="address"):
        hw.open_device(path)
    with hw.open_device(fill_addresses(path, bench, tmp_path), dark_wait=0) as device:
        np.testing.assert_allclose(device.neurons.respond([-1.0, 1.0]), RESPONSE_BOUNDS[name], atol=0.005)
        assert device.origin == "virtual bench"
        if "memristor" in name and device.has_synapses:
            assert device.synapses.cells.write(np.array([0.6]), 0).values() == pytest.approx(0.6, abs=0.041)


def test_instruments_with_real_serial_numbers_are_a_real_bench(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor")
    bench.endpoints["source"].instrument.identity = "KEITHLEY INSTRUMENTS,MODEL 2450,04096331,1.7.3c"
    assert open_device(bench).origin == "bench"


TEMPLATE = {
    "driver": "scpi",
    "model": "33522B",
    "set": "VOLT {level}",
    "on": "OUTP ON",
    "off": "OUTP OFF",
    "gate_level": None,
}
INVALID_FILES = [
    ("sim:optical", "limits", None, "limits is missing"),
    ("sim:optical", "limits", {"output": [-1, 1]}, "neurons.drive reaches -1.75"),
    ("sim:optical", "limits", {"output": [2, -2]}, "low to high"),
    ("sim:optical", "limits", {"output": [0.5, 2]}, "include 0"),
    ("sim:optical", "limits", {"output": [-2, float("inf")]}, "finite"),
    ("sim:optical", "limits", {"compliance": 1e-3}, "cannot enforce"),
    ("sim:optical", "meter", None, r"\[meter\] is needed"),
    ("sim:optical", "meter", {"driver": "rigol"}, r"\[meter\]: Unknown driver 'rigol'"),
    ("sim:optical", "meter", {"chanel": 2}, "did you mean 'channel'"),
    ("sim:optical", "meter", {"channel": "1;:OUTP ON"}, "channel"),
    ("sim:optical", "source", {"load": "50\nOUTP ON"}, "load"),
    ("sim:optical", "source", {"address": "COM3"}, "not a VISA resource name"),
    ("sim:optical", "source", {"address": "ASRLspy://loop?file=x::INSTR"}, "not a VISA resource name"),
    ("sim:optical", "source", {"visa": "./library.so"}, "visa"),
    ("sim:optical", "source", TEMPLATE | {"set": "VOLT {level};:OUTP ON"}, "one command"),
    ("sim:optical", "source", TEMPLATE | {"on": "OUTP ON\nVOLT 10"}, "one command"),
    ("sim:optical", "source", TEMPLATE | {"setup": ["A\rB"]}, "one command"),
    ("sim:optical", "source", TEMPLATE | {"setup": ["DATA #15"]}, "one command"),
    ("sim:optical", "source", TEMPLATE | {"setup": [":output1:state on"]}, "must not switch an output on"),
    ("sim:optical", "source", TEMPLATE | {"set": "VOLT 10"}, "level"),
    ("sim:optical", "source", TEMPLATE | {"set": "VOLT {level.__class__}"}, "level"),
    ("sim:optical", "source", TEMPLATE | {"set": "VOLT {level}0"}, "level"),
    ("sim:optical", "source", TEMPLATE | {"set": "VOLT 1{level}"}, "level"),
    ("sim:optical", "source", TEMPLATE | {"is_on": "OUTP ON"}, "must be a query"),
    ("sim:optical", "source", TEMPLATE | {"is_on": 'DISP:TEXT "?"'}, "must be a query"),
    ("sim:optical", "neurons", {"slot_time": "1 us"}, "slot_time"),
    ("sim:optical", "neurons", {"slot_time": True}, "slot_time"),
    ("sim:optical", "synapses", {"cell": "pcm"}, "Unknown cell"),
    ("sim:memristor", "limits", {"compliance": None}, "compliance is missing"),
    ("sim:memristor", "synapses", {"set_voltage": [0.7, 2.5]}, "set_voltage reaches 2.5"),
    ("sim:memristor", "synapses", {"read_voltage": 0.8}, "weaker than every pulse"),
    ("sim:memristor", "source", {"nplc": 1}, "longer than neurons.slot_time"),
    ("sim:memristor", "source", {"driver": "keithley_2400"}, "dark must be false"),
    ("sim:serial", "source", {"address": "spy://loop?file=x"}, "serial port"),
    ("sim:serial", "limits", {"output": [0, 6]}, "dac_range"),
]


@pytest.mark.parametrize(("name", "table", "changes", "message"), INVALID_FILES)
def test_invalid_file_is_rejected_before_any_instrument_is_reached(
    start_virtual_bench, tmp_path, name, table, changes, message
):
    bench = start_virtual_bench(name)
    entries = bench.file.pop(table)
    if changes:
        bench.file[table] = {key: value for key, value in (entries | changes).items() if value is not None}
    with pytest.raises(hw.InputError, match=f"bench.toml.*{message}"):
        hw.open_device(save_bench_file(bench.file, tmp_path))
    assert not any(endpoint.instrument.history for endpoint in bench.endpoints.values())


def test_newer_version_is_reported(start_virtual_bench, tmp_path):
    with pytest.raises(hw.InputError, match="version 3, which needs a newer hwnoise"):
        hw.open_device(
            save_bench_file(start_virtual_bench("sim:serial").file | {"version": 3, "new": 1}, tmp_path)
        )


def test_settings_override_timing_but_never_limits(start_virtual_bench, tmp_path):
    path = save_bench_file(start_virtual_bench("sim:memristor").file, tmp_path)
    with hw.open_device(path, guard_slots=7, mapping="offset") as device:
        assert (device.neurons.layout.guard_slots, device.synapses.mapping.mapping) == (7, "offset")
    for settings in ({"compliance": 1.0}, {"drive": [-3, 3]}):
        with pytest.raises(hw.InputError, match=next(iter(settings))):
            hw.open_device(path, **settings)


def test_template_compliance_is_read_back_before_the_output_goes_on(
    start_virtual_bench, open_device, noise_free
):
    bench = start_virtual_bench("sim:memristor", **noise_free)
    bench.file["source"] = {
        "driver": "scpi",
        "address": bench.file["source"]["address"],
        "model": "model 2450",
        "setup": ["*RST"],
        "set": "SOUR:VOLT {level}",
        "on": "OUTP ON",
        "off": "OUTP OFF",
        "set_compliance": "SOUR:VOLT:ILIM {compliance}",
        "get_compliance": "SOUR:VOLT:ILIM?",
        "read": "READ?",
        "range": [-4e-5, 1e-4],
        "read_unit": "A",
        "has_error_queue": False,
    }
    device, unit = open_device(bench, synapses=None), bench.endpoints["source"].instrument
    assert all(message.endswith("?") for message in unit.history)
    readings = device.neurons.start(0, 1, 2).step([[1.0, -1.0]])
    np.testing.assert_allclose(readings.values, [[1, -0.8]], atol=1e-4)
    assert readings.flags.tolist() == [[0, 1]]
    device.close()
    unit.set_compliance = lambda amperes: None
    with pytest.raises(hw.InstrumentError, match="compliance at"):
        open_device(bench).neurons.respond([0.0])
    assert list(unit.history).count(":OUTP ON") == 1


def test_first_run_logs_what_a_template_source_read_back(start_virtual_bench, tmp_path):
    bench = start_virtual_bench("sim:optical", meter="thorlabs_pm100", has_stale_settings=False)
    with hw.open_device(
        fill_addresses(EXAMPLE_DIRECTORY / "optical_templates_pm100d.toml", bench, tmp_path)
    ) as device:
        assert all(message.endswith("?") for message in bench.endpoints["source"].instrument.history)
        run = hw.esn_noise(device, hw.Reservoir(w_in=[1.0], w_res=[[0.0]]), [0.0], repeats=2)
    assert run.record.device["read_back"]["source"]["SOUR1:FUNC?"] == "DC"


def test_estimate_counts_the_slots_and_the_instrument_overhead(start_virtual_bench, tmp_path):
    bench = start_virtual_bench("sim:memristor", slot_time=1e-3, step_time=None)
    with hw.open_device(save_bench_file(bench.file, tmp_path)) as device:
        assert 1.0 < device.neurons.estimate_step_duration(100, 6) < 5.0


def test_callables_are_ramped_limited_and_switched_off_after_they_raise():
    events = []

    def read_value():
        if events[-1] == 3.0:
            raise OSError("cable disconnected")
        return np.nan if events[-1] == 1.0 else 2 * events[-1]

    options = {
        "limits": (0, 3),
        "drive": (1, 3),
        "slot_time": 1e-6,
        "guard_slots": 0,
        "ramp_step": 0.5,
        "ramp_wait": 0,
    }
    with bench_from_callables(
        events.append, read_value, switch=lambda on: events.append(str(on)), **options
    ) as device:
        assert (events, device.origin) == ([], "bench")
        readings = device.neurons.start(0, 1, 2).step([[0.5, -1.0]])
        assert (readings.values[0, 0], readings.flags.tolist()) == (5.0, [[0, 4]])
        assert events[events.index("True") :] == ["True", 0.5, 1.0, 1.5, 2.0, 2.5, 1.0, 2.0]
        with pytest.raises(hw.InstrumentError, match="cable disconnected"):
            device.neurons.respond([1.0])
        assert events[-8:] == [3.0, 2.5, 2.0, 1.5, 1.0, 0.5, 0.0, "False"]
    with pytest.raises(hw.InputError, match="beyond the limits"):
        bench_from_callables(print, read_value, **options | {"drive": (1, 4)})


def test_list_shows_what_visa_and_pyserial_report(cli, monkeypatch):
    manager = types.SimpleNamespace(list_resources=lambda query: ("GPIB0::24::INSTR",))
    port = types.SimpleNamespace(device="COM3", description="Arduino Uno")
    monkeypatch.setattr(discovery, "get_resource_manager", lambda visa: manager)
    monkeypatch.setattr(discovery.list_ports, "comports", lambda: [port])
    assert json.loads(cli("bench", "list", "--json").stdout) == {
        "visa": ["GPIB0::24::INSTR"],
        "serial": {"COM3": "Arduino Uno"},
    }
    assert re.search("GPIB0::24::INSTR.*COM3 +Arduino Uno", cli("bench", "list").stdout, re.DOTALL)
    monkeypatch.setattr(discovery, "list_unavailable_transports", lambda visa: {"USB": "No libusb."})
    assert "USB is unavailable: No libusb." in cli("bench", "list").stderr
    del manager.list_resources
    assert "cannot list" in cli("bench", "list", "--visa", "vendor").stderr


def test_init_then_check_switches_no_output(cli, start_virtual_bench, tmp_path):
    path, bench = tmp_path / "new.toml", start_virtual_bench("sim:optical")
    assert cli("bench", "init", path).returncode == 0
    text = path.read_text()
    second_run = cli("bench", "init", path, "--source", "board")
    assert (second_run.returncode, path.read_text()) == (2, text)
    assert "fill in" in cli("bench", "check", path).stderr
    generator = bench.endpoints["source"].instrument
    for on in (False, True):
        generator["output", 1] = on
        description = json.loads(
            cli("bench", "check", fill_addresses(path, bench, tmp_path), "--json").stdout
        )
        assert (description["mode"], description["read_back"]["meter"][":CHAN1:COUP"]) == ("waveform", "DC")
        assert generator["output", 1] == on
    assert "DSOX1204G" in cli("bench", "check", tmp_path / "bench.toml").stdout
    assert not any(re.fullmatch(r":OUTP\d (ON|OFF)", message) for message in generator.history)


@pytest.mark.parametrize("name", ["sim:optical", "sim:delay_loop"])
def test_serve_prints_its_resources_for_another_program(cli, tmp_path, name):
    path = tmp_path / "virtual.toml"
    command = [
        sys.executable,
        "-m",
        "hwnoise",
        "bench",
        "serve",
        name,
        "--json",
        "--bench-file",
        path,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            resources = json.loads(server.stdout.readline())["resources"]
            assert set(resources) == {"source", "meter"}
            assert all(
                re.fullmatch(r"TCPIP0::127\.0\.0\.1::\d+::SOCKET", entry) for entry in resources.values()
            )
            assert "a virtual bench in waveform mode" in cli("bench", "check", path).stdout
        finally:
            server.terminate()
    assert cli("bench", "serve", "sim:toaster").returncode == 2
