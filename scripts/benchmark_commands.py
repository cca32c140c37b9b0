"""Time and peak memory of each feature, through Python and the command line, at a size n and at 10 n.

    python scripts/benchmark_commands.py [--cpu] [--no-commands] [NAME ...]

With names, only the cases whose name contains one run. The `reproduce` cases run only if they are named.
Python's times are those of a warm session, and a command's include its start-up. The peak memory is the
command's at 10 n, or that of the Python session if there is no command. The script needs Linux.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from benchmark_inputs import WRITERS

import hwnoise as hw


class Case(NamedTuple):
    name: str
    size: int | None
    """n. Without it, the case runs at one size."""
    size_unit: str
    function: Callable[[Any], Any] | None
    command: str | None
    """{n} is the size. A word that is in `WRITERS` is an input file, which `function` may also read."""


def open_device(name: str, **settings: Any) -> Any:
    return hw.open_device(name, seed=1, **settings)


def run_on(name: str, experiment: str, *arguments: Any, device: dict | None = None, **settings: Any) -> Any:
    with open_device(name, **device or {}) as opened_device:
        return getattr(hw, experiment)(opened_device, *arguments, **settings)


def run_lenet(name: str, experiment: str, limit: int, **settings: Any) -> Any:
    digits, labels = (array[:: 2000 // limit] for array in hw.load_images(None))
    return run_on(name, experiment, hw.bundled_lenet(), hw.black_on_white(digits), labels, **settings)


def multiply_matrix(row_count: int, **settings: Any) -> None:
    random = np.random.default_rng(0)
    matrix = hw.program_matrix(open_device("rram", **settings), random.normal(size=(row_count, 301)))
    matrix.multiply_inputs(random.normal(size=(500, 301)))


def run_module(experiment: str, batch_count: int) -> Any:
    import torch

    from hwnoise.pytorch import convert_to_analog, train_in_situ

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(197, 83), torch.nn.GELU(), torch.nn.Linear(83, 11))
    inputs, labels = torch.randn(batch_count, 48, 197), torch.randint(11, (batch_count, 48))
    batches, loss_function = list(zip(inputs, labels, strict=True)), torch.nn.CrossEntropyLoss()
    if experiment == "train_in_situ":
        return train_in_situ(module, open_device("rram"), batches, loss_function, adc_bits=8)
    if experiment != "convert_to_analog":
        return run_on("pcm", experiment, module, inputs.flatten(0, 1), labels.flatten())
    analog_module = convert_to_analog(module, open_device("pcm"), adc_bits=8)
    optimizer = torch.optim.Adam(analog_module.parameters())
    for batch, targets in batches:
        optimizer.zero_grad()
        loss_function(analog_module(batch), targets).backward()
        optimizer.step()
    return None


_WIRES = {"line_resistance": 2.5, "max_conductance": 1e-4, "tile_inputs": 72, "tile_outputs": 56}
_WIRE_OPTIONS = " ".join(f"--set {name}={value}" for name, value in _WIRES.items())

# fmt: off
CASES = [
    Case("help", None, "", None, "--help"),
    Case("calibrate, small CSV", 5_003, "rows", lambda n: hw.calibrate_file("readings.csv"),
         "calibrate readings.csv"),
    Case("calibrate, large CSV", 300_007, "rows", lambda n: hw.calibrate_file("readings.csv"),
         "calibrate readings.csv"),
    Case("calibrate, frame stack", 989, "channels", lambda n: hw.calibrate_file("frames.npz"),
         "calibrate frames.npz"),
    Case("calibrate, sim:optical", None, "", lambda n: run_on("sim:optical", "calibrate"),
         "calibrate --device sim:optical"),
    Case("calibrate, sim:camera", 11, "x 10 channels",
         lambda n: run_on("sim:camera", "calibrate", device={"rows": 10, "columns": n}),
         "calibrate --device sim:camera --set rows=10 --set columns={n}"),
    Case("calibrate, sim:delay_loop", 13, "nodes",
         lambda n: run_on("sim:delay_loop", "calibrate", device={"node_count": n}),
         "calibrate --device sim:delay_loop --set node_count={n}"),
    Case("calibrate, sim:crossbar", 1, "x 2 cells",
         lambda n: run_on("sim:crossbar", "calibrate", device={"shape": (n, 2)}, programmings=8),
         None),
    Case("calibrate, mzi_mesh", 13, "x 32 cells",
         lambda n: run_on("mzi_mesh", "calibrate", device={"tile_outputs": n, "tile_inputs": 32}),
         "calibrate --device mzi_mesh --set tile_outputs={n} --set tile_inputs=32"),
    Case("characterise, sim:crossbar", 30, "pulses",
         lambda n: run_on("sim:crossbar", "characterise_cells", pulses=n),
         "characterise --device sim:crossbar --pulses {n}"),
    Case("characterise-files", 11, "ramps",
         lambda n: hw.characterise_files(potentiation="potentiation.csv", depression="depression.csv"),
         "characterise-files --potentiation potentiation.csv --depression depression.csv"),
    Case("calibrate-multiplier", 2_003, "vectors",
         lambda n: hw.calibrate_multiplier(**hw.read_arrays("products.npz")),
         "calibrate-multiplier products.npz --input inputs --output outputs --weights weights"),
    Case("calibrate-recording", 1_501, "steps",
         lambda n: hw.calibrate_recording(hw.load_recording("recording.npz")),
         "calibrate-recording recording.npz"),
    Case("analyze, long", 3_001, "steps", lambda n: hw.analyze_recording(hw.load_recording("recording.npz")),
         "analyze recording.npz --no-report"),
    Case("analyze, wide", 37, "nodes", lambda n: hw.analyze_recording(hw.load_recording("nodes.npz")),
         "analyze nodes.npz --no-report"),
    Case("record, twin", 10_007, "steps",
         lambda n: run_on("twin.toml", "record_states", hw.read_table("inputs.csv")),
         "record inputs.csv --device twin.toml --out out.h5"),
    Case("record, sim:electrodes", 503, "steps",
         lambda n: run_on("sim:electrodes", "record_states", hw.read_table("inputs.csv")),
         "record inputs.csv --device sim:electrodes --out out.h5"),
    Case("esn noise", 2_003, "repeats",
         lambda n: run_on("optical", "esn_noise_study", matrix="random", neurons=143, repeats=n),
         "esn noise --device optical --matrix random --neurons 143 --repeats {n}"),
    Case("esn task, delay loop", 47, "nodes",
         lambda n: run_on("delay_loop", "esn_task", "narma10", device={"node_count": n, "d_a": 1e-6}),
         "esn task narma10 --device delay_loop --set node_count={n} --set d_a=1e-6"),
    Case("esn budget", 23, "neurons", lambda n: run_on("optical", "noise_budget", "narma10", neurons=n),
         "esn budget narma10 --device optical --neurons {n}"),
    Case("esn generate", 17, "neurons", lambda n: run_on("tanh", "generate_series", "lorenz", neurons=n),
         "esn generate lorenz --device tanh --neurons {n}"),
    Case("esn classify", 31, "sequences",
         lambda n: run_on("optical", "classify_sequences", *hw.load_sequences("sequences.csv")),
         "esn classify sequences.csv --device optical"),
    Case("program_matrix, line resistance", 101, "outputs", lambda n: multiply_matrix(n, **_WIRES), None),
    Case("program_matrix, slices", 401, "outputs",
         lambda n: multiply_matrix(n, weight_bits=8, weight_slices=4), None),
    Case("program_matrix, write-verify", 401, "outputs",
         lambda n: multiply_matrix(n, verify_tolerance=0.02), None),
    Case("analog, line resistance", 1, "trials",
         lambda n: run_lenet("rram", "analog_inference", 200, trials=n, times=[0], device=_WIRES),
         f"analog --device rram {_WIRE_OPTIONS} --limit 200 --times 0 --trials {{n}}"),
    Case("weights", 200, "images", lambda n: run_lenet("gaussian", "weight_sweep", n, trials=1),
         "weights --device gaussian --trials 1 --limit {n}"),
    Case("budget", 100, "images", lambda n: run_lenet("pcm", "inference_budget", n, adc_bits=6),
         "budget --device pcm --adc-bits 6 --limit {n}"),
    Case("digital", 100, "images", lambda n: run_lenet("gaussian", "select_digital_layers", n),
         "digital --device gaussian --limit {n}"),
    Case("report", 10_000, "steps", None, "report steps.h5 --out out.html"),
    Case("demo", None, "", None, "demo --out out"),
    Case("reproduce esn", None, "", None, "reproduce esn --out out"),
    Case("reproduce lenet", None, "", None, "reproduce lenet --out out"),
    *(Case(f"PyTorch, {name}", size, "batches", lambda n, name=name: run_module(name, n), None)
      for name, size in [("weight_sweep", 5), ("analog_inference", 20), ("convert_to_analog", 50),
                         ("train_in_situ", 50)]),
]
# fmt: on


def write_input_files(case: Case, size: int | None, directory: str) -> None:
    os.chdir(directory)
    for word in WRITERS.keys() & (case.command or "").split():
        WRITERS[word](Path(word), size)


def measure_function(case_index: int, size: int | None, directory: str, is_cpu: bool) -> tuple[float, float]:
    """Write the input files, and return the seconds and the peak MB of the case's function, if it has one."""
    case, clock = CASES[case_index], time.process_time if is_cpu else time.perf_counter
    write_input_files(case, size, directory)
    times = []
    # The first call at the size n loads libraries and kernels.
    for _ in range(2 if size == case.size else 1):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak memory
        start_time = clock()
        if case.function and hasattr(result := case.function(size), "summary"):
            result.summary()  # A result computes its estimates on demand.
        times.append(clock() - start_time)
    peak_kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return times[-1], int(peak_kilobytes) / 1024


