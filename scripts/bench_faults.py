"""Inject seeded faults into the replies of the virtual benches, and count the outcomes of the steps.

Usage: python scripts/bench_faults.py [FAULTS] [TRANSPORT...]

Each transport (by default socket, hislip and vxi11) gets FAULTS faults. The board has only the first.

A step must return correct or flagged data, or raise an error that names the instrument with the output off.
The next step must be correct again. The benches are noise-free, so a misaligned reply is always detected.
"""

import collections
import itertools
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from hwnoise.core.errors import InstrumentError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.transport.board_protocol import START
from hwnoise.virtual.benches import VirtualBench, connect_bench, serve
from hwnoise.virtual.server.loopback import TRANSPORTS, Endpoint
from hwnoise.virtual.server.session import Delivery

TIMEOUT = 0.1
MAX_STEP_SECONDS = 8.0
"""The time limit of a faulty step. The driver allows a silent board 2.5 s to boot on each connection."""
NOISE_FREE = {"d_a": 0, "d_m": 0, "d_floor": 0, "d_drift": 0, "bandwidth": None, "adc_range": (-1.2, 1.2)}
BENCHES = {
    "33500B, InfiniiVision": ("sim:optical", {}),
    "33500B, DS1000Z": ("sim:optical", {"meter": "rigol_ds1000z"}),
    "33500B, 34461A": ("sim:optical", {"meter": "keysight_34461a"}),
    "33500B, 34465A": ("sim:optical", {"meter": "keysight_34465a"}),
    "33500B, PM100D": ("sim:optical", {"meter": "thorlabs_pm100"}),
    "2450": ("sim:memristor", {}),
    "2400": ("sim:memristor", {"source": "keithley_2400"}),
    "board": ("sim:serial", {}),
}
TRANSFER_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sim:optical": lambda drive: np.sin(np.pi / 4 * (drive + 1)) ** 2 + 0.02,
    "sim:memristor": lambda drive: np.sinh(drive) / np.sinh(1) + 0.002,
    "sim:serial": lambda drive: np.tanh(1.2 * drive) + 0.005,
}
ADC_STEP = 0.012

type Fault = Callable[[bytes, Generator], Delivery]


def _split_reply(reply: bytes, rng: Generator) -> tuple[bytes, bytes]:
    offset = int(rng.integers(1, len(reply)))
    return reply[:offset], reply[offset:]


def delay_reply(reply: bytes, rng: Generator) -> Delivery:
    return [(TIMEOUT * rng.uniform(1.05, 2.5), reply)]


def drop_connection(reply: bytes, rng: Generator) -> Delivery:
    return [(0.0, _split_reply(reply, rng)[0]), (0.0, None)] if rng.random() < 0.5 else [(0.0, None)]


def split_at_line_feeds(reply: bytes, rng: Generator) -> Delivery:
    chunks = [chunk for chunk in re.split(b"(\n)", reply, maxsplit=5) if chunk]
    return [(0.001, chunk) for chunk in chunks]


def truncate_block(reply: bytes, rng: Generator) -> Delivery:
    missing_count = int(rng.choice([1, 1, 2, 3, 64]))
    if not reply.startswith(b"#"):
        # Remove the last field of a text line, or the last bytes of a binary frame.
        truncated = reply.rpartition(b",")[0] + b"\n" if reply.endswith(b"\n") else reply[:-missing_count]
        return [(0.0, truncated)]
    digit_count = int(reply[1:2])
    payload = reply[2 + digit_count : -1 - missing_count]
    matching_header = b"#%d%0*d" % (digit_count, digit_count, len(payload))
    header = matching_header if rng.random() < 0.5 else reply[: 2 + digit_count]
    return [(0.0, header + payload + b"\n")]


def interrupt_line(reply: bytes, rng: Generator) -> Delivery:
    first, rest = _split_reply(reply, rng)
    return [(0.0, first), (TIMEOUT * rng.choice([0.3, 1.5]), rest)][: rng.integers(1, 3)]


def prepend_boot_noise(reply: bytes, rng: Generator) -> Delivery:
    noise = b"\xf8" + rng.bytes(int(rng.integers(40))) + rng.choice([b"", b"\r\nready\r\n"])
    return [(0.0, noise + reply)]


def inject_overload(reply: bytes, rng: Generator) -> Delivery:
    if reply.startswith(START):  # A board sends no text, so corrupt one byte of its frame.
        first, rest = _split_reply(reply, rng)
        return [(0.0, first + bytes([rest[0] ^ 0x9E]) + rest[1:])]
    fields = reply.rstrip(b"\n").split(b",")
    fields[rng.integers(len(fields))] = rng.choice([b"+9.9E+37", b"-9.9E+37", b"+9.91E+37"])
    return [(0.0, b",".join(fields) + b"\n")]


def replace_instrument(reply: bytes, rng: Generator) -> Delivery:
    """Drop the connection. `run_trial` changes the identity that the address then reports."""
    return [(0.0, None)]


FAULTS: dict[str, Fault] = {
    "late reply": delay_reply,
    "dropped connection": drop_connection,
    "split at line feeds": split_at_line_feeds,
    "short block": truncate_block,
    "half a line": interrupt_line,
    "boot noise": prepend_boot_noise,
    "overload": inject_overload,
    "wrong instrument": replace_instrument,
}


