"""DistilBERT on PCM, in hwnoise and aihwkit, with the same converters. Needs transformers and aihwkit.

    python scripts/compare_distilbert.py [--trials N] [--time SECONDS] [--stock]

The sentences and their labels were written by a language model. Accuracy on so few says little, so the rms
errors of the logits and of the last hidden state are compared too.
aihwkit's formulas are applied with hwnoise's two conventions, unless --stock is given: both cells of a pair
keep their programmed conductances, and the reference of the drift compensation includes the 1/f noise.
Exits with status 1 if Welch's test separates any quantity at the 1% level.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from aihwkit.inference import GlobalDriftCompensation, PCMLikeNoiseModel
from aihwkit.nn.conversion import convert_to_analog
from scipy import stats
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from weights_peers import build_pcm_config

import hwnoise as hw

MODEL_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# With aihwkit's default converters and one scale per layer the accuracy is at chance, which hides errors.
PERIPHERY = {
    "dac_bits": 10,
    "adc_bits": 12,
    "adc_bound": 12.0,
    "output_noise": 0.005,
    "bound_management": False,
}
NEGATIVE_SENTENCES = """The plot drags from the start.|I wanted my money back.|The jokes fall flat.|A waste
of a fine cast.|Nothing in it feels true.|The ending makes no sense.|Loud, long and empty.|I nearly fell
asleep.|The dialogue is wooden.|It tries hard and fails.|Not half as good as the book.|A sequel that nobody
needed."""
POSITIVE_SENTENCES = """A warm and clever film.|I smiled all the way home.|The cast is superb.|Every scene
earns its place.|Far better than I expected.|The music is lovely.|It never gets boring.|A small story, well
told.|I would watch it again.|Funny, quick and kind.|Not perfect, but it works.|The last act is a joy."""


class PersistentPairModel(PCMLikeNoiseModel):
    """Drifts the programmed conductances. The base class maps the programmed weights to new pairs first."""

    def apply_programming_noise(self, weights: torch.Tensor) -> tuple[torch.Tensor, Any]:
        targets, scaling = self.g_converter.convert_to_conductances(weights)
        conductances = [self.apply_programming_noise_to_conductance(target) for target in targets]
        exponents = [self.generate_drift_coefficients(target) for target in targets]
        state = conductances, exponents, scaling
        return self.g_converter.convert_back_to_weights(conductances, scaling), state

    def apply_drift_noise(self, weights: torch.Tensor, state: Any, time: float) -> torch.Tensor:
        conductances, exponents, scaling = state
        cells = zip(conductances, exponents, strict=True)
        drifted = [self.apply_drift_noise_to_conductance(*cell, time) for cell in cells]
        return self.g_converter.convert_back_to_weights(drifted, scaling)


class NoisyReferenceCompensation(GlobalDriftCompensation):
    """Reads the reference at time 0 with its 1/f noise, which the base class omits."""

    def init_baseline(self, tile: Any) -> Any:
        model, state = tile.rpu_config.noise_model, tile.drift_noise_parameters
        tile.tile.set_weights(model.apply_drift_noise(tile.programmed_weights, state, 0.0))
        return super().init_baseline(tile)


class LogitsAndStates(torch.nn.Module):
    """Returns the two logits, followed by the last hidden state of every token, with zeros for padding."""

    def __init__(self) -> None:
        super().__init__()
        self.classifier = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        output = self.classifier(input_ids, attention_mask=attention_mask, output_hidden_states=True)
        return torch.cat(
            [output.logits, (output.hidden_states[-1] * attention_mask[..., None]).flatten(1)], 1
        )


def measure_outputs(outputs: np.ndarray, clean: np.ndarray, labels: np.ndarray) -> list[float]:
    """Return the accuracy, and the relative rms errors of the logits and of the hidden states, in percent."""
    errors = [
        np.linalg.norm((outputs - clean)[:, columns]) / np.linalg.norm(clean[:, columns])
        for columns in (slice(2), slice(2, None))
    ]
    return [100 * value for value in (np.mean(outputs[:, :2].argmax(1) == labels), *errors)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--time", type=float, default=86_400)
    parser.add_argument("--stock", action="store_true", help="use aihwkit's own conventions")
    options = parser.parse_args()
    groups = [text.replace("\n", " ").split("|") for text in (NEGATIVE_SENTENCES, POSITIVE_SENTENCES)]
    labels = np.repeat([0, 1], list(map(len, groups)))
    tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(
        groups[0] + groups[1], padding=True, return_tensors="pt"
    )
    module, inputs, outputs = LogitsAndStates().eval(), (tokens["input_ids"], tokens["attention_mask"]), []

    def collect_outputs(values: np.ndarray, targets: np.ndarray) -> float:
        outputs.append(values)
        return float(np.mean(values[:, :2].argmax(1) == targets))

    with hw.open_device("pcm", seed=1, scaling="channel") as device:
        settings = {"times": options.time, "trials": options.trials, **PERIPHERY}
        run = hw.analog_inference(device, module, inputs, labels, metric=collect_outputs, **settings)
    clean, *trials = outputs
    actual = np.array([measure_outputs(values, clean, labels) for values in trials])
    print(f"Clean accuracy {run.clean_score:.1%}; hwnoise's trials:\n{actual.round(2)}", flush=True)

    torch.manual_seed(1)
    config = build_pcm_config(PERIPHERY)
    config.mapping.weight_scaling_columnwise = True
    if not options.stock:
        config.noise_model, config.drift_compensation = PersistentPairModel(), NoisyReferenceCompensation()
    peer, rows = convert_to_analog(module, config).eval(), []
    for _ in range(options.trials):
        peer.program_analog_weights()
        peer.drift_analog_weights(options.time)
        with torch.no_grad():
            rows.append(measure_outputs(peer(*inputs).numpy(), clean, labels))
        print(f"aihwkit's trial: {np.round(rows[-1], 2)}", flush=True)
    print("| Quantity | hwnoise, % (sd) | aihwkit, % (sd) | Welch's p |\n|---|---|---|---|")
    agree = True
    for name, *columns in zip(
        ("Accuracy", "Logit error", "State error"), actual.T, np.transpose(rows), strict=True
    ):
        p_value = stats.ttest_ind(*columns, equal_var=False).pvalue
        agree &= not p_value < 0.01  # it is NaN if both are constant and equal
        cells = " | ".join(f"{values.mean():.1f} ({values.std(ddof=1):.1f})" for values in columns)
        print(f"| {name} | {cells} | {p_value:.2f} |")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
