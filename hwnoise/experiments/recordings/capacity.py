"""`measure_capacity`: the memory curve, and the information processing capacity by degree."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.experiments.recordings.bootstrap import compute_autocovariance
from hwnoise.experiments.recordings.capacity_estimators import CapacityEstimator
from hwnoise.experiments.recordings.components import MIN_STEPS, decompose_states, select_window
from hwnoise.experiments.recordings.input_structure import find_dependence, find_period
from hwnoise.experiments.recordings.polynomials import InputPolynomials, format_term, pad_terms
from hwnoise.experiments.recordings.recording import Recording, validate_recording
from hwnoise.experiments.recordings.result import RecordingResult, describe_constant_nodes
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_DEGREE, _MAX_TERMS, _MAX_DEPENDENT_TERMS = 15, 500_000, 1000
_MIN_DEFAULT_DELAY = 500
MIN_PERIOD = 200


class Capacity(RecordingResult):
    """The information processing capacity from `measure_capacity`, without its finite-sample bias.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> list(hw.measure_capacity(recording, max_degree=2).by_degree)
    [1, 2]
    """

    kind = "recording_capacity"

    @property
    def by_degree(self) -> dict[int, float]:
        """The capacity of each polynomial degree. Degree 1 is the linear memory, from delay 0."""
        return dict(enumerate(self.get_array("by_degree").tolist(), 1))

    @property
    def total(self) -> float:
        """The capacity summed over the degrees."""
        return float(self.get_array("by_degree").sum())

    @property
    def rank(self) -> int:
        """The number of linearly independent states in use, which bounds `total`."""
        return int(self.settings["rank"])

    @property
    def memory_curve(self) -> Array:
        """The capacity to recall the input, indexed by the delay from 0, and summed over the inputs."""
        return self.get_array("memory_curve")

    @property
    def input_memory_curve(self) -> Array:
        """The part of `memory_curve` that the current input alone achieves, through its autocorrelation."""
        return self.get_array("input_memory_curve")

    @property
    def by_target(self) -> dict[str, float]:
        """Each counted target's capacity, by a name such as "P2(u[t-1]) P1(u[t-3])"."""
        names = (format_term(term, self.settings["input_count"]) for term in self.get_array("variables"))
        capacities = zip(names, self.get_array("target_capacity").tolist(), strict=True)
        return {name: capacity for name, capacity in capacities if capacity}

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("total", "rank", "by_degree", "memory_curve")}

    def tables(self) -> list[Table]:
        rows = [*((f"degree {degree}", value) for degree, value in self.by_degree.items())]
        rows += [("total", self.total), ("upper bound (independent states)", self.rank)]
        return [Table("Information processing capacity", ("targets", "capacity"), rows)]

    def data_table(self) -> Table:
        return Table("Capacity of each target", ("target", "capacity"), list(self.by_target.items()))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the memory curve.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.recordings.figures import plot_memory_curve

        return plot_memory_curve(self.memory_curve, self.input_memory_curve, ax)

    def draw(self, figure: Any) -> None:
        from hwnoise.experiments.recordings.figures import plot_degrees
        from hwnoise.plotting.layout import add_panels

        memory_ax, degree_ax = add_panels(figure, 2, 2, (4.5, 3.3))
        self.plot(memory_ax)
        plot_degrees(self.by_degree, self.rank, degree_ax)


