"""Hardware-aware training of an LSTM on a twin of measured RRAM, and in-situ training on a faulty crossbar.

HWNOISE_REFERENCE_DATA names a directory with mnist/ and noise/rram_relaxation.csv.gz. Models train on the
first 55,000 training images. `--validation` scores the other 5,000, on which hyperparameters were chosen;
without it the 10,000 test images are scored.
"""

import argparse
import copy
import gzip
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import hwnoise as hw
from hwnoise.pytorch import convert_to_analog, program_layers, train_in_situ

TRAINING_COUNT = 55_000
LINES = {
    "line_resistance": 2.5,
    "max_conductance": 1e-4,
    "off_level": 0.1,
    "tile_inputs": 64,
    "tile_outputs": 64,
}
FAULTS = {"stuck_off": 0.03, "stuck_on": 0.02, "fault_map": "fixed", "d_write_a": 1e-4}

type Data = tuple[torch.Tensor, torch.Tensor]


def load_mnist(directory: Path, name: str) -> Data:
    images, labels = (
        np.frombuffer(
            gzip.decompress((directory / f"{name}-{part}-ubyte.gz").read_bytes()), np.uint8, offset=offset
        )
        for part, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images).view(-1, 28, 28) / 255, torch.tensor(labels).long()


class RowLstm(nn.Module):
    """Reads an image row by row."""

    def __init__(self, hidden_size: int = 32) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, hidden_size, batch_first=True), nn.Linear(hidden_size, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(images)[0][:, -1])


def shuffle_batches(data: Data, epochs: int, batch_size: int = 128) -> list[torch.Tensor]:
    return [batch for _ in range(epochs) for batch in torch.randperm(len(data[1])).split(batch_size)]


def fit_model(model: nn.Module, data: Data, epochs: int, learning_rate: float) -> nn.Module:
    batches, optimizer = (
        shuffle_batches(data, epochs),
        torch.optim.Adam(model.train().parameters(), learning_rate),
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for indices in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(data[0][indices]), data[1][indices]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def score_model(model: nn.Module, data: Data) -> float:
    predictions = torch.cat([model.eval()(images).argmax(1) for images in data[0].split(500)])
    return 100 * (predictions == data[1]).float().mean().item()


def score_programmings(
    model: nn.Module, device: hw.Device, data: Data, count: int, **options: float
) -> float:
    analog, scores = convert_to_analog(model, device, **options), []
    for _ in range(count):
        program_layers(analog)
        scores.append(score_model(analog, data))
    return float(np.mean(scores))


def run_hardware_aware_study(
    training: Data, scored: Data, seeds: range, data: Path
) -> Iterator[dict[str, float]]:
    with tempfile.TemporaryDirectory() as directory:
        path = hw.calibrate_file(data / "noise" / "rram_relaxation.csv.gz").save(
            Path(directory) / "twin.toml"
        )
        for seed in seeds:
            torch.manual_seed(seed)
            twin = hw.open_device(path, seed=seed)
            time, digital = twin.synapses.max_time, fit_model(RowLstm(), training, 2, 2e-2)
            aware = fit_model(convert_to_analog(digital, twin, time=time), training, 3, 1e-2)
            yield {
                "digital": score_model(digital, scored),
                "digital weights on the twin": score_programmings(digital, twin, scored, 8, time=time),
                "trained on the twin": score_programmings(aware, twin, scored, 8, time=time),
            }


def run_in_situ_study(training: Data, scored: Data, seeds: range, data: Path) -> Iterator[dict[str, float]]:
    training, scored = (
        (functional.avg_pool2d(images, 2).flatten(1), labels) for images, labels in (training, scored)
    )
    for seed in seeds:
        torch.manual_seed(seed)
        digital = fit_model(
            nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10)), training, 5, 1e-2
        )
        # The twin knows the lines, but not which cells are stuck.
        device, twin = (
            hw.open_device("generic", seed=seed, **LINES, **FAULTS),
            hw.open_device("generic", **LINES),
        )
        batches = [
            (training[0][indices], training[1][indices]) for indices in shuffle_batches(training, 2, 512)
        ]
        run = train_in_situ(
            copy.deepcopy(digital),
            device,
            batches,
            functional.cross_entropy,
            twin=twin,
            learning_rate=0.015,
            max_weight=0.6,
        )
        yield {
            "digital": score_model(digital, scored),
            "digital weights on the array": score_programmings(digital, device, scored, 3),
            "trained in situ": score_programmings(run.module, device, scored, 3),
        }


STUDIES = {"hardware-aware": run_hardware_aware_study, "in-situ": run_in_situ_study}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=" or ".join(STUDIES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--validation", action="store_true")
    options, data = parser.parse_args(), Path(os.environ["HWNOISE_REFERENCE_DATA"])
    images, labels = load_mnist(data / "mnist", "train")
    training, scored = (
        (images[:TRAINING_COUNT], labels[:TRAINING_COUNT]),
        (images[TRAINING_COUNT:], labels[TRAINING_COUNT:]),
    )
    scored = scored if options.validation else load_mnist(data / "mnist", "t10k")
    for name in options.studies:
        rows = []
        for seed, row in enumerate(STUDIES[name](training, scored, range(options.seeds), data)):
            print(
                f"{name}, seed {seed}:",
                ", ".join(f"{label} {value:.2f}%" for label, value in row.items()),
                flush=True,
            )
            rows.append(list(row.values()))
        digital, written, trained = np.mean(rows, axis=0)
        print(
            f"{name}, mean: {digital:.2f}%, {written:.2f}%, {trained:.2f}%; {digital - trained:.2f} "
            f"points below digital, {(trained - written) / (digital - written):.0%} of the loss recovered"
        )


if __name__ == "__main__":
    main()
