"""`measure_consistency`: how reproducibly each node responds to the same inputs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.residuals import subtract_repeat_mean
from hwnoise.experiments.recordings.result import RecordingResult, describe_constant_nodes
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Consistency(RecordingResult):
    """How well each node repeats its response, from `measure_consistency`.

    The arrays have one value per node. The ratios of a constant node are NaN.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> hw.measure_consistency(recording).snr_db.shape
    (10,)
    """

    kind = "recording_consistency"

    @property
    def signal_variance(self) -> Array:
        """The variance of the part of the states that repeats, in their squared unit."""
        return self.get_array("signal_variance")

    @property
    def noise_variance(self) -> Array:
        """The variance between the repeats, in the squared unit of the states."""
        return self.get_array("noise_variance")

    @property
    def consistency(self) -> Array:
        """The correlation between two repeats, which is the fraction of the variance that is signal."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.signal_variance / (self.signal_variance + self.noise_variance))

    @property
    def snr(self) -> Array:
        """The signal variance divided by the noise variance; infinite without noise."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(self.signal_variance / self.noise_variance)

    @property
    def snr_db(self) -> Array:
        """The signal-to-noise ratio in decibels."""
        with np.errstate(divide="ignore"):
            return np.asarray(10 * np.log10(self.snr))

    @property
    def pooled(self) -> float:
        """The consistency of the variances summed over the nodes."""
        return float(self.signal_variance.sum() / (self.signal_variance + self.noise_variance).sum())

    @property
    def repeat_count(self) -> int:
        """The number of repeats, or of cycles of a periodic input, that were compared."""
        return int(self.settings["repeat_count"])

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("pooled", "repeat_count", "consistency", "snr")}

    def _list_rows(self) -> list[tuple[Any, ...]]:
        columns = self.get_array("node"), self.consistency, self.snr_db
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def data_table(self) -> Table:
        return Table("Consistency of each node", ("node", "consistency", "SNR (dB)"), self._list_rows())

    def tables(self) -> list[Table]:
        ranked = sorted((row for row in self._list_rows() if not np.isnan(row[1])), key=lambda row: row[1])
        positions = {"worst": 0, "median": len(ranked) // 2, "best": -1}
        rows: list[tuple[Any, ...]] = [("all, pooled", self.pooled, None)]
        rows += [(f"{name}: {ranked[index][0]}", *ranked[index][1:]) for name, index in positions.items()]
        return [Table(f"Consistency over {self.repeat_count:,} repeats", self.data_table().columns, rows)]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each node's signal-to-noise ratio.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.recordings.figures import plot_snr

        return plot_snr(self.snr_db, f"Pooled consistency {self.pooled:.4f}", ax)


def measure_consistency(
    recording: Recording, *, washout: int | None = None, out: OutPath = None
) -> Consistency:
    """Measure each node's consistency and signal-to-noise ratio.

    Parameters
    ----------
    recording : Recording
        A recording with at least 2 repeats, or with a periodic input, whose period is detected if it is not
        stated.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    Consistency
        Each node's `consistency` and `snr`, and the consistency `pooled` over the nodes.

    Raises
    ------
    InputError
        If no input is repeated, or all nodes are constant.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> hw.measure_consistency(recording).pooled > 0.99
    True
    """
    check_storage_capacity(0, out)
    if (residuals := subtract_repeat_mean(validate_recording(recording), washout)) is None:
        raise InputError(
            "Consistency requires 2 or more repeats, or a periodic input (period=), but the recording has "
            "one repeat and no period; measure_noise bounds its noise."
        )
    if not (is_varying := residuals.signal_variance + residuals.noise_variance > 0).any():
        raise InputError(f"All {recording.node_count:,} nodes are constant after the washout.")
    unit = f"({recording.state_unit})^2" if recording.state_unit else "1"
    arrays = {
        "node": Input(np.array(recording.node_names), ("node",)),
        "signal_variance": Input(residuals.signal_variance, ("node",), unit),
        "noise_variance": Input(residuals.noise_variance, ("node",), unit),
    }
    settings = {"washout": recording.resolve_washout(washout), "repeat_count": residuals.repeat_count}
    notes = [*residuals.notes, *describe_constant_nodes(recording, is_varying)]
    return Consistency.from_arrays(recording, settings, arrays, notes, out)
