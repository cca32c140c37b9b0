"""`calibrate_multiplier` and its result."""

from dataclasses import astuple
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.calibration.multiplier.fit import FOLD_COUNT, MultiplierFit, fit_multiplier
from hwnoise.calibration.twin_file import TwinResult, decode_model, encode_model
from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_list
from hwnoise.core.intervals import Interval, describe_variance
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.keys import KeySource
from hwnoise.device.multiplier_model import CROSSTALK_PATHS, MultiplierModel
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.experiments.recordings.recording import Recording
from hwnoise.experiments.recordings.result import RecordingResult, format_names
from hwnoise.kernels.pool import serial_blas
from hwnoise.physics.white_noise import LAW_TERMS
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table, select_even_indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CHANNELS, MAX_WEIGHTS = 2048, 2**19
_ROUNDING_ERROR = 1e-9
_MIN_SAMPLES, _PLOTTED_SAMPLES = 30, 500
_MAX_UNEXPLAINED_FRACTION, _MAX_OUTLIER_FRACTION, _MAX_BLOCK_RATIO = 0.5, 0.05, 10.0


class MultiplierCalibration(RecordingResult, TwinResult):
    """The twin of a recorded multiplier, from `calibrate_multiplier`, in the units of the recording.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> rng = np.random.default_rng(0)
    >>> inputs = rng.uniform(-1, 1, (500, 2))
    >>> hw.calibrate_multiplier(inputs, rng.normal(inputs @ [[1, 3], [2, 4]], 0.01)).matrix.round(1)
    array([[1., 2.],
           [3., 4.]])
    """

    kind = "multiplier_calibration"
    internal_settings = ("notes", "failure", "errors", "law", "output_deviation")

    @cached_property
    def model(self) -> MultiplierModel:
        """The fitted parameters, as the twin file stores them."""
        return decode_model(MultiplierModel, self.get_array("model"))

    @property
    def verdict(self) -> str:
        return "no-fit" if self.settings["failure"] else "fits"

    @cached_property
    def matrix(self) -> Array:
        """The effective matrix [output, input]."""
        return self.model.compute_matrix(self.model.levels)

    @property
    def errors(self) -> dict[str, float]:
        """The root-mean-square output error from each cause."""
        return dict(self.settings["errors"])

    @property
    def crosstalk(self) -> dict[str, float]:
        """The fraction that leaks along each significant path, such as "output +1"."""
        return {
            path: value for path, value in zip(CROSSTALK_PATHS, self.model.crosstalk, strict=True) if value
        }

    @property
    def noise_covariance(self) -> Array:
        """The covariance of the noise as [output, output], averaged over the recorded samples."""
        return self.get_array("noise_covariance")

    @property
    def d_a(self) -> Interval:
        """The additive variance D_A of the outputs."""
        return Interval(*self.settings["law"]["d_a"])

    @property
    def d_s(self) -> Interval:
        """The shot-noise coefficient D_S of the outputs."""
        return Interval(*self.settings["law"]["d_s"])

    @property
    def d_m(self) -> Interval:
        """The multiplicative coefficient D_M of the outputs."""
        return Interval(*self.settings["law"]["d_m"])

    def predict_outputs(self, inputs: ArrayLike) -> Array:
        """Return the outputs that the device would give without noise.

        Parameters
        ----------
        inputs : array_like
            The input vectors, as [sample, input].

        Returns
        -------
        numpy.ndarray
            The outputs, as [sample, output].
        """
        array, input_count = validate_array("inputs", inputs), self.matrix.shape[1]
        if array.ndim == input_count == 1:
            array = array[:, None]
        if array.ndim != 2 or array.shape[1] != input_count:
            raise InputError(f"inputs must have shape (samples, {input_count}), not {array.shape}.")
        return self.model.predict_outputs(array, self.matrix)

    def simulate_outputs(self, inputs: ArrayLike, seed: int | None = None) -> Array:
        """Return the outputs that the device would give, with its noise.

        Parameters
        ----------
        inputs : array_like
            The input vectors, as [sample, input].
        seed : int, optional
            The seed of the noise. By default each call draws new noise.

        Returns
        -------
        numpy.ndarray
            The outputs, as [sample, output].
        """
        return self.model.add_residuals(self.predict_outputs(inputs), KeySource(seed).fresh())

    def build_twin(self) -> Twin:
        source = self.describe_provenance()
        return Twin(format=FORMAT, version=FORMAT_VERSION, source=source, multiplier=self.model)

    def summary(self) -> dict[str, Any]:
        law = {name: getattr(self, name) for name in LAW_TERMS}
        return {"verdict": self.verdict, "errors": self.errors, "crosstalk": self.crosstalk} | law

    def data_table(self) -> Table:
        deviation = self.settings["output_deviation"]
        rows = [(cause, error, 100 * error / deviation) for cause, error in self.errors.items()]
        columns = ("cause", "rms error", "% of the outputs' standard deviation")
        return Table(f"Errors of the multiplier: {self.verdict}", columns, rows)

    def tables(self) -> list[Table]:
        law = [(name.upper(), describe_variance(getattr(self, name))) for name in LAW_TERMS]
        tables = [self.data_table(), Table("Noise law, with 95% intervals", ("term", "value"), law)]
        crosstalk = Table("Crosstalk", ("path", "fraction"), list(self.crosstalk.items()))
        return [*tables, crosstalk] if crosstalk.rows else tables

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the output error from each cause.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.calibration.multiplier.figure import plot_errors

        return plot_errors(self.errors, ax)

    def draw(self, figure: Figure) -> None:
        from hwnoise.calibration.multiplier.figure import draw_panels

        draw_panels(self, self.model, figure)


