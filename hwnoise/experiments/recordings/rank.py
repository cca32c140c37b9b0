"""`measure_rank`: the kernel rank and the generalisation rank of a recording."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer, validate_real
from hwnoise.experiments.recordings.components import decompose_states, select_window
from hwnoise.experiments.recordings.polynomials import InputPolynomials, fit_state_means, pad_terms
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.result import RecordingResult, describe_constant_nodes
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_STEPS, _MAX_DEGREE, _MAX_TERMS = 20_000, 9, 300


class Rank(RecordingResult):
    """The numbers of directions in which the standardised states vary, from `measure_rank`.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> rank = hw.measure_rank(recording)
    >>> rank.generalisation_rank <= rank.kernel_rank <= 10
    True
    """

    kind = "recording_rank"

    @property
    def singular_values(self) -> Array:
        """The singular values of the standardised states, as fractions of the largest."""
        return self.get_array("singular_values")

    @property
    def kernel_rank(self) -> int:
        """The rank over different input histories. A higher rank separates more of them."""
        return int(np.count_nonzero(self.singular_values > self.settings["threshold"]))

    @property
    def generalisation_rank(self) -> int:
        """The rank over histories with the same recent inputs. A lower rank generalises better."""
        count = np.count_nonzero(self.get_array("residual_singular_values") > self.settings["threshold"])
        return min(int(count), self.kernel_rank)

    @property
    def effective_rank(self) -> float:
        """The exponential of the entropy of the singular values, which needs no threshold."""
        fractions = self.singular_values / self.singular_values.sum()
        return float(np.exp(-fractions @ np.log(fractions)))

    def summary(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("kernel_rank", "generalisation_rank", "effective_rank")
        }

    def data_table(self) -> Table:
        rows = [(name.replace("_", " "), value) for name, value in self.summary().items()]
        title = f"Rank, at {self.settings['threshold']:g} of the largest singular value"
        return Table(title, ("quantity", "value"), rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the singular values and the threshold.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.recordings.figures import plot_singular_values

        spectra = self.singular_values, self.get_array("residual_singular_values")
        return plot_singular_values(*spectra, self.settings["threshold"], ax)


def measure_rank(
    recording: Recording,
    *,
    threshold: float = 0.01,
    recent_steps: int = 3,
    washout: int | None = None,
    out: OutPath = None,
) -> Rank:
    """Measure the kernel rank and the generalisation rank.

    The kernel rank counts the singular values of the standardised states. The generalisation rank counts
    those of the part of the states that a polynomial of the recent inputs does not explain: the variation
    between histories that end in the same inputs, which is older memory and noise.

    Parameters
    ----------
    recording : Recording
        The inputs and the states. Up to 20,000 steps of the first repeat are used.
    threshold : float, default 0.01
        The fraction of the states' largest singular value above which a direction counts.
    recent_steps : int, default 3
        The number of final inputs that similar histories have in common.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    Rank
        The `kernel_rank`, the `generalisation_rank`, the `effective_rank` and the `singular_values`.

    Raises
    ------
    InputError
        If the steps are too few, or all nodes are constant.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(-1, 1, 500)
    >>> hw.measure_rank(hw.Recording(inputs, np.c_[inputs, 2 * inputs, inputs**2])).kernel_rank
    2
    """
    recording, max_delay = validate_recording(recording), validate_integer("recent_steps", recent_steps) - 1
    if not 0 < (threshold := validate_real("threshold", threshold)) < 1:
        raise InputError(f"threshold must be between 0 and 1, not {threshold:g}.")
    check_storage_capacity(0, out)
    inputs, states, _ = select_window(recording, washout, max_delay, _MAX_STEPS)
    polynomials = InputPolynomials(inputs, _MAX_DEGREE)
    counts = np.cumsum([float(polynomials.count_terms(d, max_delay)) for d in range(1, _MAX_DEGREE + 1)])
    if counts[0] > len(states) / 2:
        raise InputError(
            f"recent_steps={recent_steps} of {recording.input_count:,} inputs requires "
            f"{2 * counts[0]:,.0f} steps after the washout, not {len(states):,}."
        )
    degree = max(1, int(np.count_nonzero(counts <= min(_MAX_TERMS, len(states) // 4))))
    groups = [pad_terms(polynomials.list_terms(d, 0, max_delay), degree) for d in range(1, degree + 1)]
    with serial_blas:
        components = decompose_states(states)
        means, dof = fit_state_means(polynomials, np.concatenate(groups), max_delay, states)
        residuals = (states - means) * (components.scales * np.sqrt((len(states) - 1) / dof))
        spectra = components.singular_values, np.linalg.svdvals(residuals)[: len(components.singular_values)]
    names = "singular_values", "residual_singular_values"
    arrays = {name: Input(s / spectra[0][0], ("component",)) for name, s in zip(names, spectra, strict=True)}
    notes = describe_constant_nodes(recording, components.scales > 0)
    if len(states) <= np.count_nonzero(components.scales):
        notes.append(
            f"The ranks are lower bounds, because the {len(states):,} steps are fewer than the nodes."
        )
    settings = {"threshold": threshold, "recent_steps": recent_steps, "steps": len(states)}
    return Rank.from_arrays(recording, settings, arrays, notes, out)
