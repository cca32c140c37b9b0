"""`calibrate_recording` and its result."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hwnoise.calibration.recording_twin.check import Check, check_model
from hwnoise.calibration.recording_twin.fit import ModelFit, fit_model
from hwnoise.calibration.twin_file import TwinResult, decode_model, encode_model
from hwnoise.core.errors import InputError
from hwnoise.device.recording_model import HISTORY_STEPS, RecordingModel
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.experiments.recordings.input_structure import find_period
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.result import RecordingResult, describe_constant_nodes
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table, select_even_indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_STEPS, MAX_STEPS = 60, 20_000
MAX_NODES, MAX_INPUTS = 4096, 16
_MAX_VALUES = 2**24
"""The number of state values that a fit uses; later repeats and earlier steps add little to it."""
_HELD_OUT_FRACTION = 0.25
_PLOTTED_STEPS, _PLOTTED_NODES = 150, 3
_METRICS = ("state_nmse", "noise_fraction", "transfer_ratio", "variance_factor")
_PERIODIC_NOTE = "The recorded input is periodic, so the twin is fitted and checked on this waveform only."
_UPPER_BOUND_NOTE = (
    "Without repeats, the twin's noise includes the model's error, so the noise and any gain from "
    "reducing it are upper bounds."
)


class RecordingCalibration(RecordingResult, TwinResult):
    """The twin of a recording, and its check on held-out steps, from `calibrate_recording`.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(-1, 1, 200)
    >>> recording = hw.record_states(hw.open_device("tanh", d_a=1e-6, seed=1), inputs, node_count=3)
    >>> hw.calibrate_recording(recording).state_nmse < 0.1
    True
    """

    kind = "recording_calibration"
    internal_settings = ("notes", "checks", "unit", "plotted_nodes", *_METRICS)

    @property
    def checks(self) -> list[Check]:
        """Each held-out quantity as measured and as predicted, with the reason if the twin fails on it."""
        return [Check(*check) for check in self.settings["checks"]]

    @property
    def verdict(self) -> str:
        return "no-fit" if any(check.failure for check in self.checks) else "fits"

    @property
    def state_nmse(self) -> float:
        """The NMSE of the noise-free twin's states on the held-out steps, averaged over the nodes."""
        return float(self.settings["state_nmse"])

    @property
    def transfer_ratio(self) -> float:
        """The held-out NMSE of readouts trained on the twin, over that of readouts trained on the device."""
        return float(self.settings["transfer_ratio"])

    @cached_property
    def model(self) -> RecordingModel:
        """The fitted parameters, as the twin file stores them."""
        return decode_model(RecordingModel, self.get_array("model"))

    def build_twin(self) -> Twin:
        return Twin(
            format=FORMAT, version=FORMAT_VERSION, source=self.describe_provenance(), recording=self.model
        )

    def describe_provenance(self) -> dict[str, Any]:
        caveat = " ".join(note for note in self.notes if note in (_PERIODIC_NOTE, _UPPER_BOUND_NOTE))
        return super().describe_provenance() | ({"caveat": caveat} if caveat else {})

    @property
    def notes(self) -> list[str]:
        return [*(f"No fit: {check.failure}." for check in self.checks if check.failure), *super().notes]

    def summary(self) -> dict[str, Any]:
        checks = {check.quantity: check._asdict() for check in self.checks}
        return {"verdict": self.verdict, "checks": checks} | {name: self.settings[name] for name in _METRICS}

    def data_table(self) -> Table:
        rows = [(*check[:3], "fails" if check.failure else "passes") for check in self.checks]
        title = f"Twin of the recording on {self.settings['held_out']:,} held-out steps: {self.verdict}"
        return Table(title, ("quantity", "measured", "predicted", "check"), rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw held-out states of three nodes together with the noise-free twin's.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.calibration.recording_twin.figure import plot_states

        return plot_states(self, ax)

    def draw(self, figure: Figure) -> None:
        from hwnoise.calibration.recording_twin.figure import draw_panels

        draw_panels(self, figure)


def calibrate_recording(
    recording: Recording, *, washout: int | None = None, out: OutPath = None
) -> RecordingCalibration:
    """Fit a twin to a recorded reservoir: nonlinear dynamics with fading memory, and correlated noise.

    A first fit to three quarters of the steps is checked on the last quarter. The twin is then fitted to all.

    Parameters
    ----------
    recording : Recording
        A recording with at least 60 steps after the washout, of which the last 20,000 are used. Repeats
        separate the device's noise from the model's error.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    RecordingCalibration
        The `verdict` and the `checks` behind it. Its `save` method writes a twin that takes inputs, and gives
        states, in the recording's units.

    Raises
    ------
    InputError
        If the steps are too few, an input or every node is constant, or there are more than 4,096 nodes or 16
        inputs.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(-1, 1, 200)
    >>> recording = hw.record_states(hw.open_device("tanh", d_a=1e-6, seed=1), inputs, 2, node_count=3)
    >>> twin = hw.open_device(hw.calibrate_recording(recording).save("twin.toml"), seed=1)
    >>> hw.record_states(twin, inputs[:50]).states.shape
    (1, 50, 3)
    """
    washout = validate_recording(recording).resolve_washout(washout)
    _check_size(recording, washout)
    check_storage_capacity(0, out)
    used, start = _select_fitted_steps(recording, washout)
    boundary = used.step_count - round(_HELD_OUT_FRACTION * (used.step_count - start))
    with serial_blas:
        first_fit = fit_model(used, slice(start, boundary))
        test = check_model(first_fit, used, slice(start, boundary), slice(boundary, used.step_count))
        fit = fit_model(used, slice(start, used.step_count), first_fit.model.history)

    is_varying = np.isfinite(first_fit.node_scales)
    ranking = np.flatnonzero(is_varying)[np.argsort(test.node_nmse[is_varying])]
    nodes = ranking[select_even_indices(len(ranking), _PLOTTED_NODES)]
    traces = np.array([test.measured_states, test.predicted_states])[:, :_PLOTTED_STEPS, nodes]
    first_step = recording.step_count - used.step_count + boundary
    arrays = {
        "model": encode_model(fit.model),
        "series": Input(np.array(["measured", "twin"]), ("series",)),
        "step": Input(first_step + np.arange(traces.shape[1]), ("step",)),
        "states": Input(traces, ("series", "step", "plotted_node"), recording.state_unit or "1"),
        "node_nmse": Input(np.where(is_varying, test.node_nmse, np.nan), ("node",)),
        "memory_curve": Input(test.memory_curves, ("series", "delay")),
    }
    settings = {
        "washout": washout,
        "held_out": used.step_count - boundary,
        "checks": test.checks,
        "unit": recording.state_unit,
        "plotted_nodes": [recording.node_names[node] for node in nodes],
        "state_nmse": test.checks[0].measured,
        "noise_fraction": None if fit.model.model_error is None else float(fit.noise_fraction),
        "transfer_ratio": test.transfer_ratio,
        "variance_factor": fit.variance_factor,
    }
    notes = _build_notes(recording, fit, test.transfer_ratio)
    if (fitted_count := used.step_count - start) < recording.step_count - washout:
        notes.append(f"The fit uses the last {fitted_count:,} steps.")
    return RecordingCalibration.from_arrays(recording, settings, arrays, notes, out)


def _check_size(recording: Recording, washout: int) -> None:
    if (step_count := recording.step_count - washout) < MIN_STEPS:
        raise InputError(f"A twin needs {MIN_STEPS} steps after washout={washout:,}, not {step_count:,}.")
    counts = {"nodes": (recording.node_count, MAX_NODES), "inputs": (recording.input_count, MAX_INPUTS)}
    for name, (count, limit) in counts.items():
        if count > limit:
            raise InputError(f"A twin is limited to {limit:,} {name}, not {count:,}; select fewer {name}.")


def _select_fitted_steps(recording: Recording, washout: int) -> tuple[Recording, int]:
    """Return the part of `recording` that is fitted, after the inputs of its history, and its first step."""
    max_rows = _MAX_VALUES // recording.node_count
    step_count = min(recording.step_count - washout, MAX_STEPS, max_rows // min(recording.repeat_count, 2))
    used = recording.select_steps(max(0, recording.step_count - step_count - HISTORY_STEPS))
    names = {"input_names": used.input_names, "node_names": used.node_names}
    repeats = Recording(used.inputs, used.states[: max_rows // step_count], **names)  # type: ignore[arg-type]
    return repeats, used.step_count - step_count


def _build_notes(recording: Recording, fit: ModelFit, transfer_ratio: float) -> list[str]:
    notes = [f"Readouts trained on the twin have {transfer_ratio:.2f} times the NMSE on the device."]
    if find_period(recording) is not None:
        notes.append(_PERIODIC_NOTE)
    elif fit.model.model_error is None:
        notes.append(_UPPER_BOUND_NOTE)
    else:
        notes.append(
            f"Noise between repeats is {fit.noise_fraction:.2%} of the states' variance, and the model's "
            f"error {max(0, fit.residual_fraction - fit.noise_fraction):.2%}; averaging cannot reduce that."
        )
    return notes + describe_constant_nodes(recording, np.isfinite(fit.node_scales))
