"""The LeNet essay's claims, each judged from the results of a study.

A claim has parts, such as one per layer. A part that depends on random draws is decided only if the 95%
interval of a difference, over independent draws, excludes zero.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from hwnoise.core.types import Array
from hwnoise.experiments.weights.trials import compute_trial_interval
from hwnoise.workflows.studies.lenet.measurements import MAP_FACTOR, NOISES, LenetStudy
from hwnoise.workflows.studies.verdicts import Claim, Verdict, combine_verdicts, to_verdict

_CONVOLUTIONS, _DENSE = ("layer1", "layer4"), ("layer8", "layer10")
_LAYERS = _CONVOLUTIONS + _DENSE


def judge_greater(first: Array | float, second: Array | float) -> Verdict:
    """Return whether the mean of `first` exceeds that of `second`. Each is exact or has a value per draw."""
    difference = np.subtract(first, second)
    if compute_trial_interval(difference).low > 0:
        return "holds"
    return "does not hold" if compute_trial_interval(-difference).low > 0 else "not shown"


def judge_parts(claim: str, parts: Mapping[str, Verdict], reason: str) -> Claim:
    """Return a claim that holds if all `parts` hold and fails if any fails, naming the exceptions."""
    for prefix, outcome in (("False", "does not hold"), ("Within sampling error", "not shown")):
        if len(parts) > 1 and (names := [name for name, verdict in parts.items() if verdict == outcome]):
            reason += f" {prefix} for {', '.join(names)}."
    return Claim(claim, combine_verdicts(parts.values()), reason)


def _format_means(samples: Mapping[str, Array | float], spec: str = ".2f") -> str:
    return ", ".join(f"{name} {np.mean(sample):{spec}}" for name, sample in samples.items())


def remove_trend(accuracy: Array) -> Array:
    """Pool independent accuracy[factor, trial] into one sample: the mean plus each factor's residuals."""
    trials = accuracy.shape[1]
    residuals = (accuracy - accuracy.mean(axis=1, keepdims=True)) * np.sqrt(trials / (trials - 1))
    return np.asarray(accuracy.mean() + residuals.ravel())


def _pool_accuracy(study: LenetStudy, noise: str, low: float = 0, high: float = np.inf) -> dict[str, Array]:
    """Return accuracy by layer for `low` < f <= `high`. Independent draws give the most precise mean."""
    sweep = study.sweeps["fresh", noise]
    mask = (low < sweep.factors) & (sweep.factors <= high)
    return dict(zip(sweep.layers, map(remove_trend, sweep.accuracy[:, mask]), strict=True))


def _judge_weights(study: LenetStudy) -> Iterator[Claim]:
    rows, accuracy = study.compute_statistics(), study.first_sweep.clean_accuracy
    reason = f"{accuracy:.2%} of {study.first_sweep.settings['images']:,} images."
    yield Claim("LeNet is right on at least 98.5% of unseen digits", to_verdict(accuracy >= 0.985), reason)

    offsets = {layer: max(abs(row["mean"]), abs(row["median"])) / row["sd"] for layer, row in rows.items()}
    parts = {layer: to_verdict(offset < 0.25) for layer, offset in offsets.items()}
    reason = f"The larger magnitude, in sd (threshold 0.25): {_format_means(offsets)}."
    yield judge_parts("Each layer's mean and median are close to zero", parts, reason)

    skewness = {layer: row["skewness"] for layer, row in rows.items()}
    parts = {
        layer: to_verdict(row["skewness"] < 0 < row["median"] - row["mean"]) for layer, row in rows.items()
    }
    reason = f"These weights are not the essay's, and their skewness is: {_format_means(skewness)}."
    yield judge_parts("Each layer is skewed to the left, with its mean below its median", parts, reason)

    verdict = to_verdict(skewness["layer8"] == min(skewness.values()) < -1)
    reason = f"Its skewness is {skewness['layer8']:.2f}, and the minimum is {min(skewness.values()):.2f}."
    yield Claim("Layer 8 is the most skewed, beyond -1", verdict, reason)

    ranges, iqrs = ({layer: row[name] for layer, row in rows.items()} for name in ("range", "iqr"))
    widths = {"the range": ranges, "the IQR": iqrs}
    parts = {name: to_verdict(values["layer1"] == max(values.values())) for name, values in widths.items()}
    reason = f"Range: {_format_means(ranges)}; IQR: {_format_means(iqrs, '.3f')}."
    yield judge_parts("Layer 1 has the widest range and IQR", parts, reason)


