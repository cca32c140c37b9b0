"""Measure the overhead of the drivers, using virtual instruments on loopback sockets."""

import socket
import time

import numpy as np
from pymeasure.instruments.keithley import Keithley2400, Keithley2450
from timing import compare_timings, print_header

import hwnoise as hw
from hwnoise.device.keys import KeySource
from hwnoise.virtual.benches import connect_bench, serve

POINT_COUNT = 1000
MESSAGE_LATENCY = 1e-3


def benchmark_sweep(driver: str, peer_type: type[Keithley2400 | Keithley2450]) -> None:
    drive = np.random.default_rng(0).uniform(-1, 1, POINT_COUNT)
    keys, settings = KeySource(0), {"source": driver, "latency": MESSAGE_LATENCY}
    with (
        serve("sim:memristor", keys, settings) as hwnoise_bench,
        serve("sim:memristor", keys, settings) as peer_bench,
        connect_bench("sim:memristor", hwnoise_bench, keys) as device,
    ):
        terminations = {"read_termination": "\n", "write_termination": "\n"}
        smu = peer_type(peer_bench.file["source"]["address"], visa_library="@py", **terminations)
        resource = smu.adapter.connection
        peer_socket = resource.visalib.sessions[resource.session].interface
        peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        smu.write("*RST;:FORM:ELEM VOLT,CURR,RES,TIME,STAT" if driver == "keithley_2400" else "*RST")
        smu.enable_source()

        def sweep_pointwise() -> list[float]:
            currents = []
            for volts in (0.4 * drive).tolist():
                smu.source_voltage = volts
                currents.append(smu.current)
            return currents

        case = f"{POINT_COUNT:,} points on a {driver}, 1 ms a message"
        compare_timings(
            case, lambda: device.neurons.respond(drive), {"PyMeasure": sweep_pointwise}, target=50, rounds=3
        )
        smu.adapter.close()


def benchmark_reservoir_steps(name: str, neuron_count: int, repeats: int, step_count: int) -> None:
    """Print the time per step. The instruments run in another thread, so thread time is the driver's."""
    rng, keys = np.random.default_rng(0), KeySource(0)
    w_in = rng.uniform(-1, 1, neuron_count)
    w_res = rng.normal(size=(neuron_count, neuron_count)) / neuron_count**0.5
    reservoir, inputs = hw.Reservoir(w_in=w_in, w_res=w_res), rng.uniform(-1, 1, step_count)
    with serve(name, keys, {}) as bench, connect_bench(name, bench, keys) as device:
        sequence = device.neurons.start(0, repeats, neuron_count)
        sequence.run(reservoir, inputs[:3])
        replies: list[bytes] = []
        for endpoint in bench.endpoints.values():
            endpoint.schedule_reply = lambda reply: replies.append(reply[:8]) or [(0.0, reply)]
        cpu_time = wall_time = float("inf")
        for _ in range(5):
            replies.clear()
            cpu_start, wall_start = time.thread_time(), time.perf_counter()
            sequence.run(reservoir, inputs)
            cpu_time = min(cpu_time, time.thread_time() - cpu_start)
            wall_time = min(wall_time, time.perf_counter() - wall_start)
    case = f"{name}, N = {neuron_count}, {repeats} repeats"
    times = f"{cpu_time / step_count * 1e3:.2f} | {wall_time / step_count * 1e3:.2f}"
    print(f"| {case} | {times} | {len(replies) / step_count:.1f} |", flush=True)


def main() -> None:
    print_header()
    benchmark_sweep("keithley_2400", Keithley2400)
    benchmark_sweep("keithley_2450", Keithley2450)
    print("\n| Reservoir step | Driver CPU time, ms | Wall time, ms | Replies, polls included |")
    print("|---|---|---|---|")
    for name in ("sim:optical", "sim:memristor", "sim:serial"):
        benchmark_reservoir_steps(name, 100, 1, 200)
        benchmark_reservoir_steps(name, 100, 100, 10)
    benchmark_reservoir_steps("sim:optical", 300, 400, 3)


if __name__ == "__main__":
    main()
