"""The time that converted modules add to PyTorch, against aihwkit and aihwkit-lightning, and their memory.

All three get the same effects: 8-bit DACs scaled to each input vector, 8-bit ADCs with a bound of 12, and in
training also Gaussian weight noise of 5% of the largest weight and an output noise of 0.04. The rows "weight
noise" have that noise alone. aihwkit-lightning draws no noise in evaluation, so inference has none.
"""

import argparse
import copy
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import psutil
import torch
from timing import measure_best_times
from torch import nn
from torch.nn import functional

import hwnoise as hw
from hwnoise.pytorch import convert_to_analog

BITS, ADC_BOUND, WEIGHT_SIGMA, OUTPUT_NOISE = 8, 12.0, 0.05, 0.04
CONVERTERS = {"dac_bits": BITS, "adc_bits": BITS, "adc_bound": ADC_BOUND, "bound_management": False}


def build_cnn() -> nn.Module:
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))


class EncoderBlock(nn.Module):
    """Made of `nn.Linear`, because the peers do not convert the projections of `nn.MultiheadAttention`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.projections = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        heads = (
            self.projections(self.attention_norm(tokens)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        )
        tokens = tokens + self.output(
            functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )
        return tokens + self.mlp(tokens)


def build_transformer(width: int = 256, depth: int = 2) -> nn.Module:
    return nn.Sequential(*(EncoderBlock(width) for _ in range(depth)))


def convert_with_hwnoise(model: nn.Module, has_converters: bool, has_noise: bool) -> nn.Module:
    # An offset cell's range is two full-scale weights. A pair is used with converters, as in the peers.
    settings = (
        {"d_write_a": WEIGHT_SIGMA**2}
        if has_converters
        else {"mapping": "offset", "d_write_a": WEIGHT_SIGMA**2 / 4}
    )
    device = hw.open_device("generic", seed=1, **settings)
    options = CONVERTERS | {"output_noise": OUTPUT_NOISE * has_noise} if has_converters else {}
    return convert_to_analog(model, device, **options)


def convert_with_aihwkit(model: nn.Module, has_converters: bool, has_noise: bool) -> nn.Module:
    from aihwkit.nn.conversion import convert_to_analog
    from aihwkit.simulator.configs import TorchInferenceRPUConfig
    from aihwkit.simulator.parameters.enums import BoundManagementType, WeightModifierType

    config = TorchInferenceRPUConfig()
    config.mapping.weight_scaling_omega, config.mapping.max_input_size, config.mapping.max_output_size = (
        1.0,
        0,
        0,
    )
    config.modifier.type, config.modifier.std_dev = WeightModifierType.ADD_NORMAL, WEIGHT_SIGMA
    forward = config.forward
    forward.is_perfect, forward.bound_management = not has_converters, BoundManagementType.NONE
    forward.inp_res = forward.out_res = 1 / (2**BITS - 2)
    forward.out_bound, forward.out_noise = ADC_BOUND, OUTPUT_NOISE * has_noise
    return convert_to_analog(model, config)


def convert_with_lightning(model: nn.Module, has_converters: bool, has_noise: bool) -> nn.Module:
    from aihwkit_lightning.nn.conversion import convert_to_analog
    from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig, WeightNoiseInjectionType

    config = TorchInferenceRPUConfig()
    config.modifier.noise_type, config.modifier.std_dev = WeightNoiseInjectionType.ADD_NORMAL, WEIGHT_SIGMA
    config.pre_post.input_range.enable = config.pre_post.input_range.dynamic = has_converters
    if has_converters:
        config.forward.inp_res = config.forward.out_res = 2**BITS - 2
        config.forward.out_bound, config.forward.out_noise = ADC_BOUND, OUTPUT_NOISE * has_noise
    return convert_to_analog(copy.deepcopy(model), config)


LIBRARIES = {
    "hwnoise": convert_with_hwnoise,
    "aihwkit": convert_with_aihwkit,
    "lightning": convert_with_lightning,
}


def build_job(model: nn.Module, inputs: torch.Tensor, is_training: bool) -> Callable[[], object]:
    """Every library gets the same plain optimiser, so the peers' weight clipping is not counted."""
    optimizer = torch.optim.SGD(model.train(is_training).parameters(), 1e-5)

    def run_step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return run_step if is_training else torch.no_grad()(lambda: model(inputs))


def compare_added_times(rounds: int) -> None:
    print(
        "| Case | PyTorch, ms | Added by hwnoise, ms | Added by peers, ms | Fraction | Target |\n"
        + "|---" * 6
        + "|"
    )
    models = {
        "CNN": (build_cnn(), torch.randn(32, 3, 32, 32)),
        "transformer": (build_transformer(), torch.randn(8, 128, 256)),
    }
    cases = {
        "inference": (True, False),
        "training step": (True, True),
        "training step, weight noise": (False, True),
    }
    for name, (model, inputs) in models.items():
        for case, (has_converters, is_training) in cases.items():
            variants = {
                library: convert(model, has_converters, is_training) for library, convert in LIBRARIES.items()
            }
            jobs = {
                key: build_job(item, inputs, is_training)
                for key, item in (variants | {"plain": model}).items()
            }
            times = measure_best_times(jobs, rounds)
            added = {library: 1e3 * (times[library] - times["plain"]) for library in LIBRARIES}
            added_time = added.pop("hwnoise")
            fraction, peers = (
                added_time / min(added.values()),
                ", ".join(f"{key} {value:.1f}" for key, value in added.items()),
            )
            target = "0.5" + ", missed" * (added_time > 0.5 * min(added.values()))
            cells = f"{1e3 * times['plain']:.1f}", f"{added_time:.1f}", peers, f"{fraction:.2f}", target
            print(f"| {name}, {case} | {' | '.join(cells)} |", flush=True)


def measure_memory(has_converters: bool) -> None:
    """Print the peak growth of resident memory from conversion and inference, which includes the copy."""
    device, options = hw.open_device("pcm", seed=1), CONVERTERS if has_converters else {}
    torch.set_grad_enabled(False)
    convert_to_analog(build_transformer(64, 1), device, time=60, **options).eval()(
        torch.randn(1, 128, 64)
    )  # loads code
    model, inputs, process = build_transformer(768, 6).eval(), torch.randn(1, 128, 768), psutil.Process()
    samples, is_done = [process.memory_info().rss], threading.Event()

    def sample_memory() -> None:
        while not is_done.is_set():
            samples.append(process.memory_info().rss)
            time.sleep(0.001)

    (sampler := threading.Thread(target=sample_memory)).start()
    try:
        analog = convert_to_analog(model, device, time=86_400, **options)
        for _ in range(2):
            analog(inputs)
    finally:
        is_done.set()
        sampler.join()
    size = sum(parameter.nbytes for parameter in model.parameters())
    label, ratio = (
        "with converters" if has_converters else "without converters",
        (max(samples) - samples[0]) / size,
    )
    print(f"Peak memory on PCM {label}: {ratio:.2f} times the model's {size / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"], help="time or memory")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if "time" in options.parts:
        compare_added_times(options.rounds)
    for part in ("memory-weights", "memory-converters"):
        if "memory" in options.parts:  # a new process each, because freed memory stays resident
            subprocess.run([sys.executable, __file__, part], check=True)
        elif part in options.parts:
            measure_memory(part == "memory-converters")


if __name__ == "__main__":
    main()
