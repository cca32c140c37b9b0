"""The state source that simulates a `RecordingModel`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.modelled_source import ModelledSource
from hwnoise.device.recording_model import GaussianProcess, RecordingModel, RecordingSettings, build_windows
from hwnoise.device.state_source import StateReadings, StateSequence

_RANGE_MARGIN = 0.25
_MAX_CHANGE_RATIO = 3.0
_MIN_CHANGE_STEPS = 16
"""A shorter call, such as one step of a closed loop, does not determine a rate of change."""
_MODEL_ERROR_KEY = 0
"""The model's error belongs to the device, so neither a new seed nor averaging changes it."""
_CHUNK_VALUES = 2**21


class ProcessSampler:
    """Draws consecutive steps of a `GaussianProcess`. How the steps are split into calls changes nothing."""

    def __init__(self, process: GaussianProcess, key: Key, repeat_count: int) -> None:
        self.process = process
        self._white_random, self._slow_random = (
            generator(derive_key(key, part)) for part in ("white", "slow")
        )
        self._slow_modes = np.flatnonzero(process.slow_fraction)
        self._slow_state = self._slow_random.standard_normal((repeat_count, len(self._slow_modes)))

    def draw_steps(self, step_count: int, white_scale: float = 1.0, slow_scale: float = 1.0) -> Array:
        """Return [step, repeat, component]."""
        fraction, slow_modes = self.process.slow_fraction, self._slow_modes
        modes = self._white_random.standard_normal((step_count, len(self._slow_state), len(fraction)))
        modes *= white_scale * np.sqrt(1 - fraction)
        modes[..., slow_modes] += self._draw_slow_modes(step_count) * (
            slow_scale * fraction[slow_modes] ** 0.5
        )
        return (modes.reshape(-1, len(fraction)) @ self.process.loadings).reshape(*modes.shape[:2], -1)

    def _draw_slow_modes(self, step_count: int) -> Array:
        from scipy.signal import lfilter

        values = self._slow_random.standard_normal((step_count, *self._slow_state.shape))
        correlations = self.process.correlation[self._slow_modes]
        for correlation in np.unique(correlations):
            modes = correlations == correlation
            initial = correlation * self._slow_state[None, :, modes]
            coefficients = [np.sqrt(1 - correlation**2)], [1, -correlation]
            values[..., modes] = lfilter(*coefficients, values[..., modes], axis=0, zi=initial)[0]
        self._slow_state = values[-1]
        return values


@dataclass(frozen=True)
class RecordingTwin(ModelledSource):
    """Takes inputs, and returns states, in the units of the recording."""

    model: RecordingModel
    settings: RecordingSettings

    @property
    def node_count(self) -> int:
        return len(self.model.node_names)

    @property
    def input_count(self) -> int:
        return len(self.model.input_names)

    @property
    def input_range(self) -> tuple[ArrayLike, ArrayLike]:
        return self.model.input_minimum, self.model.input_maximum

    @property
    def input_margin(self) -> float:
        return 1e300 if self.settings.extrapolate else _RANGE_MARGIN

    def validate_inputs(self, inputs: ArrayLike) -> Array:
        series = super().validate_inputs(inputs)
        if len(series) >= _MIN_CHANGE_STEPS and not self.settings.extrapolate:
            changes = np.sqrt(np.mean(np.diff(series, axis=0) ** 2, axis=0))
            for name, change, fitted in zip(
                self.model.input_names, changes, self.model.input_change, strict=True
            ):
                if change > _MAX_CHANGE_RATIO * fitted:
                    raise InputError(
                        f"The input {name!r} changes by {change:.3g} per step (rms), far outside the "
                        f"{fitted:.3g} that this twin was fitted on. Use a slower input, record the device "
                        "with a random input, or open the twin with extrapolate=true."
                    )
        return series

    @property
    def noise_terms(self) -> Mapping[str, Mapping[str, Any]]:
        names = ["white_noise", "slow_noise"] + (["model_error"] if self.model.model_error else [])
        return {f"{name}_scale": {f"{name}_scale": 0.0} for name in names}

    def get_settings(self) -> Mapping[str, Any]:
        return self.settings.model_dump()

    def replace_settings(self, **changes: Any) -> RecordingTwin:
        return RecordingTwin(self.model, self.settings.replace(**changes))

    def get_search_range(self, term: str) -> tuple[float, float] | None:
        return (1e-3, 1e3) if term == "noise_scale" or term in self.noise_terms else None

    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        return _TwinSequence(self, key, repeat_count)


class _TwinSequence(StateSequence):
    def __init__(self, twin: RecordingTwin, key: Key, repeat_count: int) -> None:
        self.twin, self.repeat_count, model = twin, repeat_count, twin.model
        self.noise = ProcessSampler(model.noise, key, repeat_count)
        self.model_error = model.model_error and ProcessSampler(model.model_error, _MODEL_ERROR_KEY, 1)
        self.node_random = generator(derive_key(key, "nodes"))
        self.previous_inputs: Array | None = None

    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        model = self.twin.model
        windows = build_windows(
            model.standardise_inputs(self.twin.validate_inputs(inputs)), self.previous_inputs
        )
        self.previous_inputs = windows[-1, :, -2::-1].T.copy()
        states = np.empty((self.repeat_count, len(windows), self.twin.node_count))
        step_values = self.repeat_count * self.twin.node_count + len(model.weights)
        chunk_steps = max(1, _CHUNK_VALUES // step_values)
        for start in range(0, len(windows), chunk_steps):
            steps = slice(start, start + chunk_steps)
            states[:, steps] = self._simulate_chunk(windows[steps]).swapaxes(0, 1)
        return StateReadings(states, np.zeros(states.shape[:2], np.int64))

    def _simulate_chunk(self, windows: Array) -> Array:
        """Return [step, repeat, node]."""
        model, settings, step_count = self.twin.model, self.twin.settings, len(windows)
        white_scale = settings.noise_scale * settings.white_noise_scale
        components = self.noise.draw_steps(
            step_count, white_scale, settings.noise_scale * settings.slow_noise_scale
        )
        components += model.predict_components(windows)[:, None]
        if self.model_error:
            components += settings.model_error_scale * self.model_error.draw_steps(step_count)
        states = components.reshape(-1, len(model.basis)) @ model.basis + model.state_mean
        if model.node_deviation.any():
            states += self.node_random.standard_normal(states.shape) * (white_scale * model.node_deviation)
        return np.asarray(states.reshape(step_count, self.repeat_count, -1))
