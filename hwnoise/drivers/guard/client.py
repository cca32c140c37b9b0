"""The parent's side of the guard process."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import weakref

from hwnoise.core.errors import InstrumentError
from hwnoise.drivers.guard.ownership import get_guard_directory
from hwnoise.drivers.guard.process import start_detached

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """Starts a guard, and blocks until it watches this process.

    `task` is a pickled function that returns the action. If this process dies with active outputs, the
    guard calls `action(token, outputs)` and logs the messages that it yields.
    """

    def __init__(self, token: str, task: bytes) -> None:
        log_path, reply = get_guard_directory() / "guard.log", b""
        self._outputs: list[str] = []
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        try:
            if getattr(sys, "frozen", False):
                raise OSError("sys.executable is a frozen application, not Python")
            with log_path.open("ab") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
                launcher = start_detached(["launch", token], env=environment, **pipes)
            assert launcher.stdin is not None
            assert launcher.stdout is not None
            self._pipe, self._replies = launcher.stdin, launcher.stdout
            self._send_message({"path": [os.fspath(entry) for entry in sys.path], "task": task.hex()})
            launcher.wait()
            # A site customisation may print before the guard's pid.
            while (reply := self._replies.readline()) and not reply.strip().isdigit():
                pass
            self.pid = int(reply)
        except (OSError, ValueError) as error:
            raise self._build_error(str(error) if isinstance(error, OSError) else None) from None
        _guards.add(self)

    def _build_error(self, cause: str | None = None) -> InstrumentError:
        cause = cause or f"see {get_guard_directory() / 'guard.log'}"
        hint = "set guard = false in the bench file to run without it"
        return InstrumentError(f"The guard process did not start ({cause}); {hint}.")

    def wait_until_ready(self) -> None:
        """Block until the guard has loaded its action. Call this before an output goes on."""
        if not self._replies.closed:
            if not self._replies.readline():
                raise self._build_error()
            self._replies.close()

    def _send_message(self, message: object) -> None:
        data = memoryview(f"{json.dumps(message)}\n".encode())
        while data:
            data = data[self._pipe.write(data) :]

    def report_outputs(self, outputs: list[str]) -> None:
        """Send the outputs that may be on, in shutdown order."""
        if outputs == self._outputs or self._pipe.closed:
            return
        try:
            self._send_message(outputs)
            self._outputs = outputs
        except OSError:
            self.close_pipe()
            message = "The guard process %d has ended; outputs will stay on if this program is killed."
            logging.getLogger("hwnoise").warning(message, self.pid)

    def close_pipe(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.close()

    def close(self) -> None:
        """End the guard without running its action."""
        with contextlib.suppress(OSError, ValueError):
            self._send_message(None)
        self.close_pipe()
        self._replies.close()


def _close_inherited_pipes() -> None:
    """A forked child's copy of a pipe would hide the parent's death from the guard."""
    for guard in list(_guards):
        guard.close_pipe()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_pipes)
