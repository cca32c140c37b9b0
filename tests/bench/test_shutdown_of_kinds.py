"""Parallel benches and physical reservoirs switch off after Ctrl-C, on closing, and through the guard."""

import contextlib
import signal

import numpy as np
import pytest

import hwnoise as hw

SMALL_BENCHES = {
    "sim:delay_loop": {"node_count": 8, "washout": 40},
    "sim:electrodes": {"node_count": 4, "washout": 30},
}


@pytest.fixture
def default_sigint_handler():
    """A shell ignores SIGINT in its background jobs."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(params=[*SMALL_BENCHES, "arrays", "callable"])
def bench_parts(request, default_sigint_handler, start_virtual_bench, open_device, stack, monkeypatch):
    """The device, functions that run it and that query its output, and callbacks that run within a step."""
    switch_states, callbacks = [False], []

    def run_callbacks(result):
        for callback in callbacks:
            callback()
        return result

    options = {"limits": (-1, 1), "switch": switch_states.append}
    if request.param == "arrays":
        options |= {"channel_count": 2, "drive": (-1, 1), "slot_time": 1e-6, "ramp_wait": 0}
        device = stack.enter_context(hw.bench_from_arrays(len, lambda: run_callbacks([0, 1]), **options))
        return device, lambda: device.neurons.respond([0.5, 0.5]), lambda: switch_states[-1], callbacks
    if request.param == "callable":
        device = stack.enter_context(hw.reservoir_from_callable(run_callbacks, node_count=1, **options))
        return device, lambda: hw.record_states(device, np.zeros(5)), lambda: switch_states[-1], callbacks
    bench = start_virtual_bench(request.param, **SMALL_BENCHES[request.param])
    device, generator = open_device(bench), bench.control_endpoints["source"].instrument
    source = device.state_source.station.source
    start_waveform = source.start_waveform
    monkeypatch.setattr(source, "start_waveform", lambda: run_callbacks(start_waveform()))
    return device, lambda: hw.record_states(device, np.zeros(5)), lambda: generator["output", 1], callbacks


def test_output_goes_off_after_ctrl_c_an_error_and_closing(bench_parts):
    device, run_step, is_on, callbacks = bench_parts
    run_step()
    assert is_on()
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert not is_on()
    for callback, error_types in [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: 1 / 0, (ZeroDivisionError, hw.InstrumentError)),
    ]:
        callbacks.append(callback)
        with pytest.raises(error_types):
            run_step()
        assert not is_on()
        callbacks.clear()
        run_step()
        assert is_on()
    device.close()
    assert not is_on()


@pytest.mark.parametrize("name", SMALL_BENCHES)
def test_guard_switches_a_reservoir_bench_off(name, start_virtual_bench, start_program, wait_until):
    bench = start_virtual_bench(name, **SMALL_BENCHES[name])
    generator = bench.control_endpoints["source"].instrument
    code = """
import sys, hwnoise as hw
device = hw.open_device("bench.toml")
hw.record_states(device, [0.0] * 5)
print("on")
sys.stdin.read()
"""
    program = start_program(code, bench=bench)
    assert generator["output", 1]
    program.kill()
    wait_until(lambda: not generator["output", 1])


def test_guard_calls_the_emergency_stop_of_arrays_and_of_a_reservoir(start_program, wait_until, tmp_path):
    program = start_program("""
import pathlib, sys, hwnoise as hw
def build_options(name):
    return {"limits": (0, 1), "name": name, "emergency_stop": lambda: pathlib.Path(name).touch()}
timing = {"drive": (0, 1), "slot_time": 1e-4}
bench = hw.bench_from_arrays(len, lambda: [0.0], channel_count=1, **timing, **build_options("arrays"))
bench.neurons.respond([0.0])
reservoir = hw.reservoir_from_callable(abs, node_count=1, **build_options("reservoir"))
hw.record_states(reservoir, [0.0] * 5)
print("on")
sys.stdin.read()
""")
    paths = tmp_path / "arrays", tmp_path / "reservoir"
    assert not any(path.exists() for path in paths)
    program.kill()
    wait_until(lambda: all(path.exists() for path in paths))
