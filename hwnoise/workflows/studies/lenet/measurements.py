"""The measurements behind Paul Lee's LeNet essay, and those that answer its open questions."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime
from scipy import stats

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.emulator.synapses.weight_noise import compute_quartiles
from hwnoise.experiments.weights.analog import analog_inference
from hwnoise.experiments.weights.sweep import WeightSweep, weight_sweep
from hwnoise.experiments.weights.sweep_options import ESSAY_FACTORS
from hwnoise.inference.datasets import bundled_lenet
from hwnoise.inference.layers import list_layers
from hwnoise.workflows.devices import open_device
from hwnoise.workflows.resumption import resume
from hwnoise.workflows.studies.verdicts import Claim, format_claims

NOISES = ("uniform", "gaussian")
VARIANTS = {"essay": "the essay's", "equal-variance": "zero mean, equal variance", "fresh": "fresh draws"}
RUN_FILENAMES = {(variant, noise): f"{variant}-{noise}.h5" for variant in VARIANTS for noise in NOISES}
MAP_LAYERS = ("convolution", "ReLU", "pooling") * 2
MAP_FACTOR = 5.0
"""The essay does not state the noise factor of its feature maps, so this is the middle of its range."""
BITS = tuple(range(2, 9))
SCALINGS = ("tile", "channel")
REMEDIES: dict[str, dict[str, Any]] = {
    "none": {},
    "clip at 2.5 rms": {"clip_sigma": 2.5},
    "per-channel scaling": {"scaling": "channel"},
    "4 cells per weight": {"cells_per_weight": 4},
    "all three": {"clip_sigma": 2.5, "scaling": "channel", "cells_per_weight": 4},
}
REMEDY_NOISE_SCALES = (1, 2)
REMEDY_TIME = 86_400.0
_MIN_CLEAN_ACCURACY = 0.5


@dataclass(frozen=True)
class FeatureMaps:
    """One digit through layers 1 to 6. The perturbed network has Gaussian noise on layer 1."""

    image: Array
    label: int
    clean: list[Array]
    """Each layer's [channel, row, column], then the ten probabilities."""
    perturbed: list[list[Array]]
    """The same for each trial."""

    def compute_correlations(self) -> Array:
        """Return the correlation of clean and perturbed maps as [layer, trial]; 0 for a constant map."""
        with np.errstate(invalid="ignore", divide="ignore"):
            correlations = [
                [np.corrcoef(self.clean[layer].ravel(), maps[layer].ravel())[0, 1] for maps in self.perturbed]
                for layer in range(len(MAP_LAYERS))
            ]
        return np.asarray(np.nan_to_num(correlations))

    def predict_classes(self) -> Array:
        """Return the perturbed network's class in each trial."""
        return np.array([maps[-1].argmax() for maps in self.perturbed])


@dataclass(frozen=True, repr=False)
class LenetStudy:
    """The measurements of `reproduce_lenet`. Printing it shows the verdicts.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.reproduce_lenet("lenet-study", limit=200, trials=3).first_sweep.ranking()  # doctest: +SKIP
    """

    seed: int
    """The seed of the study."""
    weights: dict[str, Array]
    """Each layer's exact weights as a flat array, by name."""
    sweeps: dict[tuple[str, str], WeightSweep]
    """The result of each `weight_sweep`, by (variant, noise)."""
    feature_maps: FeatureMaps
    """The layers' outputs for one digit, with and without noise on the first layer."""
    bits_accuracy: Array
    """The accuracy with one layer's weights quantised, as [scaling, layer, bits]."""
    remedy_accuracy: Array
    """The accuracy with all layers on RRAM for a day, as [remedy, noise scale, trial]."""
    claims: list[Claim] = field(default_factory=list)
    """The essay's claims, each with the attributes `claim`, `verdict` and `why`."""

    def __repr__(self) -> str:
        return f"<LenetStudy: {len(self.sweeps)} sweeps, {len(self.claims)} claims, seed {self.seed}>"

    def __str__(self) -> str:
        return format_claims(self.claims)

    @property
    def first_sweep(self) -> WeightSweep:
        """The source of the layers, factors, images and clean accuracy, which all sweeps have in common."""
        return self.sweeps["essay", NOISES[0]]

    def compute_statistics(self) -> dict[str, dict[str, float]]:
        """Return the essay's table of weight statistics, by layer and statistic."""
        return {layer: _compute_weight_statistics(weights) for layer, weights in self.weights.items()}