def _run_step(device: Device, name: str, rng: Generator) -> str:
    drive = rng.uniform(-1, 1, (1, 6))
    readings = device.neurons.start(0, *drive.shape).step(drive)
    deviations = np.abs(readings.values - TRANSFER_CURVES[name](drive))[readings.flags == 0]
    if (deviations > ADC_STEP).any() or not np.isfinite(readings.values).all():
        return "WRONG VALUE"
    return "flagged" if readings.flags.any() else "right"


def _record_step_replies(device: Device, name: str, endpoint: Endpoint, rng: Generator) -> list[bytes]:
    """Assert that the bench has recovered from any earlier fault, and return the replies of one step."""
    original_deliver, replies = endpoint.schedule_reply, list[bytes]()
    assert _run_step(device, name, rng) == "right"
    endpoint.schedule_reply = lambda reply: replies.append(reply) or original_deliver(reply)
    assert _run_step(device, name, rng) == "right"
    endpoint.schedule_reply = original_deliver
    return replies


def _is_output_still_on(bench: VirtualBench) -> bool:
    source, deadline = bench.endpoints["source"].instrument, time.monotonic() + 1
    while source.on if hasattr(source, "on") else source["output", 1]:
        if time.monotonic() > deadline:
            return True
        time.sleep(0.01)
    return False


def run_trial(device: Device, bench: VirtualBench, name: str, fault: Fault, rng: Generator) -> str:
    """Apply `fault` to one reply of one step, and return the outcome of the step."""
    role = str(rng.choice(list(bench.endpoints)))
    endpoint = bench.endpoints[role]
    replies = _record_step_replies(device, name, endpoint, rng)
    # Half of the faults target the long reply that contains the readings.
    max_length = max(map(len, replies))
    target_index = None if rng.random() < 0.5 else int(rng.integers(len(replies)))
    original_deliver, identity = endpoint.schedule_reply, endpoint.instrument.identity
    reply_index, is_injected = -1, False

    def deliver_with_fault(reply: bytes) -> Delivery:
        nonlocal reply_index, is_injected
        reply_index += 1
        is_target = len(reply) >= max_length * 0.9 if target_index is None else reply_index == target_index
        if is_injected or not is_target or (fault is inject_overload and reply.startswith(b"#")):
            return original_deliver(reply)
        is_injected = True
        if fault is replace_instrument:
            endpoint.instrument.identity = "ACME,Toaster 9,1,1.0"
        return fault(reply, rng)

    driver = device.neurons.station.instruments[role]
    original_timeout, driver.timeout = driver.timeout, TIMEOUT
    endpoint.schedule_reply, start_time = deliver_with_fault, time.monotonic()
    try:
        outcome = _run_step(device, name, rng)
    except InstrumentError as error:
        outcome = "clear error" if bench.file[role]["address"] in str(error) else "UNNAMED ERROR"
        # The driver sends no command to an unexpected instrument, so it cannot switch that source off.
        if not (fault is replace_instrument and role == "source") and _is_output_still_on(bench):
            outcome = "OUTPUT LEFT ON"
    finally:
        endpoint.schedule_reply, endpoint.instrument.identity = original_deliver, identity
        driver.timeout = original_timeout
    if not is_injected:
        return run_trial(device, bench, name, fault, rng)
    return "TOO SLOW" if time.monotonic() - start_time > MAX_STEP_SECONDS else outcome


def run_trials(
    label: str, trial_count: int, seed: int, transport: str = "socket"
) -> Iterator[tuple[str, str]]:
    """Yield the fault name and the outcome of each trial on `BENCHES[label]`."""
    (name, settings), keys, rng = BENCHES[label], KeySource(seed), np.random.default_rng(seed)
    settings = NOISE_FREE | settings | {"transport": transport}
    with serve(name, keys, settings) as bench, connect_bench(name, bench, keys) as device:
        for fault_name, fault in itertools.islice(itertools.cycle(FAULTS.items()), trial_count):
            yield fault_name, run_trial(device, bench, name, fault, rng)
        _record_step_replies(device, name, bench.endpoints["source"], rng)


def run_study(fault_count: int, transport: str) -> bool:
    """Print the outcomes on one transport, and return whether any is a failure."""
    outcomes = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    labels = [label for label in BENCHES if transport == "socket" or label != "board"]
    for seed, label in enumerate(labels):
        for fault, outcome in run_trials(label, math.ceil(fault_count / len(labels)), seed, transport):
            outcomes[fault][outcome] += 1
    total = sum(outcomes.values(), collections.Counter())
    columns = ["right", "flagged", "clear error"]
    failures = [outcome for outcome in total if outcome not in columns]
    print(f"\n{transport}:\n")
    print("| Fault | Correct data | Flagged data | Clear error | Other outcome |\n|---|---|---|---|---|")
    for fault, counts in {**outcomes, "all": total}.items():
        cells = [*(counts[column] for column in columns), sum(counts[failure] for failure in failures)]
        print(f"| {fault} | {' | '.join(map(str, cells))} |")
    for failure in failures:
        print(f"{failure}: {total[failure]}")
    return bool(failures)


def main(fault_count: str = "1000", *transports: str) -> int:
    logging.getLogger("hwnoise").setLevel(logging.CRITICAL)
    return sum(run_study(int(fault_count), transport) for transport in transports or TRANSPORTS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
