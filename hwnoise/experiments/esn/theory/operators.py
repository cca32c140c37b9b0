"""Products with a coupling matrix, by the method that suits its structure.

An operand is a `Window`, so that a response that has reached few neurons costs little.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hwnoise.core.types import Array
from hwnoise.device.reservoir import UniformCoupling

MAX_DENSE_SIZE = 300
_TILE_ROWS = 32
_MIN_FFT_WIDTH = 30
_MIN_BAND_FILL = 0.05
"""Below this fraction of non-zero entries in a band, a sparse product is faster than a dense one."""


class Window(NamedTuple):
    """values[row, column] of the neurons from index `start`, cyclically. All other neurons are zero."""

    start: int
    values: Array

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    def select_rows(self, array: Array) -> Array:
        """Return the rows of array[neuron, ...] that the window covers."""
        if self.start >= 0 and self.stop <= len(array):
            return array[self.start : self.stop]
        return array[np.arange(self.start, self.stop) % len(array)]

    def expand_rows(self, start: int, row_count: int) -> Window:
        """Return the window of `row_count` rows from `start`, into which rows are summed cyclically."""
        if start == self.start and row_count == len(self.values):
            return self
        values, done = np.zeros_like(self.values, shape=(row_count, *self.values.shape[1:])), 0
        while done < len(self.values):
            row = (self.start + done - start) % row_count
            count = min(row_count - row, len(self.values) - done)
            values[row : row + count] += self.values[done : done + count]
            done += count
        return Window(start, values)

    def fold_rows(self, neuron_count: int) -> Window:
        """Return an equal window in which no neuron occurs twice."""
        return self if len(self.values) <= neuron_count else self.expand_rows(0, neuron_count)


class CouplingOperator:
    """The product with an array, a SciPy sparse matrix or a `UniformCoupling` of no further structure."""

    is_local = False
    """Whether a product extends a window only by the matrix's bandwidth."""
    smooth_width = 0
    """If positive, the columns are shifted copies of one another, each with about this many entries."""

    def __init__(self, matrix: Any) -> None:
        self.n: int = matrix.shape[0]
        self._matrix = matrix
        if isinstance(matrix, UniformCoupling):
            self.smooth_width = self.n

    def multiply_window(self, window: Window) -> Window:
        """Return matrix @ window, in the window's data type."""
        values = window.expand_rows(0, self.n).values
        is_uniform = isinstance(self._matrix, UniformCoupling)
        product = (values.T @ self._matrix).T if is_uniform else self._matrix @ values
        return Window(0, product.astype(values.dtype, copy=False))

    def multiply_rows(self, rows: Array) -> Array:
        """Return rows[row, neuron] @ matrix.T."""
        return self.multiply_window(Window(0, rows.T)).expand_rows(0, self.n).values.T


class _BandOperator(CouplingOperator):
    """A cyclic band with any entries, multiplied as dense tiles."""

    is_local = True

    def __init__(self, n: int, rows: Array, offsets: Array, entries: Array) -> None:
        self.n, self._min_offset, self._max_offset = n, int(offsets.min()), int(offsets.max())
        tile_width = self._max_offset - self._min_offset + _TILE_ROWS
        band = np.zeros((n, tile_width + 1))
        band[rows, offsets - self._min_offset] = entries
        band = band[np.arange(n + _TILE_ROWS) % n]
        # A row stride that is one entry short shifts each row to the right, into a tile of the matrix.
        self._tiles = {
            copy.dtype: as_strided(
                copy, (n, _TILE_ROWS, tile_width), np.array([tile_width + 1, tile_width, 1]) * copy.itemsize
            )
            for copy in (band, band.astype(np.float32))
        }

    def multiply_window(self, window: Window) -> Window:
        values, tiles = window.values, self._tiles[window.values.dtype]
        start, margin = window.start - self._max_offset, self._max_offset - self._min_offset
        product = np.empty_like(values, shape=(len(values) + margin, values.shape[1]))
        for row in range(0, len(product), _TILE_ROWS):
            first, last, target = max(0, row - margin), row + _TILE_ROWS, product[row : row + _TILE_ROWS]
            source, column = values[first:last], first - row + margin
            tile = tiles[(start + row) % self.n, : len(target), column : column + len(source)]
            np.matmul(tile, source, out=target)
        return Window(start, product).fold_rows(self.n)


