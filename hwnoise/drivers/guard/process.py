"""The guard process. It is run as a script, and imports only the drivers that its bench uses.

Its standard input carries JSON lines from the parent: a header, then the list of active outputs whenever
that changes, and `null` when the bench is closed. End of file without `null` means that the parent died.
Its standard output carries its pid, and then `ready` once it is able to switch the outputs off.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import Any

_WINDOWS_DETACH_FLAGS = 0x08000000 | 0x00000200  # CREATE_NO_WINDOW | CREATE_NEW_PROCESS_GROUP
_WINDOWS_BREAKAWAY_FLAG = 0x01000000  # CREATE_BREAKAWAY_FROM_JOB


def start_detached(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Run this script outside the caller's process group, session, console and, if permitted, job."""
    command = [sys.executable, "-P", __file__, *arguments]
    if sys.platform != "win32":
        return subprocess.Popen(command, start_new_session=True, **options)
    try:
        return subprocess.Popen(
            command, creationflags=_WINDOWS_DETACH_FLAGS | _WINDOWS_BREAKAWAY_FLAG, **options
        )
    except OSError:
        return subprocess.Popen(command, creationflags=_WINDOWS_DETACH_FLAGS, **options)


def _watch_parent(token: str) -> None:
    # A signal to every Python process, as at system shutdown, must leave time to switch the outputs off.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    header, outputs, reply_pipe = json.loads(line), [], os.dup(1)
    os.dup2(2, 1)
    os.write(reply_pipe, b"\n%d\n" % os.getpid())
    sys.path[:] = header["path"]
    # Importing the drivers only after the parent's death would delay the shutdown.
    action = pickle.loads(bytes.fromhex(header["task"]))()
    with contextlib.suppress(OSError):
        os.write(reply_pipe, b"ready\n")
    for line in iter(sys.stdin.buffer.readline, b""):
        if line.endswith(b"\n") and (outputs := json.loads(line)) is None:
            return
    for message in action(token, outputs) if outputs else ():
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        # The launcher exits at once, so that killing the parent's process tree does not reach the guard.
        guard = start_detached(["watch", sys.argv[2]], stdin=0, stdout=1, stderr=2)
    else:
        _watch_parent(sys.argv[2])
    os._exit(0)