def calibrate_multiplier(
    inputs: ArrayLike | Recording,
    outputs: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    out: OutPath = None,
) -> MultiplierCalibration:
    """Fit a twin to recorded products: static matrix error, crosstalk, nonlinearity and correlated noise.

    Parameters
    ----------
    inputs : array_like or Recording
        The input vectors as [sample, input], in any unit and in the order of acquisition. A `Recording`
        supplies its states as `outputs`.
    outputs : array_like, optional
        The measured products as [sample, output], or [repeat, sample, output] if the inputs were replayed.
        They are required unless `inputs` is a `Recording`.
    weights : array_like, optional
        The programmed matrix [output, input], at any scale. Static error and crosstalk are relative to it;
        without it, the fitted matrix counts as the programmed one.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    MultiplierCalibration
        The effective `matrix`, the `errors` by cause, the noise and a `verdict`. Its `save` method writes a
        twin that multiplies by any weights.

    Raises
    ------
    InputError
        If the shapes disagree, a value is missing, the samples are too few, the outputs are unrelated to
        `weights`, or there are more than 2,048 channels or 524,288 weights.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> rng = np.random.default_rng(0)
    >>> inputs, weights = rng.uniform(-1, 1, (500, 4)), rng.uniform(-1, 1, (3, 4))
    >>> fit = hw.calibrate_multiplier(inputs, rng.normal(inputs @ weights.T, 0.01), weights)
    >>> round(fit.errors["noise"], 2), fit.simulate_outputs(inputs, seed=1).shape
    (0.01, (500, 3))
    """
    recording = _build_recording(inputs, outputs)
    matrix = None if weights is None else validate_array("weights", weights)
    _check_sizes(recording, matrix)
    check_storage_capacity(0, out)
    readings = recording.states.astype(np.float64)
    with serial_blas:
        fit = fit_multiplier(recording.inputs, readings, matrix)
    used_inputs, readings = recording.inputs[fit.is_used], readings[:, fit.is_used]
    noise = fit.residuals
    if (repeat_count := len(readings)) > 1:
        noise = np.concatenate(readings - readings.mean(axis=0)) * (repeat_count / (repeat_count - 1)) ** 0.5
    errors = _compute_errors(fit, used_inputs, noise, repeat_count, has_weights=matrix is not None)
    deviation = float(np.sqrt(readings.var(axis=(0, 1)).mean()))
    failure = _find_failure(fit, errors, deviation)

    rows = select_even_indices(len(used_inputs), _PLOTTED_SAMPLES)
    arrays = {
        "model": encode_model(fit.model),
        "noise_covariance": Input(noise.T @ noise / len(noise), ("output", "other_output")),
        "predicted": Input((readings.mean(axis=0) - fit.residuals)[rows], ("sample", "output")),
        "measured": Input(readings[0, rows], ("sample", "output")),
    }
    law = {name: astuple(interval) for name, interval in fit.law.items()}
    settings = {"failure": failure, "errors": errors, "law": law, "output_deviation": deviation}
    notes = [f"No fit: {failure}."] if failure else []
    if len(outliers := np.flatnonzero(~fit.is_used)):
        listed = format_list(outliers.tolist(), 8)
        notes.append(f"{len(outliers):,} samples are outliers and are excluded: index {listed}.")
    if dead_names := [recording.node_names[index] for index in np.flatnonzero(fit.is_dead)]:
        notes.append(f"These outputs do not respond to the inputs: {format_names(dead_names)}.")
    if repeat_count == 1:
        notes.append("Without repeats, the noise includes the model's error, and is an upper bound.")
    if matrix is None:
        notes.append(
            "Without weights, the static error and the crosstalk are unknown, and the twin has none."
        )
    return MultiplierCalibration.from_arrays(recording, settings, arrays, notes, out)


