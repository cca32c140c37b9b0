import contextlib
import signal
import subprocess
import sys
import time
import types

import pytest
import tomli_w
from serial.urlhandler import protocol_socket

from hwnoise.device.keys import KeySource
from hwnoise.virtual.benches import connect_bench, serve
from hwnoise.virtual.instruments.keithley_2400 import Virtual2400
from hwnoise.virtual.instruments.keithley_2450 import Virtual2450
from hwnoise.virtual.instruments.keysight_3446x import Virtual34461
from hwnoise.virtual.instruments.keysight_33500 import Virtual33500
from hwnoise.virtual.instruments.keysight_infiniivision import VirtualInfiniiVision
from hwnoise.virtual.instruments.rigol_ds1000z import VirtualDs1000z
from hwnoise.virtual.server.loopback import Server
from hwnoise.virtual.server.prologix import VirtualPrologix
from hwnoise.virtual.server.scpi_syntax import ScpiError

STALE_SETTINGS = {
    Virtual2400: {"format": "SRE", "terminals": "REAR", "arm_source": "BUS", "arm_count": 2, "mode": "SWE"},
    Virtual2450: {"format": "REAL", "terminals": "REAR", "math": True},
    Virtual33500: {"feed": "CH2", "continuous": False, "sync": False},
    Virtual34461: {"trigger_source": "BUS", "triggers": 2, "samples": 3},
    VirtualInfiniiVision: {"display": False, "time_mode": "ROLL", "source": "CHAN2"},
    VirtualDs1000z: {"time_mode": "XY", "source": "CHAN3"},
}
"""Settings that a previous user may have left, in addition to each instrument's initial state."""


@pytest.fixture(autouse=True)
def disable_close_delay(monkeypatch):
    """pyserial sleeps for 0.3 s whenever it closes a socket."""
    monkeypatch.setattr(protocol_socket, "time", types.SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def noise_free():
    """Settings that disable every effect of a virtual bench except its delay and its converter."""
    return {"d_a": 0, "d_m": 0, "d_floor": 0, "d_drift": 0, "bandwidth": None, "dark": 0}


@pytest.fixture
def start_virtual_bench(stack):
    """A function that serves a virtual bench until the test ends, with a stale error in each SCPI queue."""

    def start_bench(name, seed=0, has_stale_settings=True, **settings):
        bench = stack.enter_context(serve(name, KeySource(seed), settings))
        for endpoint in bench.endpoints.values():
            if hasattr(endpoint.instrument, "errors"):
                endpoint.instrument.queue_error(ScpiError(-113, "Undefined header"))
            if has_stale_settings:
                for setting, value in STALE_SETTINGS.get(type(endpoint.instrument), {}).items():
                    endpoint.instrument[setting, 1] = value
        if name == "sim:optical":
            bench.endpoints["source"].instrument.gated = has_stale_settings
        return bench

    return start_bench


@pytest.fixture
def short_timeout():
    """A context manager that reduces a driver's timeout. Outside it, CPU load must not cause a timeout."""

    @contextlib.contextmanager
    def reduce_timeout(driver):
        original_timeout, driver.timeout = driver.timeout, 0.25
        try:
            yield
        finally:
            driver.timeout = original_timeout

    return reduce_timeout


@pytest.fixture
def open_device(stack):
    """A function that opens a virtual bench's device, after overriding entries of its file's tables."""

    def open_with_overrides(bench, **tables):
        for table, entries in tables.items():
            bench.file[table] = entries and bench.file.get(table, {}) | entries
        return stack.enter_context(connect_bench("bench", bench, KeySource(0)))

    return open_with_overrides


@pytest.fixture
def attach_prologix(stack):
    """A function that moves a virtual bench's instruments to GPIB addresses of one virtual adapter."""

    def move_instruments(bench, **addresses):
        bus = {address: bench.endpoints[role].instrument for role, address in addresses.items()}
        endpoint = stack.enter_context(Server({"adapter": VirtualPrologix(bus)})).endpoints["adapter"]
        for role, address in addresses.items():
            bench.file[role] |= {"address": endpoint.resource, "prologix_gpib": address}
        return endpoint

    return move_instruments


@pytest.fixture
def record_levels():
    """A function that returns a list to which every change of the level at a bench's device is appended."""

    def start_recording(bench):
        circuit, levels = bench.circuit, [bench.circuit.level]

        class RecordingCircuit(type(circuit)):
            def __setattr__(self, name, value):
                if name == "level" and value != levels[-1]:
                    levels.append(value)
                super().__setattr__(name, value)

        circuit.__class__ = RecordingCircuit
        return levels

    return start_recording


@pytest.fixture(autouse=True)
def guard_directory(monkeypatch, tmp_path):
    """Keeps the claims and the guards' log of each test apart from those of real runs."""
    monkeypatch.setenv("HWNOISE_GUARD_DIRECTORY", str(tmp_path / "guard"))
    return tmp_path / "guard"


@pytest.fixture
def wait_until():
    def poll_predicate(predicate, timeout=60):
        deadline = time.monotonic() + timeout
        while not predicate():
            assert time.monotonic() < deadline, f"the predicate is still false after timeout={timeout} s"
            time.sleep(0.01)

    return poll_predicate


@pytest.fixture
def list_live_outputs():
    """A function that returns the names of a virtual bench's instruments that have an output on."""

    def is_on(instrument):
        if hasattr(instrument, "on"):
            return instrument.on
        return any(instrument["output", index + 1] for index in range(instrument.channel_count))

    def list_names(bench):
        endpoints = {"source": bench.endpoints["source"], **bench.control_endpoints}
        return [name for name, endpoint in endpoints.items() if is_on(endpoint.instrument)]

    return list_names


def reset_signal_handlers():
    """Restore SIGINT and SIGQUIT, which a shell ignores in its background jobs."""
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def start_program(stack, tmp_path):
    """A function that runs Python code beside bench.toml, and returns once the code has printed a line."""

    def start_process(code, *arguments, bench=None):
        if bench:
            (tmp_path / "bench.toml").write_text(tomli_w.dumps(bench.file))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if sys.platform == "win32":
            options = {"creationflags": subprocess.CREATE_NO_WINDOW}  # a console of its own
        else:
            options = {"preexec_fn": reset_signal_handlers, "start_new_session": True}
        command = [sys.executable, "-u", "-c", code, *arguments]
        program = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes, **options))
        stack.callback(program.kill)
        assert program.stdout.readline(), program.stderr.read()
        return program

    return start_process
