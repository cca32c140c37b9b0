"""Outputs go off from within the program: on signals, in notebooks, in threads and at exit."""

import concurrent.futures
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.drivers.bench import safety

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
OPTIONS = {"limits": (0, 1), "drive": (0, 1), "slot_time": 1e-4, "ramp_wait": 0}

PROGRAM = """
import sys, threading, numpy as np, hwnoise as hw
device = hw.open_device("bench.toml")
device.neurons.respond([0.0])
print("on")
def drive_forever():
    while True:
        device.neurons.respond(np.zeros(5000))
if sys.argv[1] == "unclosed":
    raise RuntimeError("a bug in user code")
if sys.argv[1] == "thread":
    threading.Thread(target=drive_forever).start()
    threading.Event().wait()
with device:
    drive_forever()
"""


@pytest.mark.parametrize(
    ("scenario", "signals"),
    [
        pytest.param("loop", ["SIGINT"] * 20, marks=posix_only, id="interrupts"),
        pytest.param("loop", ["SIGQUIT", "SIGINT", "SIGTERM"], marks=posix_only, id="quit"),
        pytest.param("thread", ["SIGTERM"], marks=posix_only, id="terminate"),
        pytest.param("thread", ["SIGINT"], marks=posix_only, id="interrupt with a worker thread"),
        pytest.param("unclosed", [], id="exception"),
    ],
)
def test_program_that_is_stopped_ramps_down_and_off(
    start_virtual_bench, start_program, record_levels, list_live_outputs, wait_until, scenario, signals
):
    bench = start_virtual_bench("sim:optical")
    bench.file["guard"] = False
    bench.file["neurons"] |= {"drive": [0.0, 2.0], "step_time": 1e-3}
    bench.file["limits"] |= {"ramp_step": 0.1, "ramp_wait": 0.02}
    levels = record_levels(bench)
    program = start_program(PROGRAM, scenario, bench=bench)
    wait_until(lambda: not signals or bench.endpoints["meter"].instrument.capture_count >= 3)
    for name in signals:
        program.send_signal(getattr(signal, name))
        time.sleep(0.015)
    errors = program.communicate(timeout=60)[1]
    assert program.returncode != 0
    assert max(levels) == pytest.approx(1), errors
    assert list_live_outputs(bench) == []
    descent = list(itertools.takewhile(lambda level: level < 0.999, reversed(levels)))
    np.testing.assert_allclose(descent, np.arange(10) / 10, atol=1e-6)


@pytest.fixture
def default_interrupt_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_caught_interrupt_between_steps_switches_off_and_the_bench_stays_usable(
    default_interrupt_handler, start_virtual_bench, open_device, list_live_outputs
):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    for _ in range(2):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as a kernel does before each cell
        assert device.neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)
        assert list_live_outputs(bench) == ["source", "bias_supply", "laser"]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert list_live_outputs(bench) == []


def test_interrupt_of_a_later_cell_that_does_not_use_the_bench_switches_off(start_program):
    pytest.importorskip("IPython")
    program = start_program("""
import signal, hwnoise as hw
from IPython.core.interactiveshell import InteractiveShell
shell, levels = InteractiveShell.instance(), []
bench = hw.bench_from_callables(levels.append, float, limits=(0, 1), drive=(0, 1), slot_time=1e-4)
bench.neurons.respond([0.0])
print("on")
signal.signal(signal.SIGINT, signal.default_int_handler)
shell.run_cell("import signal; signal.raise_signal(signal.SIGINT)")
print("level", levels[-1])
""")
    assert "level 0.0" in program.communicate(timeout=60)[0]


def test_interrupt_that_the_program_handles_without_raising_changes_no_output(default_interrupt_handler):
    levels, signals = [], []
    signal.signal(signal.SIGINT, lambda number, frame: signals.append(number))
    with hw.bench_from_callables(levels.append, float, **OPTIONS) as device:
        device.neurons.respond([0.0])
        signal.raise_signal(signal.SIGINT)
        assert (signals, levels[-1]) == ([signal.SIGINT], 0.5)


def test_interrupt_ends_another_threads_step_and_the_bench_stays_usable(default_interrupt_handler):
    levels, started = [], threading.Event()
    with hw.bench_from_callables(levels.append, lambda: started.set() or 0.25, **OPTIONS) as device:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            step = pool.submit(device.neurons.respond, np.ones(1_000_000))
            started.wait()
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            assert levels[-1] == 0
        assert isinstance(step.exception(), KeyboardInterrupt)
        assert device.neurons.respond([0.0]).tolist() == [0.25]


WORKER_PROGRAM = """
import os, signal, sys, threading, time, numpy as np, hwnoise as hw
states = []
def switch(on):
    if on or states:
        states.append(on)
        os.write(1, b"on\\n" if on else b"off\\n")
def drive_forever():
    options = {"limits": (0, 1), "drive": (0, 1), "slot_time": 1e-3}
    device = hw.bench_from_callables(float, float, switch=switch, **options)
    device.neurons.respond([0.0])
    print("ready", file=sys.stderr)
    if sys.platform == "win32":
        os.kill(0, getattr(signal, sys.argv[1]))
    time.sleep(600)
threading.Thread(target=drive_forever, daemon=True).start()
while True:
    try:
        time.sleep(600)
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.parametrize(
    "name",
    ["CTRL_BREAK_EVENT", "CTRL_C_EVENT"] if sys.platform == "win32" else ["SIGTERM", "SIGHUP", "SIGINT"],
)
def test_callables_opened_in_a_worker_thread_go_off_on_a_signal(start_program, name):
    program = start_program(WORKER_PROGRAM, name)
    assert program.stderr.readline() == "ready\n"
    if sys.platform != "win32":
        os.kill(program.pid, getattr(signal, name))
    assert program.stdout.readline() == "off\n"
    if name in ("SIGTERM", "SIGHUP"):
        assert program.wait(60) == -getattr(signal, name)


def test_console_close_event_ramps_down_from_the_handlers_thread():
    levels, close_event = [], 2
    with hw.bench_from_callables(levels.append, float, **OPTIONS, ramp_step=0.125) as device:
        device.neurons.respond([0.0])
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(safety._handle_console_event, close_event).result() is False
        assert levels[-5:] == [0.5, 0.375, 0.25, 0.125, 0]
        with pytest.raises(hw.InputError, match="closed"):
            device.neurons.respond([0.0])


def test_signal_handlers_are_restored():
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with hw.open_device("sim:memristor") as device:
        device.neurons.respond([0.0])
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before
