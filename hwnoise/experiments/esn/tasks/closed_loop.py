"""The scorer of closed-loop generation, in which each forecast is the next input."""

from collections.abc import Iterator

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.state_source import StateSource, get_input_bounds
from hwnoise.experiments.esn.tasks.readout import Readout, fit_readout, fit_readouts
from hwnoise.experiments.esn.tasks.regression import RegressionScorer
from hwnoise.experiments.esn.tasks.trials import Outcome, Trial

_VALIDATION_STARTS = 2
_RIDGE_FACTORS = (1e2, 1e4, 1e6)
"""The best one-step readout can be unstable in closed loop, so these multiples of its ridge are tried too."""
_MAX_RIDGE = 1e-2


class GenerationScorer(RegressionScorer):
    def estimate_duration(self, source: StateSource) -> float:
        """Assume that every forecast stays valid, which is an upper bound."""
        washout, steps = self.split.washout, self.settings["steps"]
        forecast_duration = source.estimate_duration(washout + steps, 1)
        if not source.can_continue:
            forecast_duration = steps * source.estimate_duration(washout + 1, 1)
        forecast_count = int(self.settings["starts"]) + _VALIDATION_STARTS * (len(self.arrays["scale"]) > 1)
        return super().estimate_duration(source) + forecast_count * forecast_duration

    def score_trial(self, trial: Trial) -> Outcome:
        inputs, targets = (self.get_series(name, trial.seed_index) for name in ("inputs", "targets"))
        states = trial.acquire_states(inputs[: self.split.get_slice("test").start], trial.key)
        readouts = [fit_readout(states, targets, self.split, trial.ridge)]
        if trial.ridge is None and trial.source.can_continue and not trial.source.scarce_readings:
            ridges = [
                ridge for factor in _RIDGE_FACTORS if (ridge := readouts[0].ridge * factor) <= _MAX_RIDGE
            ]
            if ridges:
                readouts += fit_readouts(states, [(targets, ridge) for ridge in ridges], self.split)
        losses = [np.nan]
        if trial.is_search or len(readouts) > 1:
            steps = min(self.settings["steps"], self.split.validation * 3 // 4)
            starts = self._list_starts("validation", steps, _VALIDATION_STARTS)
            losses = [
                -float(np.mean([self._run_forecast(trial, readout, start, steps)[0] for start in starts]))
                for readout in readouts
            ]
        best = int(np.argmin(losses))
        readout = readouts[best]
        if trial.is_search:
            return Outcome(losses[best], np.nan, readout.ridge, states)
        steps, keeps_first = self.settings["steps"], not (trial.is_baseline or trial.source.scarce_readings)
        forecasts = [
            self._run_forecast(trial, readout, start, steps, stops_early=index > 0 or not keeps_first)
            for index, start in enumerate(self._list_starts("test", steps, self.settings["starts"]))
        ]
        valid_steps = np.array([count for count, _ in forecasts], float)
        arrays = {"forecast_steps": valid_steps, "test_predictions": forecasts[0][1]}
        arrays |= {"readout_weights": readout.weights, "readout_intercept": readout.intercept}
        score = valid_steps.mean() * self.settings["time_per_step"]
        return Outcome(losses[best], score, readout.ridge, states, arrays)

    def _list_starts(self, partition: str, steps: int, count: int) -> list[int]:
        bounds = self.split.get_slice(partition)
        return [int(start) for start in np.linspace(bounds.start, bounds.stop - steps, count)]

    def _run_forecast(
        self, trial: Trial, readout: Readout, start: int, steps: int, *, stops_early: bool = True
    ) -> tuple[int, Array]:
        """Return the number of valid steps, and the forecast of the targets from index `start`."""
        inputs, targets = (self.get_series(name, trial.seed_index) for name in ("inputs", "targets"))
        max_squared_error = (
            self.settings["threshold"] ** 2 * self.get_training_inputs(trial.seed_index).var(axis=0).sum()
        )
        history = trial.input_map.map_values(inputs[start - self.split.washout : start + 1])
        if trial.source.input_range is None:
            # Far outside the series, so that it only prevents an overflow.
            extremes = trial.input_map.map_values(np.array([inputs.min(axis=0), inputs.max(axis=0)]))
            bounds = extremes[0] - np.ptp(extremes, axis=0), extremes[1] + np.ptp(extremes, axis=0)
        else:
            bounds = get_input_bounds(trial.source)
        outputs = _iterate_outputs(trial, readout, history, bounds, derive_key(trial.key, "forecast", start))
        forecast, valid_count = [], 0
        for step, output in zip(range(steps), outputs, strict=False):
            forecast.append(output)
            if valid_count == step:
                error = output - targets[start + step]
                valid_count += error @ error <= max_squared_error
            if stops_early and valid_count <= step:
                break
        return int(valid_count), np.array(forecast)


def _iterate_outputs(
    trial: Trial, readout: Readout, history: Array, bounds: tuple[Array, Array], key: Key
) -> Iterator[Array]:
    """Yield the readout's output after the mapped `history`, and then after each output that is fed back."""
    source, inputs, sequence = trial.source, history, None
    while True:
        if sequence is None or not source.can_continue:
            sequence = source.start_sequence(key := derive_key(key, "next"), 1)
        yield (output := readout.predict(sequence.acquire_states(inputs).values[0, -1]))
        next_input = np.minimum(np.maximum(trial.input_map.map_values(output[None]), bounds[0]), bounds[1])
        inputs = next_input if source.can_continue else np.concatenate([inputs[1:], next_input])
