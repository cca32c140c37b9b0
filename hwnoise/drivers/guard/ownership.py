"""Claims on instruments, one file for each open bench, which order a guard and the next run.

A run waits for the guard of a dead run before it connects. A guard skips any instrument that a newer
live run has claimed. Both decisions are made under one file lock, so exactly one of the two proceeds.
"""

import contextlib
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import psutil

from hwnoise.core.errors import InstrumentError

_GUARD_TIMEOUT = 600.0
_LOCK_TIMEOUT = 10.0
_POLL_INTERVAL = 0.05


def get_guard_directory() -> Path:
    """Return the directory of the claims and of the guards' log, and create it if necessary."""
    # On Windows, the temporary directory already belongs to one user.
    name = f"hwnoise-guard-{os.getuid()}" if hasattr(os, "getuid") else "hwnoise-guard"
    directory = Path(os.environ.get("HWNOISE_GUARD_DIRECTORY") or Path(tempfile.gettempdir(), name))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _is_running(pid: int | None, argument: str | None = None) -> bool:
    """Return whether `pid` is running and, to exclude a reused pid, has `argument` in its command line."""
    try:
        if pid is None or (process := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
            return False
        return argument is None or argument in process.cmdline()
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return argument is None


@contextlib.contextmanager
def _lock_claims() -> Iterator[dict[str, dict[str, Any]]]:
    """Hold the lock, and yield the claims by token. Those whose run and guard have ended are deleted."""
    directory, claims = get_guard_directory(), {}
    with filelock.FileLock(directory / "claims.lock", timeout=_LOCK_TIMEOUT):
        for path in directory.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                claim = json.loads(path.read_text())
                claim["is_live"] = _is_running(claim["pid"])
                if claim["is_live"] or _is_running(claim["guard_pid"], path.stem):
                    claims[path.stem] = claim
                else:
                    path.unlink()
        yield claims


def find_taken_keys(token: str) -> set[str]:
    """Return the keys of the instruments that a live run has claimed after the claim `token`."""
    with _lock_claims() as claims:
        newer_claims = [claim for other, claim in claims.items() if other > token and claim["is_live"]]
        return {key for claim in newer_claims for key in claim["keys"]}


class Claim:
    """A context manager that releases its instruments on exit. Tokens sort by their time of creation."""

    def __init__(self) -> None:
        self.token = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        self._path: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._path:
            with contextlib.suppress(OSError), _lock_claims():
                self._path.unlink()

    @contextlib.contextmanager
    def _lock_after_guards(self, keys: set[str]) -> Iterator[None]:
        deadline = time.monotonic() + _GUARD_TIMEOUT
        while True:
            try:
                with _lock_claims() as claims:
                    orphans = [
                        item for item in claims.values() if not item["is_live"] and keys & {*item["keys"]}
                    ]
                    if not orphans:
                        yield
                        return
            except OSError as error:
                hint = "set HWNOISE_GUARD_DIRECTORY to a writable local directory"
                raise InstrumentError(
                    f"Cannot record the use of the instruments ({error}); {hint}."
                ) from None
            if time.monotonic() > deadline:
                raise InstrumentError(
                    f"The guard process {orphans[0]['guard_pid']} of an earlier run is still switching these "
                    f"instruments off after {_GUARD_TIMEOUT:g} s."
                )
            time.sleep(_POLL_INTERVAL)

    def wait_for_guards(self, keys: Iterable[str]) -> None:
        """Block until no guard of a dead run is responsible for an instrument in `keys`."""
        with self._lock_after_guards(set(keys)):
            pass

    def take_instruments(self, keys: Iterable[str], guard_pid: int | None = None) -> None:
        """Wait as `wait_for_guards` does, and record this process as the user of `keys`."""
        with self._lock_after_guards(unique_keys := set(keys)):
            self._path = get_guard_directory() / f"{self.token}.json"
            # A kill during the write must not leave an incomplete claim.
            temporary_path = self._path.with_name("claim.tmp")
            claim = {"pid": os.getpid(), "guard_pid": guard_pid, "keys": sorted(unique_keys)}
            temporary_path.write_text(json.dumps(claim))
            temporary_path.replace(self._path)
