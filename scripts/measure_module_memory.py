"""Peak memory of `analog_inference` on PCM, the module included, as a multiple of the module's. Linux only.

    python scripts/measure_module_memory.py

The modules have random weights, so nothing is downloaded. It needs timm and transformers.
"""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import transformers

import hwnoise as hw

CONVERTERS = {"dac_bits": 7, "adc_bits": 9, "output_noise": 0.06}


def read_memory(field: str) -> int:
    """Return a field of the process status, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_ratio(module: torch.nn.Module, inputs: torch.Tensor, **options: object) -> float:
    size = sum(parameter.nbytes for parameter in module.parameters())
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline, device = read_memory("VmRSS"), hw.open_device("pcm", seed=1)
    hw.analog_inference(
        device, module, inputs, metric=lambda outputs, _: outputs.mean(), times=86_400, trials=1, **options
    )
    return 1 + (read_memory("VmHWM") - baseline) / size


def main() -> None:
    images, tokens = torch.randn(4, 3, 224, 224), torch.randint(1000, (4, 16))
    cases: dict[str, tuple[Callable[[], torch.nn.Module], torch.Tensor]] = {
        "ViT-Tiny": (lambda: timm.create_model("vit_tiny_patch16_224"), images),
        "ResNet-18": (lambda: timm.create_model("resnet18"), images),
        "DistilBERT": (lambda: transformers.DistilBertModel(transformers.DistilBertConfig()), tokens),
        "distilgpt2": (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), tokens),
    }
    small = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 16, 16), torch.nn.Flatten(), torch.nn.Linear(784, 2))
    for options in ({}, CONVERTERS):
        measure_peak_ratio(small, images, **options)  # loads the libraries and the kernels
    print("| Module | No converters | With converters |\n|---|---|---|")
    for name, (build_module, inputs) in cases.items():
        with torch.no_grad():
            (module := build_module().eval())(inputs[:1])  # loads the code of its operators
        ratios = [measure_peak_ratio(module, inputs, **options) for options in ({}, CONVERTERS)]
        print(f"| {name} | {ratios[0]:.1f} | {ratios[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
