"""Standard reservoir matrices, each in the storage format that makes its product cheapest."""

import math
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_integer, validate_real
from hwnoise.device.keys import derive_key, generator
from hwnoise.device.reservoir import Reservoir, UniformCoupling
from hwnoise.kernels.jit import compile_kernel
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.storage import check_memory

MATRICES = ("uniform", "band", "ring", "random", "positive")
_MATRIX_OF_OPTION = {"zeta": "band", "edges": "band", "density": "random"}
_MAX_NEURONS = 1_000_000
_MAX_ENTRIES = 400_000_000
_MAX_SQUARING_SIZE = 600
_SQUARING_COUNT = 14
_POWER_ITERATIONS = 2000
_MAX_VECTORISED_FAN_IN = 32


def _validate_size(n: int, entries_per_row: float, bytes_per_entry: int = 64) -> int:
    n = validate_integer("neurons", n, maximum=_MAX_NEURONS)
    if (entry_count := n * entries_per_row) > _MAX_ENTRIES:
        raise InputError(f"A matrix of {entry_count:,.0f} entries exceeds the limit of {_MAX_ENTRIES:,}.")
    check_memory(int(entry_count * bytes_per_entry), "This matrix")
    return n


def uniform_matrix(n: int) -> UniformCoupling:
    """Return the coupling in which every neuron receives the mean of all neurons.

    Parameters
    ----------
    n : int
        The number of neurons, at most 1,000,000.

    Returns
    -------
    UniformCoupling
        The n by n matrix whose entries all equal 1/n, for the `w_res` of a `Reservoir`. Its entries are not
        stored.

    Raises
    ------
    InputError
        If `n` is not an integer in that range.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.uniform_matrix(2).toarray()
    array([[0.5, 0.5],
           [0.5, 0.5]])
    """
    return UniformCoupling(_validate_size(n, 0), 1 / n)


def band_matrix(n: int, zeta: int, edges: str = "cut") -> Any:
    """Return a coupling between neighbouring neurons that falls off as a Gaussian.

    The weight between neurons i and k is exp(-(k - i)² / zeta²) up to a distance of `zeta`, divided by the
    sum of a full band.

    Parameters
    ----------
    n : int
        The number of neurons, at most 1,000,000.
    zeta : int
        The half width of the band, in neurons.
    edges : {"cut", "wrapped"}, default "cut"
        With "wrapped", the neurons form a ring, and every row and column sums to 1. With "cut", the outer
        ones sum to less.

    Returns
    -------
    scipy.sparse.csr_array
        The n by n matrix, for the `w_res` of a `Reservoir`.

    Raises
    ------
    InputError
        If an argument is invalid, or the matrix would exceed the memory or 400 million entries.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.band_matrix(4, zeta=1).toarray()[1].round(2)
    array([0.21, 0.58, 0.21, 0.  ])
    """
    from scipy import sparse

    zeta = validate_integer("zeta", zeta)
    n = _validate_size(n, 2 * zeta + 1)
    if edges not in ("cut", "wrapped"):
        raise build_unknown_name_error("edges", edges, ("cut", "wrapped"))
    offsets = np.arange(-zeta, zeta + 1)
    taps = np.exp(-((offsets / zeta) ** 2))
    rows = np.repeat(np.arange(n), len(offsets))
    columns, weights = rows + np.tile(offsets, n), np.tile(taps / taps.sum(), n)
    is_inside = (edges == "wrapped") | ((columns >= 0) & (columns < n))
    return sparse.csr_array((weights[is_inside], (rows[is_inside], columns[is_inside] % n)), shape=(n, n))


def ring_matrix(n: int) -> Any:
    """Return the coupling of a delay line, in which each neuron feeds the next and the last feeds the first.

    Parameters
    ----------
    n : int
        The number of neurons, at most 1,000,000.

    Returns
    -------
    scipy.sparse.csr_array
        The n by n matrix, for the `w_res` of a `Reservoir`. Each of its n weights is 1.

    Raises
    ------
    InputError
        If `n` is not an integer in that range.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> np.array([1, 2, 3]) @ hw.ring_matrix(3)
    array([3., 1., 2.])
    """
    from scipy import sparse

    rows = np.arange(_validate_size(n, 1))
    return sparse.csr_array((np.ones(n), (rows, (rows + 1) % n)), shape=(n, n))


def _draw_sources(rng: np.random.Generator, n: int, fan_in: int) -> Array:
    """Return `fan_in` distinct sources for each of `n` neurons, as sources[neuron, index]."""
    if fan_in > _MAX_VECTORISED_FAN_IN:
        return np.array([rng.choice(n, fan_in, replace=False) for _ in range(n)])
    # Floyd's algorithm for all neurons at once. It consumes the random words of `choice`, shuffle included.
    maxima = np.r_[n - fan_in : n, fan_in - 1 : 0 : -1]
    sources = rng.integers(0, np.tile(maxima, (n, 1)), endpoint=True)[:, :fan_in]
    for index in range(1, fan_in):
        sources[(sources[:, :index] == sources[:, index, None]).any(axis=1), index] = maxima[index]
    return sources


