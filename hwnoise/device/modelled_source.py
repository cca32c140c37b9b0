"""The protocol of a state source whose model is known: an emulated loop, or the twin of a recording."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from hwnoise.device.state_source import StateSource

_VARIANCE_RANGE, _BIT_RANGE = (1e-10, 1.0), (17, 1)


def get_default_search_range(term: str) -> tuple[float, float] | None:
    """Return the range of a `d_*` variance or a `*_bits` count, from the lowest noise to the highest."""
    return _VARIANCE_RANGE if term.startswith("d_") else _BIT_RANGE if term.endswith("_bits") else None


class ModelledSource(StateSource):
    """Noise budgets, tolerance searches and the noise-free reference need these members."""

    @property
    @abstractmethod
    def noise_terms(self) -> Mapping[str, Mapping[str, Any]]:
        """Each noise term with the settings that disable it, such as {"d_a": {"d_a": 0.0}}."""

    @abstractmethod
    def get_settings(self) -> Mapping[str, Any]:
        """Return the current value of at least every setting that `noise_terms` names."""

    @abstractmethod
    def replace_settings(self, **changes: Any) -> ModelledSource:
        """Return a copy with other settings; raise `InputError` if one is invalid."""

    def get_search_range(self, term: str) -> tuple[float, float] | None:
        """Return the range that `noise_tolerance` searches, or None if `term` is not a searchable setting.

        The range goes from the lowest noise to the highest. The search is logarithmic, except for `*_bits`.
        """
        return get_default_search_range(term)

    def list_active_terms(self) -> list[str]:
        settings = self.get_settings()
        return [
            term
            for term, neutral_settings in self.noise_terms.items()
            if any(settings[name] != value for name, value in neutral_settings.items())
        ]

    def disable_terms(self, *terms: str) -> ModelledSource:
        return self.replace_settings(
            **{name: value for term in terms for name, value in self.noise_terms[term].items()}
        )
