"""A model's inputs and targets as batches of arrays, from an array, a tuple, a dict or a data loader."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array

type Inputs = dict[str | int, Any]
"""A model's arguments by position or by name. An array has the samples along its first axis."""

_TARGET_KEYS = ("labels", "label", "targets", "target")
_MAX_ITERATOR_BYTES = 2**30


def convert_to_array(name: str, values: Any) -> Array:
    """Return a tensor or a nested sequence as an array, without a copy if that is possible."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    elif np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries; fill them in or leave them out.")
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(
            f"{name} must be a regular array, but its rows differ in length; pad them."
        ) from None
    if array.dtype.kind == "O":
        raise InputError(f"{name} must be an array or a tensor, not {type(values).__name__}.")
    return array


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_batched(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def describe_input(key: str | int) -> str:
    return f"inputs[{key!r}]"


def select_samples(inputs: Inputs, rows: slice) -> Inputs:
    return {key: value[rows] if _is_batched(value) else value for key, value in inputs.items()}


def count_samples(inputs: Inputs) -> int:
    lengths = {key: len(value) for key, value in inputs.items() if _is_batched(value)}
    if not lengths:
        types = ", ".join(type(value).__name__ for value in inputs.values()) or "nothing"
        raise InputError(
            f"inputs must hold an array with the samples along its first axis, but holds {types}."
        )
    if len(set(lengths.values())) > 1:
        details = ", ".join(f"{describe_input(key)} has {length:,}" for key, length in lengths.items())
        raise InputError(f"All inputs must have the same sample count along their first axis, but {details}.")
    return next(iter(lengths.values()))


class Batch(NamedTuple):
    inputs: Inputs
    targets: Any
    """An array, or None."""

    def select_samples(self, rows: slice) -> Batch:
        return Batch(select_samples(self.inputs, rows), None if self.targets is None else self.targets[rows])

    def update_digest(self, digest: Any) -> None:
        for key, value in (*sorted(self.inputs.items(), key=lambda item: str(item[0])), ("", self.targets)):
            digest.update(
                repr((key, (value.shape, value.dtype.str) if _is_batched(value) else value)).encode()
            )
            if _is_batched(value):
                digest.update(np.ascontiguousarray(value).view(np.uint8))


@contextlib.contextmanager
def _fix_loader_order(loader: object) -> Iterator[None]:
    """Make a DataLoader shuffle identically in every pass, and restore the generators that it advances."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    owners = loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
    candidates = [torch.default_generator, *(getattr(owner, "generator", None) for owner in owners)]
    states = [(item, item.get_state()) for item in candidates if isinstance(item, torch.Generator)]
    try:
        for generator, _ in states:
            generator.manual_seed(0)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _is_batch_list(inputs: object) -> bool:
    """Return whether `inputs` is a list of batches, and not a nested list of numbers or a list of arrays."""
    if not (isinstance(inputs, list) and inputs):
        return False
    return isinstance(first := inputs[0], Mapping) or (
        isinstance(first, list | tuple)
        and any(_is_array(item) or isinstance(item, Mapping) for item in first)
    )