def random_matrix(n: int, *, density: float = 1.0, spectral_radius: float = 1.0, seed: int = 0) -> Any:
    """Return a coupling with Gaussian random weights and a given spectral radius.

    Parameters
    ----------
    n : int
        The number of neurons, at most 1,000,000.
    density : float, default 1.0
        The fraction of the neurons from which each neuron receives a signal. It has at least one source.
    spectral_radius : float, default 1.0
        The largest magnitude of the eigenvalues, which is met to about 0.1%.
    seed : int, default 0
        The seed of the weights.

    Returns
    -------
    numpy.ndarray or scipy.sparse.csc_array
        The n by n matrix, for the `w_res` of a `Reservoir`. It is sparse if `density` is below 1.

    Raises
    ------
    InputError
        If an argument is invalid, or the matrix would exceed the memory or 400 million entries.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> matrix = hw.random_matrix(50, spectral_radius=0.9)
    >>> print(np.abs(np.linalg.eigvals(matrix)).max().round(2))
    0.9
    """
    if not 0 < validate_real("density", density) <= 1:
        raise InputError(f"density must be above 0 and at most 1, not {density}.")
    if not validate_real("spectral_radius", spectral_radius) > 0:
        raise InputError(f"spectral_radius must be positive, not {spectral_radius}.")
    n = _validate_size(n, density * validate_integer("neurons", n), 16 if density == 1 else 40)
    rng = generator(derive_key(validate_integer("seed", seed, 0), "w_res"))
    if density == 1:
        matrix = rng.standard_normal((n, n))
    else:
        from scipy import sparse

        # With a source for every neuron there is always a cycle, so the radius cannot be zero.
        fan_in = max(1, round(density * n))
        sources = np.sort(_draw_sources(rng, n, fan_in), axis=1).ravel()
        entries = rng.standard_normal(n * fan_in), sources, np.arange(n + 1) * fan_in
        matrix = sparse.csc_array(entries, shape=(n, n))
    return matrix * (spectral_radius / estimate_spectral_radius(matrix))


def build_positive_matrix(n: int, seed: int = 0) -> Array:
    """Return non-negative, uniformly distributed entries, scaled to a mean of exactly 1/n.

    Without the scaling, feedback would amplify the sampling error of the mean by about 2 / (1 - gamma).
    """
    entries = generator(derive_key(seed, "w_res")).random((_validate_size(n, n, 16), n))
    return np.asarray(entries / (n * entries.mean()))


@compile_kernel
def _iterate_sparse_powers(starts: Array, rows: Array, entries: Array, vector: Array, growth: Array) -> None:
    """Multiply `vector` repeatedly by a CSC matrix, and store each product's gain in `growth`."""
    product = np.zeros_like(vector)
    for iteration in range(len(growth)):
        for column in range(len(vector)):
            value = vector[column]
            for entry in range(starts[column], starts[column + 1]):
                product[rows[entry]] += entries[entry] * value
        power = 0.0
        for value in product:
            power += value * value
        growth[iteration] = norm = math.sqrt(power)
        for index in range(len(vector)):
            vector[index], product[index] = product[index] / norm, 0.0


def estimate_spectral_radius(matrix: Any) -> float:
    """Return the spectral radius to about 0.1%, from the growth rate of the powers of `matrix`.

    A random matrix's largest eigenvalues cluster on a circle, where ARPACK is slow and can miss the largest.
    """
    n = matrix.shape[0]
    with serial_blas:
        if n <= _MAX_SQUARING_SIZE:
            power = np.array(matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), np.float64)
            log_radius = 0.0
            for squaring in range(_SQUARING_COUNT):
                power = power @ power if squaring else power
                norm = np.abs(power).max()
                log_radius += math.log(norm) / 2**squaring
                # Flush negligible entries to zero, because denormal arithmetic is slow.
                power = np.where(np.abs(power) > 1e-15 * norm, power / norm, 0).astype(np.float32)
            return math.exp(log_radius)
        vector, growth = generator(0).standard_normal(n), np.empty(_POWER_ITERATIONS)
        if isinstance(matrix, np.ndarray):
            for iteration in range(_POWER_ITERATIONS):
                vector = matrix @ vector
                growth[iteration] = math.sqrt(vector @ vector)
                vector /= growth[iteration]
        else:
            # Unsigned indices spare the kernel its checks for negative ones.
            csc = matrix.tocsc()
            indices = csc.indptr.astype(np.uint64), csc.indices.astype(np.uint32)
            _iterate_sparse_powers(*indices, csc.data.astype(np.float64, copy=False), vector, growth)
    return math.exp(np.log(growth[_POWER_ITERATIONS // 3 :]).mean())


def check_matrix_options(matrix: str, **is_option_set: bool) -> None:
    """Raise `InputError` if `matrix` is unknown, or if an option of another matrix is set."""
    if matrix not in MATRICES:
        raise build_unknown_name_error("matrix", matrix, MATRICES)
    for name, required in _MATRIX_OF_OPTION.items():
        if is_option_set.get(name) and matrix != required:
            raise InputError(f"{name} belongs to the {required} matrix, but the matrix is {matrix}.")


def build_named_matrix(
    matrix: str, n: int, *, zeta: int = 2, edges: str = "cut", density: float = 1.0, seed: int = 0
) -> Any:
    """Build one of `MATRICES`. Its spectral radius is 1 or slightly less, so gamma sets the reservoir's."""
    check_matrix_options(matrix, zeta=zeta != 2, edges=edges != "cut", density=density != 1)
    match matrix:
        case "uniform":
            return uniform_matrix(n)
        case "band":
            return band_matrix(n, zeta, edges)
        case "ring":
            return ring_matrix(n)
        case "random":
            return random_matrix(n, density=density, seed=seed)
    return build_positive_matrix(n, seed)


def build_paper_reservoir(w_res: Any, gamma: float, *, leak: float = 1.0, bias: float = 0.0) -> Reservoir:
    """Return Moskvitin and Semenova's network: w_in = 1, beta = 1 - gamma, and the mean state as output."""
    return Reservoir(w_in=np.ones(w_res.shape[0]), w_res=w_res, gamma=gamma, leak=leak, bias=bias)
