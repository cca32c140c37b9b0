"""The test of a fitted model on later steps: its states, and the scores of readouts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.calibration.recording_twin.fit import ModelFit
from hwnoise.calibration.recording_twin.noise import PROBE_LAG_COUNT, build_probes
from hwnoise.core.types import Array
from hwnoise.device.recording_model import RecordingSettings, build_windows
from hwnoise.device.recording_twin import RecordingTwin
from hwnoise.experiments.esn.tasks.readout import compute_squared_correlations
from hwnoise.experiments.recordings.readouts import LinearReadout, ReadoutProblem
from hwnoise.experiments.recordings.recording import Recording

_SIMULATION_COUNT = 4
_MAX_STEPS = 6000
_MAX_STATE_NMSE = 0.8
_MAX_MODEL_ERROR_FRACTION = 0.3
_STATE_FACTOR, _NMSE_FACTOR, _CAPACITY_FACTOR = 3.0, 2.0, 1.3
_NMSE_FLOOR, _CAPACITY_FLOOR = 0.003, 0.3
"""Added to both sides of a ratio, so that a difference between two negligible values passes."""


class Check(NamedTuple):
    """One comparison of a recording with its twin, on held-out steps.

    Attributes
    ----------
    quantity : str
        The name of what was compared.
    measured : float
        Its value for the recording.
    predicted : float
        Its value for the twin.
    failure : str
        Why the twin fails this check, or "" if it passes.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(-1, 1, 200)
    >>> recording = hw.record_states(hw.open_device("tanh", d_a=1e-6, seed=1), inputs, node_count=3)
    >>> hw.calibrate_recording(recording).checks[0].failure
    ''
    """

    quantity: str
    measured: float
    predicted: float
    failure: str


@dataclass(frozen=True)
class HeldOutTest:
    checks: list[Check]
    measured_states: Array
    """[step, node], of the first repeat."""
    predicted_states: Array
    """[step, node], without noise."""
    node_nmse: Array
    memory_curves: Array
    """The squared correlation by delay, measured and then predicted."""
    transfer_ratio: float
    """The NMSE on real states of readouts trained on the twin, relative to readouts trained on them."""


def check_model(fit: ModelFit, recording: Recording, train: slice, test: slice) -> HeldOutTest:
    """Compare the `test` steps with a simulation from the inputs alone. `fit` has seen only `train`."""
    train = slice(max(train.start, train.stop - _MAX_STEPS), train.stop)
    test = slice(test.start, min(test.stop, test.start + _MAX_STEPS))
    inputs, real = recording.inputs[: test.stop], recording.states[:1, : test.stop]
    twin = RecordingTwin(fit.model, RecordingSettings(extrapolate=True))
    noise_free = twin.disable_terms(*twin.noise_terms).start_sequence(0, 1).acquire_states(inputs).values[0]
    simulated = twin.start_sequence(0, _SIMULATION_COUNT).acquire_states(inputs).values

    node_nmse = np.mean(((real[0, test] - noise_free[test]) / fit.node_scales) ** 2, axis=0)
    checks = _check_states(fit, float(node_nmse[np.isfinite(fit.node_scales)].mean()))

    probes = build_probes(build_windows(fit.model.standardise_inputs(inputs))[train.start :])
    probes = np.pad(probes, ((train.start, 0), (0, 0)))
    readouts = [
        ReadoutProblem(states[None, train], probes[train]).fit_readout() for states in (*real, *simulated)
    ]

    def score_readout(readout: LinearReadout, states: Array) -> Array:
        """Return each probe's NMSE and squared correlation."""
        predictions, targets = readout.predict_targets(states[None, test])[0], probes[test]
        nmse = np.mean((predictions - targets) ** 2, axis=0) / targets.var(axis=0).clip(1e-12)
        return np.array([nmse.clip(1e-300), compute_squared_correlations(predictions, targets)])

    nmse, correlation = np.stack([*map(score_readout, readouts, (*real, *simulated), strict=True)], axis=1)
    transferred = np.array([score_readout(readout, real[0])[0] for readout in readouts[1:]])
    delay_count = PROBE_LAG_COUNT * recording.input_count
    memory = correlation[:, :delay_count].reshape(len(nmse), PROBE_LAG_COUNT, -1).sum(axis=2)
    checks.append(
        _check_score("memory capacity, delays 1 to 10", memory[:, 1:11].sum(axis=1), is_capacity=True)
    )
    for name, columns in (
        ("delayed inputs", nmse[:, :delay_count]),
        ("input products", nmse[:, delay_count:]),
    ):
        checks.append(_check_score(f"readout NMSE, {name}", np.exp(np.log(columns).mean(axis=1))))
    memory_curves = np.array([memory[0], memory[1:].mean(axis=0)])
    transfer_ratio = float(np.exp(np.log(transferred / nmse[0]).mean()))
    return HeldOutTest(checks, real[0, test], noise_free[test], node_nmse, memory_curves, transfer_ratio)


def _check_states(fit: ModelFit, state_nmse: float) -> list[Check]:
    failure, expected = "", fit.residual_fraction
    if state_nmse + _NMSE_FLOOR > _STATE_FACTOR * (expected + _NMSE_FLOOR):
        failure = (
            f"the state NMSE rises from {expected:.3g} to {state_nmse:.3g} in the held-out steps, "
            "so the device drifted or switched, or the input changed"
        )
    elif state_nmse > _MAX_STATE_NMSE:
        failure = (
            f"the input's history does not predict the states (NMSE {state_nmse:.3g}); "
            "check the input column, its alignment with the states, and drift"
        )
    elif state_nmse - fit.noise_fraction > _MAX_MODEL_ERROR_FRACTION:
        failure = (
            f"the state NMSE is {state_nmse:.3g}, but the repeats differ by only {fit.noise_fraction:.3g}, "
            "so the model misses repeatable dynamics"
        )
    return [Check("state NMSE", state_nmse, expected, failure)]


def _check_score(quantity: str, scores: Array, *, is_capacity: bool = False) -> Check:
    """Test scores[0], which is measured, against the simulated scores after it."""
    floor, factor = (_CAPACITY_FLOOR, _CAPACITY_FACTOR) if is_capacity else (_NMSE_FLOOR, _NMSE_FACTOR)
    logarithms, measured, predicted = np.log(scores + floor), float(scores[0]), float(scores[1:].mean())
    passes = abs(logarithms[0] - logarithms[1:].mean()) <= np.log(factor) + logarithms[1:].std(ddof=1)
    failure = "" if passes else f"the {quantity} is {measured:.3g}, but the twin predicts {predicted:.3g}"
    return Check(quantity, measured, predicted, failure)