def measure_capacity(
    recording: Recording,
    *,
    max_degree: int = 3,
    max_delay: int | None = None,
    washout: int | None = None,
    max_steps: int = 100_000,
    out: OutPath = None,
) -> Capacity:
    """Measure how many orthogonal functions of the input history a linear readout can compute.

    The polynomials are orthogonal under the distribution of the recorded inputs. If successive inputs are
    dependent, each degree counts only what it adds to the lower degrees, and a note says so.

    Parameters
    ----------
    recording : Recording
        The inputs and the states. The first repeat is used, so the capacity is that of a single run.
    max_degree : int, default 3
        The highest polynomial degree, up to 15.
    max_delay : int, optional
        The longest delay, in steps. By default the delays of each degree extend until they add no capacity.
    washout : int, optional
        The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.
    max_steps : int, default 100000
        The number of steps to use at most, which bounds the time and the memory.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    Capacity
        The `total` capacity, its parts `by_degree` and `by_target`, and the `memory_curve`.

    Raises
    ------
    InputError
        If the inputs are constant or have a short period, or if the steps are too few.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> inputs = np.random.default_rng(0).uniform(0, 0.5, 1000)
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> recording = hw.record_states(device, inputs, repeat_count=4, node_count=10)
    >>> capacity = hw.measure_capacity(recording, max_degree=2)
    >>> 1 < capacity.total <= recording.node_count
    True
    """
    recording, max_degree = (
        validate_recording(recording),
        validate_integer("max_degree", max_degree, 1, MAX_DEGREE),
    )
    max_steps, is_exhaustive = validate_integer("max_steps", max_steps, MIN_STEPS), max_delay is not None
    if max_delay is None:
        max_delay = min(recording.step_count // 10, max(_MIN_DEFAULT_DELAY, 4 * recording.node_count))
    max_delay = validate_integer("max_delay", max_delay, minimum=0)
    check_storage_capacity(0, out)
    if (period := find_period(recording)) and period < MIN_PERIOD:
        raise InputError(
            f"The inputs repeat with period={period}, so their phase determines every delayed input and the "
            f"capacity is undefined; record random inputs, or a period of at least {MIN_PERIOD} steps."
        )
    if period and not is_exhaustive:
        max_delay = min(max_delay, period // 10)
    inputs, states, notes = select_window(recording, washout, max_delay, min(max_steps, period or max_steps))
    if not np.ptp(inputs, axis=0).any():
        raise InputError("The inputs are constant, so the capacity is undefined; record random inputs.")
    polynomials = InputPolynomials(inputs, max_degree)
    if (count := polynomials.count_terms(max_degree, max_delay if is_exhaustive else 0)) > _MAX_TERMS:
        raise InputError(
            f"max_degree={max_degree} gives {count:,} targets of {recording.input_count:,} inputs, above the "
            f"limit of {_MAX_TERMS:,}; lower max_degree or max_delay."
        )

    with serial_blas:
        components = decompose_states(states)
        notes += describe_constant_nodes(recording, components.scales > 0)
        if (rank := min(len(components.singular_values), len(states) // 3)) < len(components.singular_values):
            notes.append(
                f"The capacity is a lower bound: {len(states):,} steps support only the leading {rank:,} "
                "principal components of the states."
            )
        estimator = CapacityEstimator(polynomials, components.whiten_states(states, rank), max_delay)
        if (correlation := find_dependence(inputs)) is None:
            degrees = range(1, max_degree + 1)
            groups = [estimator.estimate_degree(degree, is_exhaustive=is_exhaustive) for degree in degrees]
            groups[0] = groups[0]._replace(capacities=groups[0].capacities.clip(0))
            totals = np.cumsum([max(0.0, group.capacities.sum()) for group in groups])
            by_degree = np.diff(totals.clip(max=rank), prepend=0)
            notes += [
                f"The capacity of degree {degree} is a lower bound: it has not decayed at the longest delay, "
                f"{group.terms[-1, -1] // recording.input_count:,}."
                for degree, group in enumerate(groups, 1)
                if group.is_truncated
            ]
        else:
            inflation = estimator.estimate_inflation(polynomials.table[:, 0].T)
            groups = [estimator.estimate_degree(1, is_exhaustive=True, inflation=inflation)]
            terms = polynomials.select_terms(min(_MAX_DEPENDENT_TERMS, len(states) // 3), max_delay)
            by_degree = estimator.estimate_nested(terms)
            notes.append(
                f"The inputs are not independent (correlation up to {correlation:.2f}), so the delays of the "
                "memory curve overlap and its sum is inflated. The capacity by degree counts each function "
                f"once, within {len(terms):,} orthogonalised targets; it describes these inputs only."
            )

    memory_curve = groups[0].capacities.clip(0).reshape(max_delay + 1, -1).sum(axis=1)
    variables = np.concatenate([pad_terms(group.terms, max_degree) for group in groups])
    capacities = np.concatenate([group.capacities for group in groups])
    is_stored = (capacities != 0) | (np.arange(len(capacities)) == 0)
    arrays = {
        "delay": Input(np.arange(max_delay + 1), ("delay",), "step"),
        "degree": Input(np.arange(1, max_degree + 1), ("degree",)),
        "memory_curve": Input(memory_curve, ("delay",)),
        "input_memory_curve": Input(_compute_input_memory(polynomials, max_delay), ("delay",)),
        "by_degree": Input(by_degree, ("degree",)),
        "variables": Input(variables[is_stored], ("target", "factor"), description="delay * inputs + input"),
        "target_capacity": Input(capacities[is_stored], ("target",)),
    }
    settings = {"max_degree": max_degree, "max_delay": max_delay, "steps": len(states), "rank": rank}
    return Capacity.from_arrays(
        recording, settings | {"input_count": recording.input_count}, arrays, notes, out
    )


def _compute_input_memory(polynomials: InputPolynomials, max_delay: int) -> Array:
    series = polynomials.table[:, 0].T.astype(np.float64)
    counts = len(series) - np.arange(max_delay + 1)[:, None]
    return np.asarray(
        np.sum((compute_autocovariance(series, max_delay + 1) / counts).clip(-1, 1) ** 2, axis=1)
    )
