"""Polynomials of the input history: the targets of a capacity, and the features of a model of the mean.

A term is a sorted row of variables, where variable = delay * input_count + input. A variable that occurs k
times contributes the polynomial of degree k, and -1 is padding.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_nonallocating_kernel

TILE_STEPS = 2048
_MIN_POLYNOMIAL_NORM = 1e-6
_MIN_EIGENVALUE_FRACTION = 1e-11
"""The terms are float32, so smaller eigenvalues of their Gram matrix are dominated by rounding errors."""


@compile_nonallocating_kernel
def _multiply_factors(table: Array, terms: Array, start: int, products: Array) -> None:
    input_count, step_count = len(table), products.shape[1]
    for index in range(len(terms)):
        term, product = terms[index], products[index]
        for step in range(step_count):
            product[step] = 1.0
        degree = 0
        for position in range(len(term)):
            variable = term[position]
            if variable < 0:
                continue
            degree += 1
            if position + 1 == len(term) or term[position + 1] != variable:
                first = start - variable // input_count
                factor = table[variable % input_count, degree - 1][first : first + step_count]
                for step in range(step_count):
                    product[step] *= factor[step]
                degree = 0


class InputPolynomials:
    """Each input's orthonormal polynomials under its empirical distribution.

    They are Legendre's for a uniform input and Hermite's for a Gaussian one. An input with k levels has only
    k - 1 of them, and the others are zero.
    """

    def __init__(self, inputs: Array, max_degree: int) -> None:
        self.input_count = inputs.shape[1]
        self.table = np.zeros((self.input_count, max_degree, len(inputs)), np.float32)
        """[input, degree - 1, step]."""
        for index in np.flatnonzero(np.ptp(inputs, axis=0)):
            values = (inputs[:, index] - inputs[:, index].mean()) / inputs[:, index].std()
            basis = np.ones((max_degree + 1, len(values)))
            for degree in range(1, max_degree + 1):
                candidate, lower = values * basis[degree - 1], basis[:degree]
                candidate -= (lower @ candidate / len(values)) @ lower
                if (norm := candidate.std()) < _MIN_POLYNOMIAL_NORM:
                    break
                self.table[index, degree - 1] = basis[degree] = candidate / norm

    def count_terms(self, degree: int, max_delay: int) -> int:
        return math.comb((max_delay + 1) * self.input_count + degree - 1, degree)

    def find_max_delay(self, degree: int, max_count: int, limit: int) -> int:
        """Return the longest delay up to `limit` that gives at most `max_count` terms; -1 if none does."""
        delays = range(limit + 1)
        return next((delay for delay in delays if self.count_terms(degree, delay) > max_count), limit + 1) - 1

    def list_terms(self, degree: int, min_delay: int, max_delay: int) -> Array:
        """Return the terms of `degree` whose longest delay is within these limits, ordered by that delay."""
        terms = [
            (*others, last)
            for last in range(min_delay * self.input_count, (max_delay + 1) * self.input_count)
            for others in itertools.combinations_with_replacement(range(last + 1), degree - 1)
        ]
        return np.array(terms, np.int64).reshape(-1, degree)

    def select_terms(self, max_count: int, max_delay: int) -> Array:
        """Return at most `max_count` terms, ordered by degree. Each degree gets a similar number of them."""
        groups, max_degree = [], self.table.shape[1]
        for degree in range(1, max_degree + 1):
            delay = self.find_max_delay(degree, max_count // (max_degree + 1 - degree), max_delay)
            groups.append(pad_terms(self.list_terms(degree, 0, delay), max_degree))
            max_count -= len(groups[-1])
        return np.concatenate(groups)

    def evaluate_terms(self, terms: Array, start: int, stop: int) -> Array:
        """Return [term, step]. `start` must be at least the longest delay."""
        assert terms.max(initial=0) // self.input_count <= start <= stop <= self.table.shape[2]
        products = np.empty((len(terms), stop - start), np.float32)
        _multiply_factors(self.table, np.ascontiguousarray(terms), start, products)
        return products

    def iterate_tiles(self, terms: Array, start: int) -> Iterator[tuple[slice, Array]]:
        """Yield the rows of each tile of steps, counted from `start`, with its values [term, step]."""
        for first in range(start, self.table.shape[2], TILE_STEPS):
            stop = min(first + TILE_STEPS, self.table.shape[2])
            yield slice(first - start, stop - start), self.evaluate_terms(terms, first, stop)


def pad_terms(terms: Array, degree: int) -> Array:
    return np.pad(terms, ((0, 0), (degree - terms.shape[1], 0)), constant_values=-1)


def format_term(term: Array, input_count: int) -> str:
    """Return text such as "P2(u[t-1]) P1(u[t-3])", with numbered inputs if there are several."""
    factors = []
    for variable, occurrences in itertools.groupby(term[term >= 0].tolist()):
        delay, index = divmod(variable, input_count)
        factors.append(f"P{len(list(occurrences))}(u{index if input_count > 1 else ''}[t-{delay}])")
    return " ".join(factors)


class TermMoments(NamedTuple):
    """The centred second moments of terms, and of terms with responses."""

    means: Array
    gram: Array
    cross_product: Array

    def compute_whitening(self, term_count: int) -> Array:
        """Return [term, component], which makes the first `term_count` terms orthonormal."""
        eigenvalues, basis = np.linalg.eigh(self.gram[:term_count, :term_count])
        is_resolved = eigenvalues > _MIN_EIGENVALUE_FRACTION * eigenvalues.max(initial=0)
        return np.asarray(basis[:, is_resolved] / np.sqrt(eigenvalues[is_resolved]))


def accumulate_term_moments(
    polynomials: InputPolynomials, terms: Array, start: int, responses: Array
) -> TermMoments:
    """`responses[step, column]` begins at the step `start`."""
    sums, gram = np.zeros(len(terms)), np.zeros((len(terms), len(terms)))
    cross_product = np.zeros((len(terms), responses.shape[1]))
    response_means = responses.mean(axis=0, dtype=np.float64)
    for rows, tile in polynomials.iterate_tiles(terms, start):
        values = tile.astype(np.float64)
        sums += values.sum(axis=1)
        gram += values @ values.T
        cross_product += values @ (responses[rows] - response_means)
    return TermMoments(sums / len(responses), gram - np.outer(sums, sums) / len(responses), cross_product)


def fit_state_means(
    polynomials: InputPolynomials, terms: Array, start: int, states: Array
) -> tuple[Array, int]:
    """Return the least-squares fit of states[step, node] by `terms`, and its residual degrees of freedom."""
    moments = accumulate_term_moments(polynomials, terms, start, states)
    whitening = moments.compute_whitening(len(terms))
    weights = whitening @ (whitening.T @ moments.cross_product)
    intercept = states.mean(axis=0, dtype=np.float64) - moments.means @ weights
    means = np.empty(states.shape)
    for rows, tile in polynomials.iterate_tiles(terms, start):
        means[rows] = tile.T @ weights + intercept
    return means, len(states) - whitening.shape[1] - 1
