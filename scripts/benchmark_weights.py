"""Benchmark the weight sweep, a clean pass and analog inference against ONNX Runtime and aihwkit.

    python scripts/benchmark_weights.py [--data MNIST_DIRECTORY] [--models FILE.onnx ...] [CASE ...]

Needs torch, aihwkit, safetensors and huggingface_hub. Every point of a peer's loop costs the same, so a long
loop is timed on evenly spaced points and scaled up; its row says so. The script stops if a result disagrees
with the peer's.
"""

import argparse
import functools
import math
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from numpy.typing import ArrayLike
from timing import Job, measure_best_times
from weights_peers import PERIPHERY, Aihwkit, OnnxSession, build_resnet18, run_runtime_sweep, set_batch_size

import hwnoise as hw
from hwnoise.experiments.weights.analog import DEFAULT_TIMES
from hwnoise.experiments.weights.sweep_options import ESSAY_FACTORS
from hwnoise.inference.engines import analog_products

CASES = ("lenet", "analog", "photonic", "resnet", "others")
PEAK_MEMORY_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def check_agreement(actual: ArrayLike, expected: ArrayLike, tolerance: float) -> str:
    """Return the table's entry for two sets of accuracies, or exit if they differ by over `tolerance`."""
    difference = np.abs(np.subtract(actual, expected)).max()
    if not difference <= tolerance:
        sys.exit(f"The accuracies {actual} differ from the peer's {expected} by more than {tolerance:g}.")
    return f"{difference:.4f}"


def benchmark_scaled(
    case: str,
    hwnoise_job: Job,
    peers: Mapping[str, Job],
    agreement: str,
    fraction: float = 1,
    rounds: int = 1,
) -> None:
    """Print a benchmark row against peers that do only this `fraction` of the work."""
    times = measure_best_times({"hwnoise": hwnoise_job, **peers}, rounds)
    hwnoise_time = times.pop("hwnoise")
    ratio = min(times.values()) / fraction / hwnoise_time
    peer_times = ", ".join(f"{name}: {seconds / fraction * 1e3:,.0f}" for name, seconds in times.items())
    peer_times += f" (scaled from {fraction:.0%} of the points)" if fraction < 1 else ""
    print(f"| {case} | {hwnoise_time * 1e3:,.1f} | {peer_times} | {ratio:.1f}x | {agreement} |", flush=True)


def measure_runtime_accuracy(
    model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray, batch_size: int
) -> float:
    return float(
        np.mean(OnnxSession(set_batch_size(model, batch_size), batch_size).classify(images) == labels)
    )