def _judge_sensitivity(study: LenetStudy) -> Iterator[Claim]:
    def pool_by_noise(low: float, high: float, layers: tuple[str, ...] = _LAYERS) -> dict[str, Array]:
        samples = {noise: _pool_accuracy(study, noise, low, high) for noise in NOISES}
        return {f"{layer} {noise}": samples[noise][layer] for noise in NOISES for layer in layers}

    overall, initial, final = pool_by_noise(0, 10), pool_by_noise(0, 2), pool_by_noise(8, 10)
    drops = {name: initial[name] - final[name] for name in initial}
    parts = {name: judge_greater(drop, 0) for name, drop in drops.items()}
    reason = f"The drop from f <= 2 to f > 8: {_format_means(drops)}."
    yield judge_parts("More noise lowers accuracy", parts, reason)

    drops = {name: sample - final[name] for name, sample in pool_by_noise(6, 8, ("layer1",)).items()}
    parts = {name: judge_greater(0.05, drop) for name, drop in drops.items()}
    reason = f"The drop from f = 6-8 to f = 8-10 (threshold 0.05): {_format_means(drops, '.3f')}."
    yield judge_parts("Layer 1's accuracy levels off", parts, reason)

    plateaus = pool_by_noise(8, 10, ("layer1",))
    parts = {
        name: combine_verdicts([judge_greater(sample, 0.15), judge_greater(0.25, sample)])
        for name, sample in plateaus.items()
    }
    reason = f"Accuracy at f > 8 (accepted range 0.15 to 0.25; chance is 0.1): {_format_means(plateaus)}."
    yield judge_parts("That level is about 0.2", parts, reason)

    parts = {
        f"{conv} against {dense} {noise}": judge_greater(
            overall[f"{dense} {noise}"], overall[f"{conv} {noise}"]
        )
        for noise, conv, dense in itertools.product(NOISES, _CONVOLUTIONS, _DENSE)
    }
    reason = f"Mean accuracy over all f: {_format_means(overall)}."
    yield judge_parts("Convolutional layers are more sensitive than dense ones", parts, reason)

    sweep = study.first_sweep
    threshold, factor_index = sweep.settings["loss"], sweep.factors.tolist().index(2)
    drops = {
        f"{layer} {noise}": sweep.clean_accuracy - study.sweeps["essay", noise].accuracy[row, factor_index]
        for noise, (row, layer) in itertools.product(NOISES, enumerate(_CONVOLUTIONS))
    }
    parts = {name: judge_greater(drop, threshold) for name, drop in drops.items()}
    reason = f"The drop in accuracy at f = 2 (threshold {threshold:g}): {_format_means(drops)}."
    yield judge_parts("Convolutional layers degrade immediately", parts, reason)

    parts = {
        noise: judge_greater(overall[f"layer8 {noise}"], overall[f"layer10 {noise}"]) for noise in NOISES
    }
    reason = f"Mean accuracy over all f: {_format_means(pool_by_noise(0, 10, _DENSE))}."
    yield judge_parts("Layer 10 degrades faster than layer 8", parts, reason)


def _compare_layers(claim: str, label: str, larger: dict[str, Array], smaller: dict[str, Array]) -> Claim:
    """Judge whether `larger` exceeds `smaller` in each of its layers. `label` describes the quantity."""
    pairs = ", ".join(f"{layer} {larger[layer].mean():.3f} / {smaller[layer].mean():.3f}" for layer in larger)
    parts = {layer: judge_greater(larger[layer], smaller[layer]) for layer in larger}
    return judge_parts(claim, parts, f"{label}: {pairs}.")


def _judge_distributions(study: LenetStudy) -> Iterator[Claim]:
    ratios = [12 * (row["sd"] / row["iqr"]) ** 2 for row in study.compute_statistics().values()]
    uniform, gaussian = (_pool_accuracy(study, noise) for noise in NOISES)
    label = f"The Gaussian has {min(ratios):.1f} to {max(ratios):.1f} times the variance. "
    label += "Mean accuracy over all f, uniform / Gaussian"
    yield _compare_layers("Gaussian noise harms more than uniform noise", label, uniform, gaussian)

    gaps = {layer: uniform[layer].mean() - gaussian[layer].mean() for layer in _LAYERS}
    means = [study.sweeps["equal-variance", noise].accuracy.mean(axis=1) for noise in NOISES]
    equal_variance_gaps = dict(zip(_LAYERS, means[0] - means[1], strict=True))
    parts = {layer: judge_greater(equal_variance_gaps[layer], gaps[layer] / 2) for layer in _LAYERS}
    reason = f"Mean accuracy, uniform minus Gaussian: {_format_means(gaps)}; at zero mean and equal "
    reason += f"variance, where the claim needs half of that: {_format_means(equal_variance_gaps)}."
    claim = "It does so by its shape, and not by its variance or mean (not the essay's claim)"
    yield judge_parts(claim, parts, reason)

    deviations = (study.sweeps["fresh", noise].accuracy.std(axis=2, ddof=1) for noise in NOISES)
    uniform, gaussian = (dict(zip(_LAYERS, values, strict=True)) for values in deviations)
    label = "The sd of independent draws at one f, averaged over f, Gaussian / uniform"
    claim = "Layer 10's Gaussian curve fluctuates more than its uniform one"
    yield _compare_layers(claim, label, {"layer10": gaussian["layer10"]}, uniform)
    yield _compare_layers("Gaussian curves fluctuate more in every layer", label, gaussian, uniform)


def _judge_feature_maps(study: LenetStudy) -> Iterator[Claim]:
    maps = study.feature_maps
    before, after, *_, last = maps.compute_correlations()
    reason = f"Correlation with the clean maps under Gaussian noise on layer 1 at f = {MAP_FACTOR:g}: "
    reason += f"{before.mean():.2f} before ReLU, {after.mean():.2f} after."
    yield Claim("ReLU makes the perturbed feature maps differ more", judge_greater(before, after), reason)

    reason = f"Correlation after layer 6 (threshold 0.5): {last.mean():.2f}."
    yield Claim("The last feature maps differ completely", judge_greater(0.5, last), reason)

    errors = maps.predict_classes() != maps.label
    reason = f"It misclassifies this {maps.label} in {errors.sum()} of {len(errors)} trials (threshold 50%)."
    yield Claim("The perturbed network misreads the digit", judge_greater(errors.astype(float), 0.5), reason)


def judge_claims(study: LenetStudy) -> list[Claim]:
    groups = (_judge_weights, _judge_sensitivity, _judge_distributions, _judge_feature_maps)
    return [claim for judge_group in groups for claim in judge_group(study)]
