"""The fraction of a model's weights that an experiment perturbs, for any model format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

NOT_SELECTED = "not in layers"


class ExactWeights(NamedTuple):
    """A weight matrix that is not perturbed."""

    name: str
    weight_count: int
    reason: str


@dataclass(frozen=True)
class WeightCoverage:
    """The weights that are perturbed, and the matrices that are left exact. Biases count as neither.

    Parameters
    ----------
    perturbed_count : int
        The number of perturbed weights. A tied matrix counts once.
    exact : tuple
        The `name`, the `weight_count` and the `reason` of each matrix that is left exact.

    Examples
    --------
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> run = hw.analog_inference(hw.open_device("pcm"), hw.bundled_lenet(), images, labels, times=[0])
    >>> run.coverage.format_note()
    'Weight coverage is 100%.'
    """

    perturbed_count: int
    exact: tuple[ExactWeights, ...] = ()

    @property
    def fraction(self) -> float:
        """The fraction of the weights that are perturbed; 0 for a model without weights."""
        return self.perturbed_count / max(1, self.perturbed_count + sum(m.weight_count for m in self.exact))

    def exclude_layers(self, layers: Iterable[tuple[str, int]]) -> Self:
        """Return the coverage without `layers`, each of which is (name, weight count).

        :meta private:
        """
        excluded = tuple(ExactWeights(name, count, NOT_SELECTED) for name, count in layers)
        return type(self)(self.perturbed_count - sum(m.weight_count for m in excluded), self.exact + excluded)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON values that a run file stores.

        :meta private:
        """
        return {"perturbed_count": self.perturbed_count, "exact": [matrix._asdict() for matrix in self.exact]}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["perturbed_count"], tuple(ExactWeights(**matrix) for matrix in stored["exact"]))

    def build_summary(self) -> dict[str, Any]:
        """Return the entries of a result's summary.

        :meta private:
        """
        return {"weight_coverage": self.fraction, "exact_weights": [matrix.name for matrix in self.exact]}

    def format_note(self) -> str:
        """Return the fraction, and the name of every exact matrix, grouped by reason."""
        names_by_reason = defaultdict(list)
        for matrix in self.exact:
            names_by_reason[matrix.reason].append(matrix.name)
        groups = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items())
        if not groups:
            return "Weight coverage is 100%."
        return f"Weight coverage is {min(self.fraction, 0.999):.1%}. Left exact: {groups}."
