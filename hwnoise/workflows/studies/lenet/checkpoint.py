"""The stored arguments of a LeNet study, with which the same command continues an interrupted one."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hwnoise.core.errors import RunFileError
from hwnoise.core.types import Array
from hwnoise.device.keys import KeySource
from hwnoise.runfile.storage import create_file_atomically

ARGUMENTS_FILENAME = "arguments.json"


def build_arguments(
    images: Array, labels: Array, trials: int, loss: float, seed: int | None
) -> dict[str, Any]:
    digest = hashlib.sha256(images.tobytes())
    digest.update(labels.tobytes())
    return {"images": digest.hexdigest(), "trials": trials, "loss": float(loss), "seed": seed}


def find_interrupted_seed(
    directory: Path, run_filenames: Iterable[str], arguments: dict[str, Any]
) -> int | None:
    """Return the seed of the study in `directory`, or None if it has none. Raise if its arguments differ."""
    path = directory / ARGUMENTS_FILENAME
    if not path.is_file() or not any((directory / name).exists() for name in run_filenames):
        return None
    try:
        stored = json.loads(path.read_bytes())
        changed = [name for name, value in arguments.items() if value is not None and stored[name] != value]
        seed = KeySource(int(stored["seed"])).seed
    except (ValueError, KeyError, TypeError) as error:
        raise RunFileError(f"{path} is corrupt ({error}); choose another output directory.") from None
    if changed:
        values = ", ".join(
            "other images" if name == "images" else f"{name}={stored[name]}" for name in changed
        )
        raise RunFileError(
            f"{directory} holds an interrupted study with {values}; "
            "repeat its arguments to continue it, or choose another output directory."
        )
    logging.getLogger("hwnoise").info("Continuing the interrupted study in %s.", directory.parent)
    return seed


@contextmanager
def store_arguments(directory: Path, arguments: dict[str, Any]) -> Iterator[None]:
    """Write `arguments`, and remove them again if the study stops before its first run file."""
    path = directory / ARGUMENTS_FILENAME
    if not any(directory.glob("*.h5")):
        path.unlink(missing_ok=True)
    if not path.exists():
        with create_file_atomically(path) as temporary:
            temporary.write_text(json.dumps(arguments), encoding="utf-8")
    try:
        yield
    finally:
        if not any(directory.glob("*.h5")):
            path.unlink(missing_ok=True)
