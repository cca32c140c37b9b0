"""Fit twins to an optical network's training file, and compare them with its test file.

The one argument is the directory of the recordings that docs/explanation/validation.md lists.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.stats import multivariate_normal

import hwnoise as hw

SIMULATION_COUNT = 20
FAULTY_TEST_ROWS = [374, 375]
"""Their outputs are ten times too small. They count towards the accuracy, and not the rms error."""


def score_classifier(train_outputs, train_labels, test_outputs, test_labels):
    """Return the accuracy in percent of quadratic discriminant analysis with equal class priors."""
    classes = [train_outputs[train_labels == label] for label in np.unique(train_labels)]
    likelihoods = [
        multivariate_normal(rows.mean(axis=0), np.cov(rows.T)).logpdf(test_outputs) for rows in classes
    ]
    return 100 * np.mean(np.argmax(likelihoods, axis=0) == test_labels)


def compare_stage(directory, stage):
    """Return the fit of one stage, then the measured and predicted accuracy and rms error."""
    train, test = (np.load(directory / f"onn_quickdraw_{split}.npz") for split in ("train", "test"))
    multiplier = hw.calibrate_multiplier(train["after"], train["output"], train["weights"])
    fit, source, target = multiplier, "after", "output"
    if stage == "intensifier":
        fit, source, target = hw.calibrate_multiplier(train["before"], train["after"]), "before", "after"

    def simulate_network(split, seed):
        outputs = fit.simulate_outputs(split[source], seed)
        return outputs if fit is multiplier else multiplier.simulate_outputs(outputs, seed + 1000)

    accuracies = [
        score_classifier(
            simulate_network(train, seed), train["labels"], simulate_network(test, seed + 100), test["labels"]
        )
        for seed in range(SIMULATION_COUNT)
    ]
    measured_accuracy = score_classifier(train["output"], train["labels"], test["output"], test["labels"])
    means = fit.predict_outputs(test[source])
    measured_error = np.delete(test[target] - means, FAULTY_TEST_ROWS, axis=0)
    predicted_error = [fit.simulate_outputs(test[source], seed) - means for seed in range(SIMULATION_COUNT)]
    errors = [np.sqrt(np.mean(np.square(error))) for error in (measured_error, predicted_error)]
    return fit, (measured_accuracy, np.mean(accuracies)), errors


if __name__ == "__main__":
    for stage in ("multiplier", "intensifier"):
        fit, accuracies, errors = compare_stage(Path(sys.argv[1]), stage)
        print(fit, end="\n\n")
        print("{}: accuracy {:.1f}% measured, {:.1f}% predicted".format(stage, *accuracies))
        print("{}: rms error {:.0f} measured, {:.0f} predicted\n".format(stage, *errors))
