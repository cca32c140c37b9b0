"""Fit twins to the training split of real reservoirs, and compare their scores on the test split.

The one argument is the directory of the recordings that docs/explanation/validation.md lists. The script also
redraws the README's figure.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import hwnoise as hw
from hwnoise.plotting.saving import build_figure
from hwnoise.plotting.style import COLOURS, styled_axes

SIMULATION_COUNT = 16
TASKS = ("memory10", "narma2", "forecast5", "forecast10")
CASES = {
    "nanowire_011_random.txt": (300, 1e-6, ("memory10", "narma2", "narma10")),
    "skyrmion_mackey_glass.npz": (30, 1e-2, TASKS),
    "spinice_ms_mackey_glass.npz": (30, 1e-2, TASKS),
    "spinice_pw_mackey_glass.npz": (30, 1e-2, TASKS),
}
"""Each file's washout, ridge and tasks."""
LABELS = ("Nanowire network", "Skyrmions", "Spin ice MS", "Spin ice PW")
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "twins-and-hardware.png"


def load_case(path):
    if path.suffix == ".npz":
        return hw.load_recording(path, inputs="input", states="states")
    electrodes = [name for name in path.read_text().split("\n", 1)[0].split() if name.endswith("_V[V]")]
    states = [name for name in electrodes if name not in ("8_V[V]", "17_V[V]")]
    return hw.load_recording(path, inputs="8_V[V]", states=states)


def score_case(path, directory):
    """Return the fit, and for each task its measured score, predicted score and transfer ratio."""
    washout, ridge, tasks = CASES[path.name]
    recording = load_case(path)
    usable_count = recording.step_count - washout - 10
    train = int(0.6 * usable_count)
    protocol = {
        "washout": washout,
        "train": train,
        "test": usable_count - train,
        "ridge": ridge,
        "baselines": False,
    }
    fit = hw.calibrate_recording(recording.select_steps(0, washout + train), washout=washout)
    with hw.open_device(fit.save(directory / f"{path.stem}.toml"), seed=1) as twin:
        simulations = (
            twin.state_source.start_sequence(1, SIMULATION_COUNT).acquire_states(recording.inputs).values
        )
    test_states = recording.states[0, washout + train : washout + usable_count]
    rows = {}
    for task in tasks:
        real = hw.score_states(recording, task, **protocol)
        scores = [
            hw.score_states(hw.Recording(recording.inputs, states), task, **protocol)
            for states in simulations
        ]
        errors = [np.mean((score.predict_targets(test_states) - real.targets) ** 2) for score in scores]
        ratio = np.median(errors) / np.mean((real.predictions - real.targets) ** 2)
        predicted = np.mean([getattr(score, real.metric).value for score in scores])
        rows[task] = getattr(real, real.metric).value, real.standard_error, predicted, ratio
    return fit, rows


def plot_scores(figure, results):
    """Plot the predicted against the measured scores of each (fit, rows) in `results`."""
    figure.set_size_inches(7.5, 3.6)
    panels = [("memory capacity", "linear", (0, 11)), ("NMSE", "log", (0.005, 2))]
    for ax, (quantity, scale, limits) in zip(figure.subplots(1, 2), panels, strict=True):
        styled_axes(ax).plot(limits, limits, color="0.5", linewidth=0.8)
        for (fit, rows), label, colour, marker in zip(results, LABELS, COLOURS, "os^D", strict=False):
            tasks = [task for task in rows if (task == "memory10") == (scale == "linear")]
            measured, deviation, predicted, _ = np.transpose([rows[task] for task in tasks])
            label += "" if fit.verdict == "fits" else " (flagged as no fit)"
            ax.errorbar(measured, predicted, xerr=deviation, fmt=marker, color=colour, ms=5, label=label)
        ax.set(xscale=scale, yscale=scale, xlim=limits, ylim=limits)
        ax.set(xlabel=f"Measured {quantity}", ylabel=f"{quantity[0].upper()}{quantity[1:]} of the twin")
    figure.legend(
        *ax.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
        fontsize=9,
        columnspacing=1,
    )


def main():
    errors, ratios, results = {"capacity": [], "NMSE": []}, [], []
    print("| Recording | Task | Measured | Twin | Error | Transfer |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name in CASES:
            fit, rows = score_case(Path(sys.argv[1]) / name, Path(directory))
            for task, (measured, deviation, predicted, ratio) in rows.items():
                is_capacity, error = task == "memory10", predicted / measured - 1
                errors["capacity" if is_capacity else "NMSE"].append(abs(error))
                ratios += [] if is_capacity else [ratio]
                transfer = "" if is_capacity else f"{ratio:.2f}"
                scores = f"{measured:.3g} ± {deviation:.2g} | {predicted:.3g}"
                print(f"| {name} | {task} | {scores} | {error:+.0%} | {transfer} |")
            print(fit, file=sys.stderr)
            results.append((fit, rows))
    build_figure(lambda figure: plot_scores(figure, results)).savefig(FIGURE, dpi=110)
    for metric, values in errors.items():
        print(f"{metric}: median error {np.median(values):.1%}, worst {max(values):.1%}")
    print(f"Transfer ratio: median {np.median(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