class BatchSource:
    """The samples of a run.

    Parameters
    ----------
    inputs
        An array, a tuple or a dict of arrays, or an iterable of batches.
    targets
        An array. With None, they are a dict's labels, or the last item of each batch of an iterable.
    validate_inputs
        Returns a batch's inputs as the model takes them.
    input_count
        The number of inputs that the model requires.
    """

    def __init__(
        self, inputs: Any, targets: Any, validate_inputs: Callable[[Inputs], Inputs], input_count: int
    ) -> None:
        self._validate_inputs, self._input_count = validate_inputs, input_count
        self._loader: Iterable[Any] | None = None
        self._digest: str | None = None
        self.has_tensors = hasattr(targets, "detach")
        """Whether the targets, or without any the inputs, were PyTorch tensors."""
        self._targets = None if targets is None else convert_to_array("targets", targets)
        if self._targets is not None and not self._targets.ndim:
            raise InputError(f"targets must be an array with one entry per sample, not {targets!r:.60}.")
        self.arrays: Batch | None = None
        """All samples, unless they are streamed from an iterable."""
        if isinstance(inputs, list) and len(inputs) == input_count > 1 and all(map(_is_array, inputs)):
            inputs = tuple(inputs)
        if _is_array(inputs) or (isinstance(inputs, Mapping | list | tuple) and not _is_batch_list(inputs)):
            self.arrays = self._build_batch(inputs, None)
        else:
            self._loader = self._open_loader(inputs)

    def _open_loader(self, inputs: Any) -> Iterable[Any]:
        if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
            hint = "; wrap a Dataset in a DataLoader" if hasattr(inputs, "__getitem__") else ""
            expected = "an array, a tuple or a dict of arrays, or a DataLoader"
            raise InputError(f"inputs must be {expected}, not {type(inputs).__name__}{hint}.")
        if self._targets is not None and "Random" in type(getattr(inputs, "sampler", None)).__name__:
            raise InputError("inputs is a shuffling DataLoader, so its batches must hold the targets.")
        if not isinstance(inputs, Iterator):
            return inputs
        batches, byte_count = [], 0  # a run makes several passes, and an iterator only one
        for item in inputs:
            batches.append(item)
            values = self._split_item(item, True)[0].values()
            if (
                byte_count := byte_count + sum(getattr(x, "nbytes", 0) for x in values)
            ) > _MAX_ITERATOR_BYTES:
                raise InputError(
                    "inputs is an iterator of more than 1 GB; pass a DataLoader, which can repeat."
                )
        return batches

    def _split_item(self, item: Any, is_streamed: bool) -> tuple[Inputs, Any]:
        """Return the arguments in `item`, and the targets in it or None."""
        targets = None
        if is_streamed and isinstance(item, list | tuple):
            is_pair = len(item) == 2 and isinstance(item[0], Mapping | list | tuple)
            if self._targets is None and (is_pair or len(item) > max(1, self._input_count)):
                *item, targets = item
            is_nested = len(item) == 1 and isinstance(item[0], Mapping | list | tuple)
            item = item[0] if is_nested else item
            item = tuple(item) if isinstance(item, list) and all(map(_is_array, item)) else item
        if isinstance(item, Mapping):
            arguments: Inputs = dict(item)
            key = next((key for key in _TARGET_KEYS if key in arguments), None)
            embedded = None if key is None else arguments.pop(key)
            return arguments, embedded if targets is None else targets
        is_tuple = isinstance(item, tuple) and any(map(_is_array, item))
        return dict(enumerate(item if is_tuple else [item])), targets

    def _build_batch(self, item: Any, start: int | None) -> Batch:
        """Return `item` as a batch whose first sample has the index `start`; None if it is the only batch."""
        arguments, targets = self._split_item(item, start is not None)
        if self._targets is None:
            values = arguments.values() if targets is None else [targets]
            self.has_tensors = any(hasattr(value, "detach") for value in values)
        for key, value in arguments.items():
            if not (value is None or isinstance(value, int | float | str)):
                arguments[key] = convert_to_array(describe_input(key), value)
        inputs = self._validate_inputs(arguments)
        count = count_samples(inputs)
        if self._targets is not None:
            targets = self._targets if start is None else self._targets[start : start + count]
        elif targets is not None:
            targets = np.atleast_1d(convert_to_array("targets", targets))
        if targets is not None and len(targets) != count:
            noun = get_sample_noun(inputs)
            raise InputError(
                f"targets must have an entry for each of the {count:,} {noun}, but has shape {targets.shape}."
            )
        return Batch(inputs, targets)

    def visit_batches(self, visit_batch: Callable[[Batch], object], max_size: int | None = None) -> None:
        """Call `visit_batch` with each batch of at most `max_size` samples, in the same order every time."""

        def visit_parts(batch: Batch) -> None:
            count = count_samples(batch.inputs)
            for start in range(0, count, size := max_size or count):
                visit_batch(batch.select_samples(slice(start, start + size)))

        if self.arrays is not None:
            visit_parts(self.arrays)
            return
        assert self._loader is not None
        digest, start = hashlib.sha256(), 0
        with _fix_loader_order(self._loader):
            for item in self._loader:
                (batch := self._build_batch(item, start)).update_digest(digest)
                start += count_samples(batch.inputs)
                visit_parts(batch)
        if not start:
            raise InputError("inputs has no batch.")
        if self._targets is not None and start != len(self._targets):
            raise InputError(f"inputs has {start:,} samples, but targets has {len(self._targets):,}.")
        if self._digest not in (None, digest.hexdigest()):
            raise InputError("inputs gives different samples in each pass; disable its random transforms.")
        self._digest = digest.hexdigest()

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 digest of all inputs and targets."""
        if self.arrays is not None:
            self.arrays.update_digest(digest := hashlib.sha256())
            return digest.hexdigest()
        if self._digest is None:
            self.visit_batches(lambda batch: None)
        return str(self._digest)


def get_sample_noun(inputs: Inputs) -> str:
    return "images" if [np.ndim(value) for value in inputs.values()] == [4] else "samples"


def name_inputs(inputs: Inputs, names: Sequence[str]) -> Inputs:
    """Return `inputs` with each position replaced by its entry in `names`, if there is one."""
    return {names[key] if isinstance(key, int) and key < len(names) else key: x for key, x in inputs.items()}
