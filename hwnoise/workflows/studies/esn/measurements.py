"""The runs behind the ESN paper's figures, with their theoretical predictions."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwnoise.core.errors import DivergenceError
from hwnoise.core.formatting import format_duration
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.reservoir import Reservoir
from hwnoise.experiments.esn.noise import EsnNoise, esn_noise, generate_study_input
from hwnoise.experiments.esn.reservoirs import build_named_matrix, build_paper_reservoir
from hwnoise.experiments.esn.theory.prediction import Prediction, predict_noise
from hwnoise.runfile.progress import report_progress, watch_progress
from hwnoise.workflows.devices import open_device
from hwnoise.workflows.studies.verdicts import Claim, format_claims

NOISE_INTENSITY = 1e-2
"""The paper's D."""
_PAPER_NOISE_TERMS = {"additive": ["d_a"], "multiplicative": ["d_m"], "mixed": ["d_a", "d_m"]}
DEVICE_NOISE = "device"
"""The noise name of a study that uses a device's intrinsic noise."""
_PAPER_GAMMAS = tuple(tenths / 10 for tenths in range(10))
_MIN_WARNING_SECONDS = 10.0
BANDS = {"narrow": "cut", "wide": "cut", "wrapped": "wrapped"}
"""The edge mode of each band matrix."""


class Case(NamedTuple):
    """The parameters of one run. `matrix` is "neuron" (N = 1), "uniform", "positive" or one of `BANDS`."""

    noise: str
    matrix: str
    gamma: float = 0.0
    alpha: float = 1.0
    signal: str = "sine"

    @property
    def filename(self) -> str:
        return f"{self.matrix}-{self.noise}-gamma{self.gamma:g}-alpha{self.alpha:g}-{self.signal}.h5"


@dataclass(frozen=True)
class StudySize:
    """The parameter grid of a study: `PAPER`, or `SMALL` for a device."""

    noises: tuple[str, ...]
    n: int
    steps: int
    period: float
    repeats: int
    gammas: tuple[float, ...]
    alphas: tuple[float, ...]

    @property
    def separate_noises(self) -> tuple[str, ...]:
        """The noises without "mixed"."""
        return self.noises[:2]

    def get_zeta(self, band: str) -> int:
        return 2 if band == "narrow" else self.n // 5

    def list_cases(self) -> list[Case]:
        cases = [Case(noise, "neuron", 0, alpha, "random") for noise in self.noises for alpha in self.alphas]
        for noise in self.separate_noises:
            cases.append(Case(noise, "uniform", signal="random"))
            cases += [Case(noise, matrix, gamma) for matrix in ("uniform", *BANDS) for gamma in self.gammas]
            cases.append(Case(noise, "positive", 0.9))
        return cases if DEVICE_NOISE in self.noises else [*cases, Case("additive", "uniform", 0.9, 0.5)]

    def build_reservoir(self, case: Case) -> Reservoir:
        if case.matrix in BANDS:
            w_res = build_named_matrix(
                "band", self.n, zeta=self.get_zeta(case.matrix), edges=BANDS[case.matrix]
            )
        elif case.matrix == "neuron":
            w_res = build_named_matrix("uniform", 1)
        else:
            w_res = build_named_matrix(case.matrix, self.n)
        reservoir = build_paper_reservoir(w_res, case.gamma)
        # A device's slope is fixed, so alpha scales its input instead.
        return (
            reservoir.replace(beta=reservoir.beta * case.alpha) if case.noise == DEVICE_NOISE else reservoir
        )


PAPER = StudySize(tuple(_PAPER_NOISE_TERMS), 100, 200, 100, 1000, _PAPER_GAMMAS, (0.25, 0.5, 1.0, 2.0))
SMALL = StudySize((DEVICE_NOISE,), 30, 100, 50, 100, (0.0, 0.5, 0.8, 0.9), (0.25, 0.5, 1.0))


