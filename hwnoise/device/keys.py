"""Keys address random streams by purpose, so no result depends on the order of execution."""

import hashlib
import secrets
import sys

import numpy as np

from hwnoise.core.validation import validate_integer

Key = int
"""An unsigned 64-bit address of a stream of noise."""


def derive_key(key: Key, *labels: str | int) -> Key:
    """Return the child key of `key` for `labels`, such as `derive_key(key, "trial", 3)`."""
    text = "\0".join(str(part) for part in (key, *labels))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def generator(key: Key) -> np.random.Generator:
    """Return NumPy's counter-based generator at `key`, for draws outside the compiled kernels."""
    return np.random.Generator(np.random.Philox(key=key))


class KeySource:
    """Issues a device's keys, which are distinct and derived from one seed."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = secrets.randbits(32) if seed is None else validate_integer("seed", seed, 0, 2**63 - 1)
        self._call_indices = iter(range(sys.maxsize))  # thread-safe and, unlike itertools.count, picklable

    def restore_state(self, source: KeySource) -> None:
        """Continue as `source` would. A device's parts share one object, so it changes in place."""
        self.seed, self._call_indices = source.seed, source._call_indices

    def fresh(self) -> Key:
        """Return the next unused key."""
        return derive_key(self.seed, "call", next(self._call_indices))
