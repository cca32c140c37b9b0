"""An echo state network's matrices."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer, validate_real

_MAX_INPUT = 1e12
_MAX_DENSE_SIZE = 300


@dataclass(frozen=True)
class UniformCoupling:
    """The n by n matrix whose entries all equal `weight`, without storing them. `uniform_matrix` returns one.

    Attributes
    ----------
    n : int
        The number of neurons.
    weight : float
        The value of every entry.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> np.array([1.0, 3.0]) @ hw.uniform_matrix(2)
    array([2., 2.])
    """

    n: int
    weight: float
    __array_ufunc__ = None  # makes `array @ coupling` dispatch to __rmatmul__

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.n, self.n

    @property
    def T(self) -> UniformCoupling:
        """The transpose, which is the same matrix."""
        return self

    def __rmatmul__(self, rows: Array) -> Array:
        return np.repeat(self.weight * rows.sum(axis=-1, keepdims=True), self.n, axis=-1)

    def toarray(self) -> Array:
        """Return the matrix as a dense array."""
        return np.full(self.shape, self.weight)


class Reservoir:
    """The weights of an echo state network, whose neurons are those of a device.

    With the input u, the state y, which starts at 0, and all signals in normalised units, each step
    computes::

        r[t]   = neuron(beta u[t] @ w_in + gamma y[t-1] @ w_res + bias)
        y[t]   = (1 - leak) y[t-1] + leak r[t]
        out[t] = y[t] @ w_out

    Parameters
    ----------
    w_in : array_like
        The input weights, as [neuron] or [input, neuron].
    w_res : array_like, sparse matrix or UniformCoupling
        The coupling as [source neuron, receiving neuron], such as that of `random_matrix`.
    w_out : array_like, optional
        The readout, as [neuron] or [neuron, output]. The default gives the mean of the neurons.
    gamma : float, default 0.5
        The weight of the feedback.
    beta : float, optional
        The weight of the input. The default is 1 - gamma.
    bias : float or array_like, default 0.0
        A constant drive: one value, or one per neuron.
    leak : float, default 1.0
        The weight of a new reading in the state, above 0 and at most 1.

    Raises
    ------
    InputError
        If the shapes do not match, or a value is not finite or is out of range.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> hw.Reservoir(w_in=np.ones(50), w_res=hw.random_matrix(50), gamma=0.9)
    Reservoir(n=50, gamma=0.9, beta=0.1, leak=1)
    """

    is_constant = False
    """Whether a sequence may reuse what it derived from this object in an earlier call."""

    def __init__(
        self,
        *,
        w_in: ArrayLike,
        w_res: Any,
        w_out: ArrayLike | None = None,
        gamma: float = 0.5,
        beta: float | None = None,
        bias: ArrayLike = 0.0,
        leak: float = 1.0,
    ) -> None:
        self.w_res = _validate_coupling(w_res)
        n = self.n = validate_integer("The number of neurons", self.w_res.shape[0])
        self.w_in = validate_array("w_in", w_in)
        self.w_out = np.full(n, 1 / n) if w_out is None else validate_array("w_out", w_out)
        self.gamma = validate_real("gamma", gamma)
        self.beta = 1 - self.gamma if beta is None else validate_real("beta", beta)
        self._explicit_beta = beta
        self.leak = validate_real("leak", leak)
        offsets = validate_array("bias", bias)
        if self.w_in.ndim not in (1, 2) or self.w_in.shape[-1] != n:
            raise InputError(f"w_in must have shape ({n},) or (inputs, {n}), not {self.w_in.shape}.")
        if self.w_out.ndim not in (1, 2) or self.w_out.shape[0] != n:
            raise InputError(f"w_out must have shape ({n},) or ({n}, outputs), not {self.w_out.shape}.")
        if offsets.shape not in ((), (n,)):
            raise InputError(f"bias must be a number or have shape ({n},), not {offsets.shape}.")
        if not 0 < self.leak <= 1:
            raise InputError(f"leak must be above 0 and at most 1, not {leak}.")
        self.bias = np.broadcast_to(offsets, (n,))

    def __repr__(self) -> str:
        return f"Reservoir(n={self.n}, gamma={self.gamma:g}, beta={self.beta:g}, leak={self.leak:g})"

    @property
    def input_matrix(self) -> Array:
        """The input weights multiplied by beta, always as [input, neuron]."""
        return self.beta * self.w_in.reshape(-1, self.n)

    @property
    def output_matrix(self) -> Array:
        """The readout, always as [neuron, output]."""
        return self.w_out.reshape(self.n, -1)

    def to_dense_coupling(self) -> Array:
        """Return `w_res` as a dense array."""
        return self.w_res if isinstance(self.w_res, np.ndarray) else np.asarray(self.w_res.toarray())

    @property
    def entry_count(self) -> int:
        """The number of values that w_res stores, which is proportional to a step's cost."""
        return self.n if isinstance(self.w_res, UniformCoupling) else int(self.w_res.size)

    def select_coupling_format(self) -> Any:
        """Return w_res for `rows @ w_res` in NumPy, where a small matrix is fastest when dense.

        :meta private:
        """
        return self.to_dense_coupling() if self.n <= _MAX_DENSE_SIZE else self.w_res

    def replace(self, **changes: Any) -> Reservoir:
        """Return a copy with some arguments changed.

        Parameters
        ----------
        **changes
            Any arguments of `Reservoir`.

        Returns
        -------
        Reservoir
            The new network. Unless beta was given, it follows a new gamma.
        """
        arguments = {
            name: getattr(self, name) for name in ("w_in", "w_res", "w_out", "gamma", "bias", "leak")
        }
        arguments["beta"] = self._explicit_beta
        return Reservoir(**arguments | changes)

    def mark_constant(self) -> Reservoir:
        """Return a shallow copy whose arrays the caller will not change while a sequence uses it."""
        constant = copy.copy(self)
        constant.is_constant = True
        return constant

    def validate_inputs(self, inputs: ArrayLike) -> Array:
        """Return `inputs` as a (steps, inputs) array.

        :meta private:
        """
        series = validate_array("inputs", inputs)
        if (magnitude := max(series.max(), -series.min())) >= _MAX_INPUT:
            raise InputError(f"inputs must be below {_MAX_INPUT:g} in magnitude, but reach {magnitude:g}.")
        input_count = self.w_in.size // self.n
        if series.ndim == 1 and input_count == 1:
            return series[:, None]
        if series.ndim != 2 or series.shape[1] != input_count:
            expected = "(steps,)" if input_count == 1 else f"(steps, {input_count})"
            raise InputError(f"inputs must have shape {expected} to match w_in, not {series.shape}.")
        return series


def validate_reservoir(reservoir: object) -> Reservoir:
    if not isinstance(reservoir, Reservoir):
        raise InputError(f"reservoir must be a hwnoise.Reservoir, not {type(reservoir).__name__}.")
    return reservoir


def _validate_coupling(w_res: Any) -> Any:
    if isinstance(w_res, UniformCoupling):
        validate_real("w_res", w_res.weight)
    elif hasattr(w_res, "tocsr"):
        w_res = w_res.tocsr()
        if w_res.nnz:
            validate_array("w_res", w_res.data)
    else:
        w_res = validate_array("w_res", w_res)
    if len(w_res.shape) != 2 or w_res.shape[0] != w_res.shape[1]:
        raise InputError(f"w_res must be a square matrix, not of shape {w_res.shape}.")
    return w_res
