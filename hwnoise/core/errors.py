"""The errors that hwnoise raises. The command line prints each as one sentence."""


class HwnoiseError(Exception):
    """The base of every error whose message is written for the user.

    Examples
    --------
    >>> import hwnoise as hw
    >>> issubclass(hw.InputError, hw.HwnoiseError)
    True
    """


class InputError(HwnoiseError, ValueError):
    """An argument, a setting or a file's content is invalid. It is also a `ValueError`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.open_device("tanh", d_a=-1)
    Traceback (most recent call last):
    hwnoise.core.errors.InputError: d_a must be greater than or equal to 0, not -1.
    """


class RunFileError(HwnoiseError, OSError):
    """A run file or another output cannot be created, written or parsed. It is also an `OSError`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> try:
    ...     hw.load_run("missing.h5")
    ... except hw.RunFileError as error:
    ...     print("missing.h5" in str(error))
    True
    """


class InstrumentError(HwnoiseError, RuntimeError):
    """An instrument is unreachable, has lost synchronisation or reports an error.

    It is also a `RuntimeError`. An experiment that raises it first switches the bench's outputs off.

    Examples
    --------
    >>> import hwnoise as hw
    >>> try:
    ...     with hw.reservoir_from_callable(lambda inputs: 1 / 0, node_count=2, limits=(0, 1)) as bench:
    ...         hw.record_states(bench, [0.0, 0.5])
    ... except hw.InstrumentError:
    ...     print("failed")
    failed
    """


class DivergenceError(HwnoiseError, ArithmeticError):
    """A reservoir's state grew without bound. It is also an `ArithmeticError`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> try:
    ...     hw.esn_noise_study(hw.open_device("linear"), neurons=5, gamma=3)
    ... except hw.DivergenceError:
    ...     print("diverged")
    diverged
    """

    @classmethod
    def at_step(cls, step: int) -> DivergenceError:
        return cls(
            f"The reservoir diverged by step {step}; lower gamma, its spectral radius or the neuron's slope."
        )