def measure_command(arguments: str, directory: str, is_cpu: bool) -> tuple[float, float]:
    """Return the seconds and the peak MB of `hwnoise ARGUMENTS`."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "hwnoise", *arguments.split()]
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"hwnoise {arguments} failed: {stderr.read().decode()}")
    seconds = usage.ru_utime + usage.ru_stime if is_cpu else time.perf_counter() - start_time
    return seconds, usage.ru_maxrss / 1024


def measure_case(case: Case, session: ProcessPoolExecutor, is_cpu: bool, has_commands: bool) -> list[str]:
    """Return the table cells of `case`: two times in Python, two of the command, and the peak memory."""
    cells = [""] * 4
    for index, size in enumerate([case.size, 10 * case.size] if case.size else [None]):
        with tempfile.TemporaryDirectory() as directory:
            future = session.submit(measure_function, CASES.index(case), size, directory, is_cpu)
            seconds, megabytes = future.result()
            cells[index] = f"{seconds:.2f}" if case.function else ""
            if case.command and has_commands:
                seconds, megabytes = measure_command(case.command.format(n=size), directory, is_cpu)
                cells[2 + index] = f"{seconds:.2f}"
    return [*cells, f"{megabytes:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--cpu", action="store_true", help="Print CPU time instead of wall time.")
    parser.add_argument("--no-commands", action="store_true", help="Time only the Python functions.")
    options = parser.parse_args()
    print("| Case | n | Python, s | At 10 n | Command, s | At 10 n | Peak MB |\n" + "|---" * 7 + "|")
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Without cached bytecode, every command would spend seconds in compiling its libraries.
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(tempfile.gettempdir(), "hwnoise-bytecode"))
    # Python runs in a child, because a command's peak memory would include that of a large parent.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as session:
        for case in CASES:
            is_named = any(name in case.name for name in options.names)
            if is_named or not (options.names or case.name.startswith("reproduce")):
                cells = measure_case(case, session, options.cpu, not options.no_commands)
                size = f"{case.size:,} {case.size_unit}" if case.size else ""
                print(f"| {case.name} | {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