def _compute_weight_statistics(weights: Array) -> dict[str, float]:
    values = weights.astype(np.float64)
    q1, q3 = (quartile.item() for quartile in compute_quartiles(values[None]))
    statistics = {
        "mean": values.mean(),
        "sd": values.std(ddof=1),
        "min": values.min(),
        "q1": q1,
        "median": np.median(values),
        "q3": q3,
        "max": values.max(),
        "range": np.ptp(values),
        "iqr": q3 - q1,
        "skewness": stats.skew(values),
    }
    return {name: float(value) for name, value in statistics.items()}


def run_study(
    images: Array, labels: Array, trials: int, loss: float, seed: int, directory: Path
) -> LenetStudy:
    """Run all measurements on preprocessed `images`, and write or resume one run file per sweep."""
    model, logger = onnx.load(bundled_lenet()), logging.getLogger("hwnoise")
    problem = model, images, labels

    def open_emulator(name: str, *key_labels: str, **settings: Any) -> Device:
        return open_device(name, seed=derive_key(seed, name, *key_labels) >> 32, **settings)

    def run_quantized(**settings: Any) -> WeightSweep:
        with open_emulator("generic", **settings) as device:
            return weight_sweep(device, *problem, factors=[1], trials=1, loss=loss)

    def run_sweep(variant: str, noise: str) -> WeightSweep:
        logger.info("Sweeping %s noise (%s).", noise, VARIANTS[variant])
        redraw, out = variant == "fresh", directory / RUN_FILENAMES[variant, noise]
        if out.exists():
            return cast(WeightSweep, resume(out))
        # One trial with independent draws already contains 50 draws of each layer.
        count = max(2, trials // 2) if redraw else trials
        with open_emulator(noise, variant, equal_variance=variant == "equal-variance") as device:
            return weight_sweep(device, *problem, trials=count, fresh_draws=redraw, loss=loss, out=out)

    def measure_remedy(remedy: str, scale: int) -> Array:
        # These trials are fast, and a few outliers dominate their mean, so the count is tripled.
        with open_emulator("rram", "remedy", write_noise_scale=scale, **REMEDIES[remedy]) as device:
            run = analog_inference(device, *problem, times=[REMEDY_TIME], trials=3 * trials)
        return np.asarray(run.accuracy[0])

    if (accuracy := run_quantized().clean_accuracy) < _MIN_CLEAN_ACCURACY:
        raise InputError(
            f"LeNet's accuracy on these images is only {accuracy:.0%}; "
            "it needs upright digits with matching labels, as raw pixels or from 0 to 1."
        )
    sweeps = {(variant, noise): run_sweep(variant, noise) for variant, noise in RUN_FILENAMES}
    logger.info("Quantizing weights, and evaluating remedies on RRAM.")
    quantized = [[run_quantized(weight_bits=bits, scaling=mode) for bits in BITS] for mode in SCALINGS]
    return LenetStudy(
        seed,
        {layer.name: layer.weights.ravel() for layer in list_layers(model)},
        sweeps,
        _compute_feature_maps(sweeps["essay", "gaussian"], images, labels),
        np.swapaxes([[sweep.accuracy.ravel() for sweep in row] for row in quantized], 1, 2),
        np.array([[measure_remedy(remedy, scale) for scale in REMEDY_NOISE_SCALES] for remedy in REMEDIES]),
    )


def _compute_feature_maps(sweep: WeightSweep, images: Array, labels: Array) -> FeatureMaps:
    """Return the maps of the first 7, which in the MNIST test set is the digit that the essay shows."""
    index, factor = int(np.argmax(labels == 7)), ESSAY_FACTORS.index(MAP_FACTOR)
    models = (sweep.perturbed_model(0, factor, trial) for trial in range(sweep.settings["trials"]))
    clean, *perturbed = (_compute_layer_outputs(model, images[index]) for model in (sweep.model, *models))
    return FeatureMaps(images[index, 0], int(labels[index]), clean, perturbed)


def _compute_layer_outputs(model: onnx.ModelProto, image: Array) -> list[Array]:
    names = [node.output[0] for node in model.graph.node[: len(MAP_LAYERS)]]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [output[0] for output in session.run([*names, "probabilities"], {"image": image[None]})]
