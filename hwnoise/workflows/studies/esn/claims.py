"""The ESN paper's claims, each judged from the runs of a study.

The paper's claims are read from plots, so equality here means within 10%. At the paper's size that is several
times the sampling error. On a device it is not, so a claim whose 95% interval spans its threshold is
"not shown".
"""

import math
from collections.abc import Iterator

import numpy as np

from hwnoise.core.types import Array
from hwnoise.workflows.studies.esn.measurements import DEVICE_NOISE, NOISE_INTENSITY, Case, EsnStudy
from hwnoise.workflows.studies.verdicts import Claim, Verdict, combine_verdicts, to_verdict

_TOLERANCE = 0.1


def _judge_below(value: float, threshold: float, error: float) -> Verdict:
    """Return whether `value`, whose 95% interval has the half-width `error`, is below `threshold`."""
    return "not shown" if abs(value - threshold) < error else to_verdict(value < threshold)


def _judge_unity(*ratios: float, error: float = 0.0) -> Verdict:
    """Return whether all `ratios`, with the relative 95% `error`, equal 1 within the tolerance."""
    parts = [_judge_below(abs(ratio - 1), _TOLERANCE, error * ratio) for ratio in ratios]
    return combine_verdicts(parts)


def _compute_sampling_error(study: EsnStudy, *cases: Case, is_steady: bool = True) -> float:
    """Return the relative 95% error of a ratio of the variances of `cases`; 0 at the paper's size."""
    if DEVICE_NOISE not in study.size.noises:
        return 0.0
    return math.hypot(*(study.compute_relative_error(case, is_steady=is_steady) for case in cases))


def _format_error(error: float) -> str:
    return f", to within {error:.0%}" if error else ""


def _average_by_input(study: EsnStudy, noise: str, quantity: str, alpha: float = 1.0) -> Array:
    """Return one neuron's `quantity`, averaged over weak (|input| <= 0.5) and over strong inputs."""
    run = study.runs[Case(noise, "neuron", 0, alpha, "random")]
    values = run.variance / run.mean**2 if quantity == "relative_variance" else np.abs(getattr(run, quantity))
    is_strong = np.abs(run.inputs) > 0.5
    return np.array([values[~is_strong].mean(), values[is_strong].mean()])


def _judge_single_neuron(study: EsnStudy) -> Iterator[Claim]:
    additive, multiplicative, mixed = (
        _average_by_input(study, name, "variance") for name in study.size.noises
    )
    verdict = _judge_unity(*additive / NOISE_INTENSITY)
    reason = f"{additive[0]:.4f} for weak inputs and {additive[1]:.4f} for strong ones."
    yield Claim("Additive noise gives one neuron a constant variance D_A", verdict, reason)

    relative = _average_by_input(study, "multiplicative", "relative_variance")
    verdict = _judge_unity(*relative / NOISE_INTENSITY)
    reason = f"The ratio is {relative.mean():.4f}. Equations 5 and 6 write D_A where D_M is meant."
    yield Claim("Multiplicative noise gives a variance of D times the squared mean", verdict, reason)

    ratios = mixed / (additive + multiplicative)
    reason = f"The mixed variance is {ratios.mean():.3f} times the sum."
    yield Claim("Under mixed noise the variances add", _judge_unity(*ratios), reason)

    weak, strong = additive / mixed
    reason = f"mean / variance falls to {weak:.2f} for weak inputs and {strong:.2f} for strong ones; "
    reason += "it halves only at an output of 1."
    yield Claim("Mixed noise halves the SNR", _judge_unity(2 * weak, 2 * strong), reason)

    (weak, strong), snr = (_average_by_input(study, "multiplicative", name) for name in ("paper_snr", "snr"))
    verdict = _judge_unity(weak / strong)
    reason = f"It is {weak:.0f} for weak inputs and {strong:.0f} for strong ones. "
    reason += f"What is constant is |mean| / sigma: {snr[0]:.1f} and {snr[1]:.1f}."
    yield Claim("Under multiplicative noise the SNR, mean / variance, is constant", verdict, reason)

    gain = np.divide(*(_average_by_input(study, "additive", "paper_snr", alpha)[1] for alpha in (2.0, 1.0)))
    reason = f"Doubling alpha multiplies it by {gain:.2f}; it is the variance that stays the same."
    yield Claim("The slope alpha has no effect on the SNR under additive noise", _judge_unity(gain), reason)


def _judge_paper_network(study: EsnStudy) -> Iterator[Claim]:
    variance = study.compute_variance(Case("additive", "uniform", 0.9))
    reason = f"It is {variance:.2e} under additive noise."
    yield Claim("At gamma = 0.9 the variance reaches about 5e-4", _judge_unity(variance / 5e-4), reason)

    at_half_slope = study.compute_variance(Case("additive", "uniform", 0.9, 0.5))
    verdict = _judge_unity(at_half_slope / variance)
    reason = f"At gamma = 0.9 the variance is {variance:.2e} with alpha = 1 "
    reason += f"and {at_half_slope:.2e} with alpha = 0.5."
    yield Claim("alpha has no effect on how additive noise accumulates", verdict, reason)

    ratios = [
        study.compute_variance_range(Case("multiplicative", "uniform", gamma))[1]
        / study.compute_variance(Case("additive", "uniform", gamma))
        for gamma in (0.5, 0.9)
    ]
    claim = "With a uniform matrix, the multiplicative peak equals the additive level"
    reason = f"Their ratio is {ratios[0]:.2f} at gamma = 0.5 and {ratios[1]:.2f} at 0.9"
    yield Claim(claim, _judge_unity(*ratios), f"{reason}, where memory smooths the sine.")


