"""Compiles the sketch for the Uno, and runs that binary on a simulated Uno against the driver."""

import os
import shutil
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from hwnoise.core.settings import read_toml
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.builder import open_bench
from hwnoise.drivers.transport import board_protocol as protocol
from hwnoise.virtual.benches import serve

ARDUINO = Path("/usr/share/arduino/hardware/arduino/avr")
CORE = ARDUINO / "cores/arduino"


def skip_unless_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run_command(*command):
    process = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def firmware(repository, tmp_path_factory):
    if not (shutil.which("avr-g++") and CORE.is_dir()):
        skip_unless_ci("needs Debian's gcc-avr, avr-libc and arduino-core-avr")
    directory = tmp_path_factory.mktemp("firmware")
    spi = ARDUINO / "libraries/SPI/src"
    flags = ["-mmcu=atmega328p", "-DF_CPU=16000000L", "-Os", "-ffunction-sections", "-fdata-sections"]
    flags += [word for path in (CORE, spi, ARDUINO / "variants/standard") for word in ("-I", path)]
    cxx = ["avr-g++", *flags, "-std=gnu++11", "-fno-exceptions", "-fno-threadsafe-statics"]
    sketch = repository / "drivers/hwnoise_board/hwnoise_board.ino"
    warning_flags = ["-Wall", "-Wextra", "-Werror"]
    run_command(
        *cxx, *warning_flags, "-include", "Arduino.h", "-xc++", "-c", sketch, "-o", directory / "sketch.o"
    )
    for name in ("wiring", "wiring_analog", "wiring_digital", "hooks"):
        run_command("avr-gcc", *flags, "-c", CORE / f"{name}.c", "-o", directory / f"{name}.o")
    core = [CORE / f"{name}.cpp" for name in ("main", "HardwareSerial", "HardwareSerial0", "Print", "abi")]
    run_command(
        *cxx,
        *core,
        spi / "SPI.cpp",
        *directory.glob("*.o"),
        "-Wl,--gc-sections",
        "-o",
        directory / "sketch.elf",
    )
    return directory / "sketch.elf"


@pytest.fixture(scope="module")
def simulator(firmware):
    if not (shutil.which("cc") and Path("/usr/include/simavr").is_dir()):
        skip_unless_ci("needs Debian's gcc, libsimavr-dev and libelf-dev")
    program = firmware.with_name("uno")
    run_command("cc", "-O1", Path(__file__).with_name("simulated_uno.c"), "-lsimavr", "-lelf", "-o", program)
    return [program, firmware]


@pytest.fixture
def uno(simulator):
    """The loopback address of a simulated Uno, which exits when its only client disconnects."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)

        def run_simulator():
            with listener.accept()[0] as client:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                subprocess.run(simulator, stdin=client, stdout=client, stderr=subprocess.DEVNULL, timeout=120)

        thread = threading.Thread(target=run_simulator)
        thread.start()
        yield listener.getsockname()
        thread.join()


def test_sketch_fits_an_uno_with_free_memory_for_the_stack(firmware):
    text, data, bss = map(int, run_command("avr-size", firmware).splitlines()[1].split()[:3])
    assert text + data < 32_256
    assert data + bss < 1500


def test_driver_runs_the_compiled_sketch(uno, repository):
    file = read_toml(repository / "drivers/board.toml")
    file["source"] |= {"address": "socket://{}:{}".format(*uno), "timeout": 20}
    file["limits"]["ramp_wait"] = 0
    drive = np.random.default_rng(0).uniform(-1, 1, (2, 150))
    with open_bench("uno", file, KeySource(0), {"dark_wait": 0}) as device:
        assert device.details["instruments"]["source"] == "hwnoise,board,uno,1"
        np.testing.assert_allclose(device.neurons.respond(drive), -drive, atol=0.004)
        np.testing.assert_allclose(device.neurons.read_dark(0, 5).values, (0.1 - 2.5) / 2, atol=0.004)


def test_sketch_and_virtual_board_reject_the_same_requests_and_skip_noise(uno):
    slot = struct.pack("<I", 500)
    requests = [
        (b"Z", b""),
        (protocol.LEVEL, struct.pack("<H", 4096)),
        (protocol.LEVEL, b"\1"),
        (protocol.OUTPUT, b"\2"),
        (protocol.SWEEP, slot + struct.pack("<2H", 1, 2)),
        (protocol.OUTPUT, b"\1"),
        (protocol.SWEEP, slot + struct.pack("<2H", 1, 4096)),
        (protocol.SWEEP, struct.pack("<IH", 249, 1)),
        (protocol.READ, slot + struct.pack("<H", 257)),
        (protocol.LEVEL, struct.pack("<H", 0xA5)),
        (protocol.PROTECT, bytes(10)),
        (protocol.PROTECT, struct.pack("<6H", 100, 200, 99, 10, 0, 60_000)),
        (protocol.PROTECT, struct.pack("<6H", 100, 200, 150, 10, 0, 0)),
        (protocol.PROTECT, struct.pack("<6H", 100, 200, 150, 10, 0, 60_000)),
        (protocol.LEVEL, struct.pack("<H", 201)),
        (protocol.SWEEP, slot + struct.pack("<2H", 100, 99)),
        (protocol.STATUS, b""),
    ]
    frames = [
        protocol.encode_frame(protocol.Frame(sequence, *request)) for sequence, request in enumerate(requests)
    ]
    with serve("sim:serial", KeySource(0), {}) as bench:
        expected = [bench.endpoints["source"].instrument.receive_bytes(frame)[0] for frame in frames]
    assert [protocol.find_frame(reply)[0].code for reply in expected].count(protocol.REJECTED) == 13

    with socket.create_connection(uno) as client, client.makefile("rb") as replies:
        client.settimeout(0.2)
        probe_request = protocol.encode_frame(protocol.Frame(99, protocol.OUTPUT, b"\0"))
        client.sendall(b"\0\xffnoise" + probe_request[:-1] + b"\0" + frames[6][:9])
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            time.sleep(0.3)
            client.sendall(probe_request)
            try:
                client.recv(1, socket.MSG_PEEK)
                break
            except TimeoutError:
                continue
        client.settimeout(20)
        probe_reply = protocol.encode_frame(protocol.Frame(99, protocol.OUTPUT, b""))
        assert replies.read(len(probe_reply)) == probe_reply
        for frame, reply in zip(frames, expected, strict=True):
            client.sendall(frame)
            while (head := replies.read(len(probe_reply))) == probe_reply:
                pass
            assert head + replies.read(len(reply) - len(head)) == reply


@pytest.mark.parametrize("level", [0, 4095])
def test_sketch_watchdog_ramps_to_zero_and_switches_off(uno, repository, level):
    file = read_toml(repository / "drivers/board.toml")
    file["source"] |= {"address": "socket://{}:{}".format(*uno), "timeout": 20}
    with open_bench("uno", file, KeySource(0), {}) as device:
        board = device.neurons.station.source
        board._send_request(protocol.LEVEL, struct.pack("<H", level))
        board._send_request(protocol.OUTPUT, b"\1")
        assert board.is_on()
        board._send_request(protocol.PROTECT, struct.pack("<6H", 0, 4095, 2000, 300, 1, 50), 12)
        for idle_time in (0.3, 1, 3, 10, 30):  # a loaded machine slows the simulated clock
            time.sleep(idle_time)
            if not board.is_on():
                break
        assert board._query_status()[:2] == (False, 2000)
        assert board.read_samples(1).values[0] == pytest.approx(0.1, abs=0.01)  # pin 7 is low
