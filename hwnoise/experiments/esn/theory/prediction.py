"""A reservoir's output noise without sampling."""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.device import Device
from hwnoise.device.modelled_neurons import require_model
from hwnoise.device.reservoir import Reservoir, validate_reservoir
from hwnoise.experiments.esn.moments import compute_snr
from hwnoise.experiments.esn.theory.first_order import compute_first_order_moments
from hwnoise.experiments.esn.theory.linear_model import LinearModel
from hwnoise.experiments.esn.theory.responses import compute_linear_moments
from hwnoise.kernels.pool import serial_blas
from hwnoise.physics.noise_terms import TERMS_BY_SETTING
from hwnoise.runfile.tables import Cell, Table

_MAX_ACCURATE_RATIO, _MAX_VALID_RATIO = 1.25, 2.0
"""The errors of a first-order variance, as factors, above which a step gets a note, and becomes NaN."""


@dataclass(frozen=True)
class Prediction:
    """The output's mean and variance from `predict_noise`, with the same shapes as those of `esn_noise`.

    Attributes
    ----------
    mean : numpy.ndarray
        The mean of the output at each step, in normalised units.
    variance : numpy.ndarray
        The variance of the output at each step, in normalised units squared.
    method : {"exact", "first-order"}
        A first-order prediction is valid if the noise is small on the scale of the transfer curve's
        curvature. At a step where its variance is wrong by more than a factor of 2, `mean` and `variance` are
        NaN.
    notes : tuple of str
        The steps at which first-order theory fails or is inaccurate. It is empty for a valid prediction.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> reservoir = hw.Reservoir(w_in=np.ones(10), w_res=hw.ring_matrix(10))
    >>> hw.predict_noise(hw.open_device("tanh", d_a=1e-4), reservoir, np.ones(5)).method
    'first-order'
    """

    mean: Array
    variance: Array
    method: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows: list[tuple[str, Cell]] = [
            ("variance, mean over steps", float(self.variance.mean())),
            ("variance at the last step", float(self.variance.flat[-1])),
        ]
        title = f"Predicted ESN noise: {len(self.variance):,} steps, {self.method} theory"
        return "\n\n".join([str(Table(title, ("quantity", "value"), rows)), *self.notes])

    @property
    def exact(self) -> bool:
        """Whether `method` is "exact"."""
        return self.method == "exact"

    @property
    def snr(self) -> Array:
        """The magnitude of the mean divided by the standard deviation, at each step."""
        return compute_snr(self.mean, self.variance)


def _build_prediction(mean: Array, variance: Array, ratios: Array, method: str) -> Prediction:
    """Mask and describe the steps whose `ratios`, the true over the predicted variance, are far from 1."""
    errors = np.maximum(ratios, 1 / ratios)
    is_invalid, notes = errors > _MAX_VALID_RATIO, []
    for mask, outcome in (
        (is_invalid, "fails, and the prediction is NaN,"),
        (~is_invalid & (errors > _MAX_ACCURATE_RATIO), "is inaccurate"),
    ):
        if (steps := np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))).size:
            ratio = float(f"{ratios[mask][errors[mask].argmax()]:.2g}")
            notes.append(
                f"First-order theory {outcome} at {len(steps):,} of {len(mask):,} steps, from step "
                f"{steps[0]:,}. At the worst, the true variance is about {ratio:,g} times the first-order "
                "one. Use esn_noise, or lower gamma or the noise."
            )
            logging.getLogger("hwnoise").warning(notes[-1])
    mean, variance = (np.where(is_invalid, np.nan, values) for values in (mean, variance))
    return Prediction(mean, variance, method, tuple(notes))


def predict_noise(device: Device, reservoir: Reservoir, inputs: ArrayLike, *, repeats: int = 1) -> Prediction:
    """Compute the mean and the variance of a reservoir's output from theory, without sampling error.

    The result is exact for unbounded linear neurons with white noise, and otherwise of first order in the
    noise. A first-order result is tested against a few nonlinear runs, and is NaN at the steps where it
    fails, as when noise switches the reservoir between stable states.

    Parameters
    ----------
    device : Device
        A preset or a twin with neurons.
    reservoir : Reservoir
        The network around those neurons.
    inputs : array_like
        The input series as [step] or [step, input], in normalised units.
    repeats : int, default 1
        The repeat count of the run to predict. It affects only the slow noise of multiplexed neurons, because
        it sets the duration of a step.

    Returns
    -------
    Prediction
        The `mean` and `variance` at each step, the `method` that gave them, and `notes` on its validity.

    Raises
    ------
    InputError
        If the device has no known model, or has a noise term that the theory does not include.
    DivergenceError
        If the reservoir's state grows without bound.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> reservoir = hw.Reservoir(w_in=np.ones(10), w_res=hw.uniform_matrix(10), gamma=0.5)
    >>> prediction = hw.predict_noise(hw.open_device("linear", d_a=0.1), reservoir, np.ones(3))
    >>> prediction.variance.round(4), prediction.exact
    (array([0.01  , 0.0125, 0.0131]), True)
    """
    neurons, series = require_model(device.neurons), validate_reservoir(reservoir).validate_inputs(inputs)
    model = neurons.model
    theory_by_term = {term.name or name: term.theory for name, term in TERMS_BY_SETTING.items()}
    theories = {theory_by_term[name]: name for name in model.list_active_terms()}
    if None in theories:
        raise InputError(f"predict_noise does not model {theories[None]}; disable it, or use esn_noise.")
    is_white = "first-order" not in theories and len(model.correlation_shares) < 2
    with serial_blas:
        if neurons.channels is not None:
            from hwnoise.experiments.esn.theory.channels import compute_channel_moments

            (mean, variance, ratios), exact = (
                compute_channel_moments(neurons, neurons.channels, reservoir, series),
                False,
            )
        elif model.transfer == "linear" and model.drive_range is None and is_white:
            mean, variance = compute_linear_moments(LinearModel(neurons, reservoir), series)
            ratios = np.ones_like(variance)
            # E|x| depends on the distribution of x, which is known only if x is deterministic.
            exact = not (model.d_s and (reservoir.gamma or model.d_drive))
        else:
            repeats, exact = validate_integer("repeats", repeats), False
            mean, variance, ratios = compute_first_order_moments(neurons, reservoir, series, repeats)
    shape = (len(series), *reservoir.w_out.shape[1:])
    mean, variance, ratios = (values.reshape(shape) for values in (mean, variance, ratios))
    return _build_prediction(mean, variance, ratios, "exact" if exact else "first-order")