class _ToeplitzOperator(CouplingOperator):
    """A wide band with constant diagonals, multiplied by FFT. `taps` begin at `min_offset`."""

    is_local = True

    def __init__(self, n: int, taps: Array, min_offset: int, *, is_cyclic: bool) -> None:
        self.n, self.smooth_width, self._is_cyclic = n, min(n, len(taps)), is_cyclic
        self._taps, self._max_offset = taps[::-1], min_offset + len(taps) - 1

    def multiply_window(self, window: Window) -> Window:
        from scipy import fft

        start, rows = window.start - self._max_offset, window.values.T
        length = len(window.values) + len(self._taps) - 1
        first, last = (0, length) if self._is_cyclic else np.clip([-start, self.n - start], 0, length)
        # The circular convolution may alias the rows that lie outside the matrix.
        size = fft.next_fast_len(int(max(last, length - first)), real=True)
        taps = Window(0, self._taps.astype(rows.dtype)).expand_rows(0, size).values
        spectrum = fft.rfft(rows, size)
        spectrum *= fft.rfft(taps)
        product = fft.irfft(spectrum, size, overwrite_x=True)[:, first:last].T
        return Window(start + int(first), product).fold_rows(self.n)


def _find_taps(offsets: Array, entries: Array, n: int, *, is_cyclic: bool) -> tuple[Array, int] | None:
    """Return the diagonals' values and the first offset, or None unless every diagonal is constant."""
    min_offset = int(offsets.min())
    diagonals = offsets - min_offset
    taps = np.zeros(diagonals.max() + 1)
    taps[diagonals] = entries
    lengths = n - np.abs(np.flatnonzero(taps) + min_offset) * (not is_cyclic)
    # Duplicate entries that a sparse matrix has summed differ by rounding.
    is_constant = lengths.sum() == len(entries) and np.abs(taps[diagonals] / entries - 1).max() < 1e-14
    return (taps, min_offset) if is_constant else None


def build_operators(matrix: Any) -> tuple[CouplingOperator, CouplingOperator]:
    """Return the operators of `matrix` and of its transpose. The structure is found from the entries."""
    from scipy import sparse

    n = matrix.shape[0]
    if isinstance(matrix, UniformCoupling):
        return CouplingOperator(matrix), CouplingOperator(matrix)
    if n <= MAX_DENSE_SIZE:
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        return CouplingOperator(matrix), CouplingOperator(matrix.T)
    csr = sparse.csr_array(matrix, dtype=np.float64)
    if not (csr.has_canonical_format and csr.data.all()):
        csr = csr.copy()
        csr.sum_duplicates()
        csr.eliminate_zeros()
    if not csr.nnz:
        return build_operators(UniformCoupling(n, 0.0))
    rows = np.repeat(np.arange(n, dtype=np.int32), np.diff(csr.indptr))
    offsets = csr.indices.astype(np.int32, copy=False) - rows
    cyclic_offsets = (offsets + n // 2) % n - n // 2
    width = int(np.ptp(cyclic_offsets)) + 1
    if width >= _MIN_FFT_WIDTH and csr.nnz >= n * _MIN_FFT_WIDTH // 4:
        for is_cyclic in (True, False) if np.ptp(np.diff(csr.indptr)) == 0 else (False,):
            if toeplitz := _find_taps(
                cyclic_offsets if is_cyclic else offsets, csr.data, n, is_cyclic=is_cyclic
            ):
                taps, min_offset = toeplitz
                return (
                    _ToeplitzOperator(n, taps, min_offset, is_cyclic=is_cyclic),
                    _ToeplitzOperator(n, taps[::-1], 1 - min_offset - len(taps), is_cyclic=is_cyclic),
                )
    if width <= n // 2 and (width <= _TILE_ROWS or csr.nnz >= _MIN_BAND_FILL * n * width):
        return (
            _BandOperator(n, rows, cyclic_offsets, csr.data),
            _BandOperator(n, csr.indices, -cyclic_offsets, csr.data),
        )
    matrix = csr.toarray() if csr.nnz >= _MIN_BAND_FILL * n * n else csr
    return CouplingOperator(matrix), CouplingOperator(matrix.T)