def _compare_with_uniform(study: EsnStudy, matrix: str, *, expect_lower: bool = False) -> tuple[Verdict, str]:
    """Return whether the variance with `matrix` equals the uniform matrix's, or is lower, and the reason."""
    pairs = {
        name: (Case(name, matrix, 0.9), Case(name, "uniform", 0.9)) for name in study.size.separate_noises
    }
    ratios = {noise: study.compute_variance(a) / study.compute_variance(b) for noise, (a, b) in pairs.items()}
    reason = "At gamma = 0.9 its variance over the uniform matrix's is "
    reason += " and ".join(f"{ratio:.2f} under {noise} noise" for noise, ratio in ratios.items())
    error, maximum = (
        max(_compute_sampling_error(study, *pair) for pair in pairs.values()),
        max(ratios.values()),
    )
    if expect_lower:
        verdict = _judge_below(maximum, 1 - _TOLERANCE, error * maximum)
    else:
        verdict = _judge_unity(*ratios.values(), error=error)
    return verdict, f"{reason}{_format_error(error)}."


def _judge_exponential_growth(study: EsnStudy) -> Claim:
    gammas = np.array(study.size.gammas)
    cases = [Case(study.size.noises[0], "uniform", gamma) for gamma in study.size.gammas]
    log_variance = np.log([study.compute_variance(case) for case in cases])
    errors = np.array([_compute_sampling_error(study, case) for case in cases])
    design = np.vander(gammas, 2)
    projection = np.eye(len(gammas)) - design @ np.linalg.pinv(design)
    misfit = np.ptp(projection @ log_variance) / 2
    # The misfit is half the difference of two residuals; its error is the largest of any such pair.
    misfit_error = np.linalg.norm((projection[:, None] - projection) * errors, axis=-1).max() / 2
    log_growth, growth_error = log_variance[-1] - log_variance[0], math.hypot(errors[0], errors[-1])
    parts = (
        _judge_below(misfit, math.log1p(_TOLERANCE), misfit_error),
        _judge_below(0, log_growth, growth_error),
    )
    theory_misfit = np.ptp(log_variance + np.log(1 - gammas**2)) / 2
    reason = f"An exponential misses by up to {np.expm1(misfit):.0%}"
    reason += f" ± {misfit_error:.0%}" if misfit_error else ""
    reason += f", and 1 / (1 - gamma^2) by {np.expm1(theory_misfit):.0%}. From gamma = {gammas[0]:g} to "
    reason += (
        f"{gammas[-1]:g} the variance is multiplied by {np.exp(log_growth):.2f}{_format_error(growth_error)}."
    )
    return Claim("The variance grows exponentially with gamma", combine_verdicts(parts), reason)


def _judge_any_network(study: EsnStudy) -> Iterator[Claim]:
    cases = [Case(study.size.noises[0], matrix, signal="random") for matrix in ("neuron", "uniform")]
    ratio, n = study.runs[cases[0]].mean_variance / study.runs[cases[1]].mean_variance, study.size.n
    error = _compute_sampling_error(study, *cases, is_steady=False)
    reason = f"{n} neurons divide it by {ratio:.1f}{_format_error(error)}."
    yield Claim(
        "Without memory, N neurons divide the variance by N", _judge_unity(ratio / n, error=error), reason
    )
    yield _judge_exponential_growth(study)

    claim = "A random positive matrix of mean 1/N behaves like the uniform one"
    yield Claim(claim, *_compare_with_uniform(study, "positive"))
    yield Claim("A narrow band behaves like the uniform matrix", *_compare_with_uniform(study, "narrow"))

    verdict, reason = _compare_with_uniform(study, "wide", expect_lower=True)
    reason += " Its edge rows sum to less than one, which attenuates both signal and noise."
    yield Claim("A wide band, cut at the matrix's edges, accumulates less noise", verdict, reason)
    claim = "So does a wide band whose rows and columns all sum to one, as the text defines it"
    yield Claim(claim, *_compare_with_uniform(study, "wrapped", expect_lower=True))


def judge_claims(study: EsnStudy) -> list[Claim]:
    """Return the verdicts. On a device, omit the claims that require switching individual noise terms."""
    if DEVICE_NOISE not in study.size.noises:
        return [*_judge_single_neuron(study), *_judge_paper_network(study), *_judge_any_network(study)]
    if all(run.mean_variance > 0 for run in study.runs.values()):
        return list(_judge_any_network(study))
    return [Claim("Any claim about noise", "not shown", "The output does not vary between repeats.")]