def benchmark_sweep(
    name: str,
    model: onnx.ModelProto,
    images: np.ndarray,
    labels: np.ndarray,
    factors: Sequence[float],
    *,
    batch_size: int,
    layer_step: int = 1,
    factor_step: int = 1,
    rounds: int = 2,
    hwnoise_job: Job | None = None,
) -> None:
    def run_sweep() -> hw.WeightSweep:
        device = hw.open_device("gaussian", seed=1)
        return hw.weight_sweep(device, model, images, labels, factors=factors, trials=1)

    layers, sweep = hw.list_layers(batched := set_batch_size(model, batch_size)), run_sweep()
    subset = layers[layer_step // 2 :: layer_step], factors[::factor_step]
    # ONNX Runtime scores the same weights at one factor for each timed layer. Rounding may reverse a tie.
    indices = range(layer_step // 2, len(layers), layer_step)
    points = list(
        zip(indices, np.linspace(0, len(factors) - 1, len(indices), dtype=int)[::-1].tolist(), strict=True)
    )
    variants = (sweep.perturbed_model(*point, 0) for point in points)
    expected = [measure_runtime_accuracy(variant, images, labels, batch_size) for variant in variants]
    agreement = check_agreement([sweep.accuracy[*point, 0] for point in points], expected, 6e-4)
    loop = functools.partial(run_runtime_sweep, batched, images, labels, *subset, batch_size)
    peers = {"ONNX Runtime, a session per point": lambda: loop(False), "weights fed": lambda: loop(True)}
    point_count = len(layers) * len(factors)
    case, fraction = (
        f"{name}, {point_count} points, {len(images):,} images",
        math.prod(map(len, subset)) / point_count,
    )
    benchmark_scaled(case, hwnoise_job or run_sweep, peers, agreement, fraction, rounds)


def benchmark_lenet(model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray, data: str) -> None:
    peers = {"ONNX Runtime": OnnxSession(model, 64), "with intra-op threads": OnnxSession(model, 250, True)}
    passes = {name: functools.partial(runtime.classify, images) for name, runtime in peers.items()}
    classify = functools.partial(hw.classify, model, images)
    agreement = check_agreement(np.mean(classify() == passes["ONNX Runtime"]()), 1, 2e-4)
    benchmark_scaled(f"LeNet, one pass, {len(images):,} images", classify, passes, agreement, rounds=3)
    benchmark = functools.partial(benchmark_sweep, model=model, batch_size=64, rounds=1)
    benchmark_full = functools.partial(
        benchmark, images=images, labels=labels, factors=ESSAY_FACTORS, factor_step=50
    )
    benchmark_full("LeNet sweep")
    command = [sys.executable, "-m", "hwnoise", "weights", "--device=gaussian", "--trials=1", "--data", data]
    run_command = functools.partial(subprocess.run, command, check=True, capture_output=True)
    benchmark_full("The same by the command line", hwnoise_job=run_command)
    factors = np.geomspace(0.05, 20, 37).tolist()
    benchmark(
        "LeNet sweep, log-spaced", images=images[:3333], labels=labels[:3333], factors=factors, factor_step=37
    )
    benchmark("Small LeNet sweep", images=images[:100], labels=labels[:100], factors=[0.5, 1, 2], rounds=3)


def benchmark_analog(model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray) -> None:
    def run_analog_inference() -> hw.AnalogInference:
        return hw.analog_inference(
            hw.open_device("pcm", seed=1), model, images, labels, trials=2, **PERIPHERY
        )

    # The peer is programmed beforehand, and does no clean pass.
    read = functools.partial(Aihwkit.classify, Aihwkit(model).program_network(), images, 3600.0)
    # The programmings are independent, so the accuracies agree only statistically.
    accuracy = run_analog_inference().accuracy[DEFAULT_TIMES.index(3600.0)].mean()
    agreement = check_agreement(accuracy, np.mean(read() == labels), 0.005)
    peers = {"aihwkit, a thread per batch": read, "on PyTorch's threads": lambda: read(64, use_intra_op=True)}
    case = f"LeNet on PCM with converters, {len(DEFAULT_TIMES)} times, 2 trials, {len(images):,} images"
    benchmark_scaled(case, run_analog_inference, peers, agreement, 1 / (2 * len(DEFAULT_TIMES)))


def benchmark_photonic(model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray) -> None:
    """Compare the fused kernel with the NumPy path that any crossbar takes. Both include the programming."""
    for preset, photon_count in (("mzi_mesh", 1e3), ("microring", 1e6)):

        def run_fused(preset: str = preset, photon_count: float = photon_count) -> float:
            device = hw.open_device(preset, seed=1, photons_per_multiplication=photon_count)
            return float(
                hw.analog_inference(device, model, images, labels, trials=1, times=[0]).accuracy.item()
            )

        run_generic = mock.patch.object(analog_products, "is_optical", mock.Mock(return_value=False))(
            run_fused
        )
        case, agreement = (
            f"LeNet on {preset} with detector noise, {len(images):,} images",
            check_agreement(run_fused(), run_generic(), 0.01),
        )
        benchmark_scaled(case, run_fused, {"NumPy path": run_generic}, agreement)


def benchmark_resnet() -> None:
    model = build_resnet18()
    images = np.random.default_rng(0).standard_normal((16, 3, 224, 224), np.float32)
    labels = OnnxSession(model, 4).classify(images)
    check_agreement(np.mean(hw.classify(model, images) == labels), 1, 0)
    benchmark_sweep(
        "ResNet-18 sweep", model, images, labels, [0.2, 1.0], batch_size=4, layer_step=7, rounds=1
    )
    if sys.platform != "win32":
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(model, path := Path(directory) / "resnet18.onnx")
            np.savez(data := Path(directory) / "images.npz", images=images, labels=labels)
            command = ["-m", "hwnoise", "weights", path, f"--data={data}", "--device=gaussian", "--factors=1"]
            measured = [sys.executable, "-c", PEAK_MEMORY_PROGRAM, sys.executable, *command, "--trials=1"]
            peak = int(subprocess.run(measured, check=True, capture_output=True).stdout) / 1e9
        print(f"| ResNet-18 sweep, peak memory | {peak:.2f} GB | | | |")


def benchmark_other_models(lenet: onnx.ModelProto, paths: list[Path], digits: np.ndarray) -> None:
    """Benchmark models that the kernels were not tuned for, with their predictions as the labels."""
    tanh_lenet = onnx.ModelProto()
    tanh_lenet.CopyFrom(lenet)
    for node in tanh_lenet.graph.node:
        node.op_type = {"Relu": "Tanh", "MaxPool": "AveragePool"}.get(node.op_type, node.op_type)
    models = {"LeNet with tanh and averages": tanh_lenet} | {path.name: onnx.load(path) for path in paths}
    for name, model in models.items():
        images = hw.prepare_images(model, digits[:2000])
        benchmark_sweep(name, model, images, hw.classify(model, images), [0.5, 1, 2, 4, 8], batch_size=50)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--data", default="mnist", help="the MNIST test set; downloaded by default")
    parser.add_argument("--models", nargs="*", type=Path, default=[], help="further MNIST classifiers")
    arguments = parser.parse_args()
    digits, labels = hw.load_images(arguments.data)
    model, images = onnx.load(hw.bundled_lenet()), hw.black_on_white(digits)
    cases = {
        "lenet": lambda: benchmark_lenet(model, images, labels, arguments.data),
        "analog": lambda: benchmark_analog(model, images, labels),
        "photonic": lambda: benchmark_photonic(model, images[:1000], labels[:1000]),
        "resnet": benchmark_resnet,
        "others": lambda: benchmark_other_models(model, arguments.models, digits),
    }
    print("| Case | hwnoise, ms | Peers, ms | Ratio | Difference in accuracy |\n|---|---|---|---|---|")
    for name in arguments.cases or CASES:
        cases[name]()


if __name__ == "__main__":
    main()