def _build_recording(inputs: ArrayLike | Recording, outputs: ArrayLike | None) -> Recording:
    if isinstance(inputs, Recording) != (outputs is None):
        raise InputError(
            "Pass either inputs and outputs, or one Recording that holds both; "
            f"inputs is of the type {type(inputs).__name__}, and outputs of {type(outputs).__name__}."
        )
    if isinstance(inputs, Recording):
        return inputs
    vectors, products = validate_array("inputs", inputs), validate_array("outputs", outputs)  # type: ignore[arg-type]
    if vectors.ndim not in (1, 2) or products.shape[-2:][:1] != (len(vectors),) or products.ndim > 3:
        raise InputError(
            "inputs must be [sample, input], and outputs [sample, output] or [repeat, sample, output], not "
            f"shapes {vectors.shape} and {products.shape}."
        )
    return Recording(vectors, products)


def _check_sizes(recording: Recording, weights: Array | None) -> None:
    shape = recording.node_count, recording.input_count
    if max(shape) > MAX_CHANNELS or shape[0] * shape[1] > MAX_WEIGHTS:
        raise InputError(
            f"A matrix of shape {shape} exceeds {MAX_CHANNELS:,} channels or {MAX_WEIGHTS:,} weights."
        )
    if weights is not None and weights.shape != shape:
        raise InputError(f"weights must have shape {shape}, which is [output, input], not {weights.shape}.")
    if recording.step_count < (required := max(_MIN_SAMPLES, 2 * shape[1])):
        raise InputError(
            f"{shape[1]:,} inputs need at least {required:,} samples, not {recording.step_count:,}."
        )
    for name, values in (("inputs", recording.inputs), ("outputs", recording.states[0])):
        if not np.ptp(values, axis=0).any():
            raise InputError(f"{name} is the same in every sample.")


def _compute_errors(
    fit: MultiplierFit, inputs: Array, noise: Array, repeat_count: int, *, has_weights: bool
) -> dict[str, float]:
    """Return the rms change of the outputs, apart from gain and offset, when one cause is removed."""
    model, errors = fit.model, {}
    matrix = model.compute_matrix(model.levels)
    outputs = model.predict_outputs(inputs, matrix)
    variants = {"nonlinearity": (matrix, 0.0)}
    if has_weights:
        variants["static error"] = model.compute_matrix(model.levels, static_scale=0), 1.0
        variants["crosstalk"] = model.compute_matrix(model.levels, crosstalk_scale=0), 1.0
    for cause, variant in variants.items():
        ideal = model.predict_outputs(inputs, *variant)
        ideal -= ideal.mean(axis=0)
        gains = np.sum(ideal * outputs, axis=0) / np.sum(ideal**2, axis=0).clip(1e-300)
        error = float(np.sqrt((outputs - gains * ideal).var(axis=0).mean()))
        errors[cause] = error if error > _ROUNDING_ERROR * outputs.std() else 0.0
    errors["noise"] = float(np.sqrt(np.mean(noise**2)))
    if repeat_count > 1:
        errors["model error"] = float(
            max(0, np.mean(fit.residuals**2) - errors["noise"] ** 2 / repeat_count) ** 0.5
        )
    return errors


def _find_failure(fit: MultiplierFit, errors: dict[str, float], deviation: float) -> str:
    if (fraction := 1 - fit.is_used.mean()) > _MAX_OUTLIER_FRACTION:
        return f"{fraction:.0%} of the samples are outliers, so the device switched or has spikes"
    if (fraction := np.mean(fit.residuals**2) / deviation**2) > _MAX_UNEXPLAINED_FRACTION:
        return f"{min(fraction, 1):.0%} of the outputs' variance is unexplained; check the row order"
    if errors.get("model error", 0) > max(2 * errors["noise"], 0.01 * deviation):
        return "the residuals repeat, so the device has a nonlinearity or a memory that the model lacks"
    blocks = np.array_split(fit.residuals, FOLD_COUNT)
    variances = np.array([np.mean(block**2) for block in blocks]) + (1e-3 * deviation) ** 2
    drift = sum(len(block) * np.mean(block.mean(axis=0) ** 2) for block in blocks) / len(fit.residuals)
    if variances.max() > _MAX_BLOCK_RATIO * variances.min() or drift > 0.5 * variances.mean():
        return "the residuals change during the recording, so the device drifted or switched"
    return ""
