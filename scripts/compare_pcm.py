"""LeNet's accuracy on PCM, in hwnoise and aihwkit, with the same converters. Needs torch and aihwkit.

    python scripts/compare_pcm.py [--data MNIST_DIRECTORY] [--trials N]

The published noise reduces the accuracy so little that a wrong model would also pass, so it also runs
tripled, and with coarse converters. aihwkit's 180 passes over the images take several minutes.
Exits with status 1 if two means differ by more than the standard deviation of the trials.
"""

import argparse
import sys

import numpy as np
import onnx
import torch
from aihwkit.inference import PCMLikeNoiseModel
from scipy import stats
from weights_peers import PERIPHERY, Aihwkit

import hwnoise as hw
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images

TIMES = {"0": 0.0, "1 day": 86_400.0, "1 year": 365 * 86_400.0}
CASES = {
    "published": (1, PERIPHERY),
    "noise tripled": (3, PERIPHERY),
    "coarse converters": (1, PERIPHERY | {"dac_bits": 5, "adc_bits": 6, "output_noise": 0.2}),
}


class ScaledAihwkit(Aihwkit):
    def __init__(self, model: onnx.ModelProto, scale: float, periphery: dict[str, float]) -> None:
        super().__init__(model, periphery)
        self._config.noise_model = PCMLikeNoiseModel(prog_noise_scale=scale, read_noise_scale=scale)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="MNIST directory; defaults to the 2,000 bundled digits")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    digits, labels = load_images(options.data)
    model, images = onnx.load(bundled_lenet()), black_on_white(digits)
    torch.manual_seed(1)
    agree = True
    print("| Case | Time | hwnoise, % (sd) | aihwkit, % (sd) | Welch's p |\n|---|---|---|---|---|")
    for case, (scale, periphery) in CASES.items():
        with hw.open_device("pcm", seed=1, write_noise_scale=scale, read_noise_scale=scale) as device:
            run = hw.analog_inference(
                device, model, images, labels, times=list(TIMES.values()), trials=options.trials, **periphery
            )
        peer = ScaledAihwkit(model, scale, periphery)
        for (name, time), actual in zip(TIMES.items(), 100 * run.accuracy, strict=True):
            expected = 100 * np.array(
                [peer.measure_accuracy(images, labels, time) for _ in range(options.trials)]
            )
            agree &= abs(actual.mean() - expected.mean()) <= max(actual.std(ddof=1), expected.std(ddof=1))
            cells = " | ".join(
                f"{trials.mean():.2f} ({trials.std(ddof=1):.2f})" for trials in (actual, expected)
            )
            p_value = stats.ttest_ind(actual, expected, equal_var=False).pvalue
            print(f"| {case} | {name} | {cells} | {p_value:.2f} |", flush=True)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