@dataclass(frozen=True, repr=False)
class EsnStudy:
    """The runs of `reproduce_esn`. A case is a named tuple (noise, matrix, gamma, alpha, signal).

    Printing it shows the verdicts.

    Attributes
    ----------
    size : StudySize
        The grid of parameters.
    seed : int
        The seed of the study.
    runs : dict
        The `EsnNoise` result of each case.
    theory : dict
        The `Prediction` of each case. It is empty if the device's model is not known.
    claims : list
        The paper's claims, each with the attributes `claim`, `verdict` and `why`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> study = hw.reproduce_esn("esn-study", seed=1)  # doctest: +SKIP
    >>> variances = {case: run.mean_variance for case, run in study.runs.items()}  # doctest: +SKIP
    """

    size: StudySize
    seed: int
    runs: dict[Case, EsnNoise]
    theory: dict[Case, Prediction]
    claims: list[Claim] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<EsnStudy: {len(self.runs)} runs, {len(self.claims)} claims, seed {self.seed}>"

    def __str__(self) -> str:
        return format_claims(self.claims)

    @property
    def steady_steps(self) -> slice:
        """The second period of the sine, after the initial transient."""
        return slice(self.size.steps // 2, None)

    def compute_variance(self, case: Case) -> float:
        """Return the variance, averaged over the steady steps.

        :meta private:
        """
        return float(self.runs[case].variance[self.steady_steps].mean())

    def compute_relative_error(self, case: Case, *, is_steady: bool = True) -> float:
        """Return the relative 95% error of the variance's mean over the steady half of the steps, or all.

        :meta private:
        """
        interval = self.runs[case].mean_variance_interval()
        return (interval.high - interval.low) / interval.value / (2**0.5 if is_steady else 2)

    def compute_variance_range(self, case: Case) -> tuple[float, float]:
        """Return the run's minimum and maximum variance over the steady steps.

        Theory selects the steps, because the maximum of many noisy estimates is biased upwards.

        :meta private:
        """
        order = np.argsort(self.theory[case].variance[self.steady_steps])
        variance = self.runs[case].variance[self.steady_steps][order]
        return float(variance[:2].mean()), float(variance[-6:].mean())


def _log_bench_time(device: Device, size: StudySize) -> None:
    neurons, cases = device.neurons, size.list_cases()
    counts = [1 if case.matrix == "neuron" else size.n for case in cases]
    seconds = size.steps * sum(neurons.estimate_step_duration(size.repeats, count) for count in counts)
    amount = f"{sum(counts) * size.steps * size.repeats:,} readings"
    if neurons.channel_count is not None:
        amount = f"{len(cases) * size.steps * size.repeats:,} frames"
    # Python prints only warnings by default.
    level = logging.WARNING if seconds > _MIN_WARNING_SECONDS else logging.INFO
    logging.getLogger("hwnoise").log(level, f"The study takes {amount} (about {format_duration(seconds)}).")


def run_study(run_directory: Path, seed: int, device: Device | None, twin: Device | None) -> EsnStudy:
    """Run every case, on the paper's emulated neurons if `device` is None, with a run file each."""
    size = PAPER if device is None else SMALL
    study, cases = EsnStudy(size, seed, {}, {}), size.list_cases()
    if device is not None and device.neurons.scarce_readings:
        _log_bench_time(device, size)
    for index, case in enumerate(cases):
        report_progress("reproduce esn", index, len(cases))
        # The seed omits the matrix: common random numbers keep sampling error out of comparisons.
        case_seed = derive_key(seed, case._replace(matrix="").filename) >> 1
        terms = dict.fromkeys(_PAPER_NOISE_TERMS.get(case.noise, ()), NOISE_INTENSITY)
        neurons = device or open_device("linear", seed=case_seed, alpha=case.alpha, **terms)
        reservoir = size.build_reservoir(case)
        inputs = generate_study_input(case.signal, size.steps, size.period)
        with watch_progress(None):
            out = run_directory / case.filename
            study.runs[case] = esn_noise(neurons, reservoir, inputs, repeats=size.repeats, out=out)
        if isinstance((model := twin or neurons).neurons, ModelledNeurons):
            try:
                study.theory[case] = predict_noise(model, reservoir, inputs, repeats=size.repeats)
            except DivergenceError as error:
                # The measurements remain valid, so only this case's curve is omitted.
                logging.getLogger("hwnoise").warning(f"{case.filename} has no theory. {error}")
                missing = np.full(size.steps, np.nan)
                study.theory[case] = Prediction(missing, missing, "first-order", (str(error),))
    return study
