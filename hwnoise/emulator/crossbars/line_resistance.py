"""The effective levels of tiles with resistive lines, and their compensation.

Cells are ohmic, so a tile with its lines is still a matrix, and the products cost nothing extra.
"""

import hashlib
import itertools

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.mapping.slices import compute_signal, split_polarities
from hwnoise.device.mapping.weights import TileGrid, split_axis
from hwnoise.device.synapse_model import MAX_WIRED_TILE_SIZE, SynapseModel
from hwnoise.device.synapses import StoredValues
from hwnoise.emulator.crossbars.nodal import solve_effective_conductances
from hwnoise.kernels.pool import map_blocks

_MAX_COMPENSATION_STEPS = 20
_COMPENSATION_TOLERANCE, _MAX_COMPENSATED_ERROR = 1e-4, 5e-3
"""The rms errors, in levels, at which the iteration stops, and above which it has failed."""
_MIN_SIGNAL_SCALE = 1e-3
_MIN_CONDUCTANCE = 1e-9
"""As a fraction of the maximum."""
_MAX_CACHED_BYTES = 2**27


class Lines:
    """The row and column lines of every tile of `model`. Each cell of a pair lies in a separate array."""

    def __init__(self, model: SynapseModel) -> None:
        self._model, self._off_level, self._span = model, model.off_level, 1 - model.off_level
        self._resistance = model.line_resistance * model.resolve_max_conductance()
        self._predistortions: dict[object, tuple[Array, Array, str]] = {}

    def list_tiles(self, shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
        """Return the bounds of the tiles of [..., output, input], or raise if they are too large to solve."""
        axes = []
        for name, size in zip(("tile_outputs", "tile_inputs"), shape[-2:], strict=True):
            axes.append(split_axis(size, getattr(self._model, name)))
            if axes[-1][0].stop > MAX_WIRED_TILE_SIZE:
                raise InputError(
                    f"A tile of {size:,} {name.removeprefix('tile_')} is too large for line_resistance; "
                    f"set {name} to at most {MAX_WIRED_TILE_SIZE:,}."
                )
        return list(itertools.product(axes[0], axes[1]))

    def _compute_conductances(self, levels: Array) -> Array:
        return np.asarray(np.maximum(self._off_level + self._span * levels.astype(np.float64), 0))

    def _solve_tile(self, levels: Array) -> Array:
        effective = solve_effective_conductances(self._compute_conductances(levels), self._resistance)
        return (effective - self._off_level) / self._span

    def solve_levels(self, levels: Array) -> Array:
        """Return the effective levels[..., output, input]."""
        result = np.empty_like(levels)

        def fill_tile(index: tuple[int | slice, ...]) -> None:
            result[index] = self._solve_tile(levels[index])

        tiles = itertools.product(np.ndindex(levels.shape[:-2]), self.list_tiles(levels.shape))
        map_blocks(fill_tile, [(*array_index, *bounds) for array_index, bounds in tiles])
        return result

    def compute_attenuation(self, levels: Array, effective_levels: Array) -> Array:
        """Return the fraction of each cell's conductance that remains at the terminals."""
        conductances = np.maximum(self._compute_conductances(levels), _MIN_CONDUCTANCE)
        return np.asarray(np.minimum(self._compute_conductances(effective_levels) / conductances, 1))

    def fit_gains(self, target_levels: Array, effective_levels: Array) -> Array:
        """Return the least-squares gain [output, input tile]. Levels are [polarity, output, input]."""
        target, signal = compute_signal(target_levels), compute_signal(effective_levels)
        outputs = TileGrid(target.shape, 1, self._model.tile_inputs)
        overlap, power = (outputs.reduce_tiles(np.add, signal * other) for other in (target, signal))
        return np.asarray(
            np.divide(overlap, power, out=np.ones_like(power), where=(overlap > 0) & (power > 0))
        )

    def predistort_levels(self, levels: Array) -> tuple[Array, Array, str]:
        """Return levels[polarity, output, input] that the lines turn into `levels` / gain, and that gain.

        The third value is a note on the tiles for which no such levels were found. The result is cached
        by content, because every trial programs the same targets.
        """
        cache, key = self._predistortions, (levels.shape, hashlib.blake2b(levels.tobytes()).digest())
        if (entry := cache.get(key)) is None:
            entry, cached_bytes = self._compute_predistortion(levels), 0
            cache[key] = entry
            for other_key, (other_levels, *_) in reversed(list(cache.items())):
                cached_bytes += max(other_levels.nbytes, _MAX_CACHED_BYTES // 1024)
                if cached_bytes > _MAX_CACHED_BYTES:
                    cache.pop(other_key, None)
        return entry[0].copy(), entry[1].copy(), entry[2]

    def _compute_predistortion(self, levels: Array) -> tuple[Array, Array, str]:
        result, gains = np.empty_like(levels), np.empty(levels.shape[1:], levels.dtype)

        def fill_tile(bounds: tuple[slice, slice]) -> bool:
            result[:, *bounds], gains[bounds], has_converged = self._predistort_tile(levels[:, *bounds])
            return has_converged

        converged = map_blocks(fill_tile, self.list_tiles(levels.shape))
        counts = f"{converged.count(False):,} of {len(converged):,}"
        note = "" if all(converged) else f"line_compensation failed in {counts} tiles; use smaller tiles."
        return result, gains[:, :: self._model.tile_inputs or levels.shape[2]].copy(), note

    def _predistort_tile(self, levels: Array) -> tuple[Array, Array, bool]:
        """Iterate with a diagonal Jacobian. Each output is scaled down until its cells fit their range."""
        target, is_pair = compute_signal(levels).astype(np.float64), len(levels) == 2
        signal, scale = target, np.ones((len(target), 1))
        best_levels, best_scale, min_error = levels, scale, np.inf
        for _ in range(_MAX_COMPENSATION_STEPS):
            effective = compute_signal(np.array([self._solve_tile(plane) for plane in levels]))
            if (error := np.sqrt(np.mean(np.square(effective / scale - target)))) < min_error:
                best_levels, best_scale, min_error = levels, scale, error
            if error < _COMPENSATION_TOLERANCE:
                break
            mean_levels = np.full(target.shape, max(float(levels.mean()), 1e-6))
            slope = self.compute_attenuation(mean_levels, self._solve_tile(mean_levels))
            intercept = effective - np.maximum(slope, _MIN_CONDUCTANCE, out=slope) * signal
            headroom = slope + np.sign(target) * intercept
            limits = np.divide(headroom, np.abs(target), out=np.ones_like(target), where=target != 0)
            scale = limits.min(axis=1, keepdims=True).clip(_MIN_SIGNAL_SCALE, 1)
            signal = ((scale * target - intercept) / slope).clip(-1.0 * is_pair, 1)
            levels = split_polarities(signal) if is_pair else signal[None]
        return best_levels, 1 / best_scale, bool(min_error < _MAX_COMPENSATED_ERROR)


class WiredLevels(StoredValues):
    """The levels of `cells` as seen from the terminals of their tiles."""

    def __init__(self, cells: StoredValues, lines: Lines, note: str) -> None:
        self._cells, self._lines, self._note = cells, lines, note
        self._solutions: dict[bytes, Array] = {}

    def _solve_levels(self, levels: Array) -> Array:
        """Cache by content, so that cells without drift are solved once for all times."""
        digest = hashlib.blake2b(levels.tobytes()).digest()
        if digest not in self._solutions:
            # A run reads its first and last times before the others, so those two solutions are kept.
            if len(self._solutions) > 2:
                self._solutions.popitem()
            self._solutions[digest] = self._lines.solve_levels(levels)
        return self._solutions[digest]

    def values(self, time: float = 0.0) -> Array:
        return self._solve_levels(self._cells.values(time))

    def read_variance(self, time: float = 0.0) -> Array | None:
        if (variance := self._cells.read_variance(time)) is None:
            return None
        levels = self._cells.values(time)
        attenuation = self._lines.compute_attenuation(levels, self._solve_levels(levels))
        return np.asarray(variance * attenuation**2, variance.dtype)

    @property
    def pulse_count(self) -> int | None:
        return self._cells.pulse_count

    @property
    def note(self) -> str:
        return f"{self._cells.note} {self._note}".strip()
