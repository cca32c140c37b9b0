"""Factorisations of a Gram matrix that serve every ridge penalty."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.pool import map_blocks

_BANDWIDTH = 32
_STRIP_ROWS = 4 * _BANDWIDTH


class RidgeSolver:
    """One eigendecomposition of a Gram matrix, which serves every target and every penalty."""

    def __init__(self, gram: Array, cross_product: Array) -> None:
        eigenvalues, self.basis = np.linalg.eigh(gram)
        self.eigenvalues = eigenvalues.clip(0)
        self.projections = self.basis.T @ cross_product

    def compute_shrinkage(self, penalties: Array | float) -> Array:
        return np.asarray(1 / (self.eigenvalues[:, None] + penalties))

    def compute_weights(self, penalties: Array | float) -> Array:
        """Return weights[feature, target] for one penalty, or for one penalty per target."""
        return np.asarray(self.basis @ (self.projections * self.compute_shrinkage(penalties)))


class BandedGram:
    """gram = Q B Q', with Q orthogonal and B banded, so that a penalty costs one banded Cholesky solve.

    This is the first stage of the two-stage reduction of symmetric eigensolvers. It consists of matrix
    products, and takes a fraction of an eigendecomposition's time. `gram` is overwritten.
    """

    def __init__(self, gram: Array) -> None:
        from scipy.linalg.lapack import dgeqrt

        size = len(gram)
        self._reflectors: list[tuple[Array, Array]] = []
        """Q is the product of the matrices I - V T V', each of which acts on the last len(V) rows."""
        # The update gram -= left @ right.T is pending, so that it shares its pass with the next product.
        left = right = np.zeros((size, 0))
        for start in range(0, size, _BANDWIDTH):
            stop = start + _BANDWIDTH
            gram[start:, start:stop] -= left[start:] @ right[start:stop].T
            if stop >= size:
                break
            rank = min(_BANDWIDTH, size - stop)
            gram[stop:, start:stop], triangle, _ = dgeqrt(rank, gram[stop:, start:stop])
            vectors = np.zeros((size, rank))
            vectors[stop:] = gram[stop:, start : start + rank]
            vectors[stop : stop + rank] = np.tril(vectors[stop : stop + rank], -1) + np.eye(rank)
            self._reflectors.append((vectors[stop:].copy(), triangle := np.triu(triangle)))
            product = _update_and_multiply(gram, stop, left, right, vectors) @ triangle
            product -= vectors @ (triangle.T @ (vectors[stop:].T @ product[stop:]) / 2)
            left, right = np.hstack([vectors, product]), np.hstack([product, vectors])
        self._band = np.zeros((min(size, _BANDWIDTH + 1), size), order="F")
        for offset, diagonal in enumerate(self._band):
            diagonal[: size - offset] = gram.diagonal(-offset)

    def transform_columns(self, columns: Array, *, to_band: bool) -> Array:
        """Return Q' @ columns if `to_band`, and otherwise Q @ columns."""
        result = np.array(columns, order="C")
        for vectors, triangle in self._reflectors if to_band else reversed(self._reflectors):
            rows = result[-len(vectors) :]
            rows -= vectors @ ((triangle.T if to_band else triangle) @ (vectors.T @ rows))
        return result

    def solve_band(self, penalty: float, columns: Array) -> Array:
        """Return (B + penalty I)^-1 @ columns. A penalty below B's rounding error is raised above that."""
        from scipy.linalg.lapack import dpbsv

        while True:
            band = self._band.copy("F")
            band[0] += penalty
            _, solution, status = dpbsv(band, columns, lower=True, overwrite_ab=True)
            if not status:
                return np.asarray(solution)
            penalty = max(3 * penalty, 1e-16 * self._band[0].mean(), 1e-300)


def _update_and_multiply(gram: Array, start: int, left: Array, right: Array, vectors: Array) -> Array:
    """Subtract left @ right.T from gram[start:, start:], and return its product with `vectors`.

    Only the strips of rows up to their diagonal blocks are read and written.
    The jobs depend on the size alone, so the thread count changes no bit.
    """
    size = len(gram)
    firsts = range(start - start % _STRIP_ROWS, size, _STRIP_ROWS)[::-1]
    job_count = 1 if len(firsts) < 4 else 2 if len(firsts) < 16 else 4 if len(firsts) < 32 else 8

    def process_strips(job: int) -> Array:
        product = np.zeros_like(vectors)
        # The strips shorten, so assigning them in alternating order balances the jobs.
        for first in (*firsts[job :: 2 * job_count], *firsts[2 * job_count - 1 - job :: 2 * job_count]):
            rows, columns = slice(max(first, start), first + _STRIP_ROWS), slice(start, first + _STRIP_ROWS)
            strip = gram[rows, columns]
            strip -= left[rows] @ right[columns].T
            product[rows] += strip @ vectors[columns]
            product[start : rows.start] += strip[:, : rows.start - start].T @ vectors[rows]
        return product

    first_product, *products = map_blocks(process_strips, range(job_count))
    return sum(products, first_product)
