"""Signal, console and exit handlers that switch the outputs off while this process can still run code."""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

from hwnoise.core.errors import InstrumentError

# Closing the terminal sends SIGHUP and Ctrl-\ SIGQUIT; on Windows, Ctrl-Break sends SIGBREAK.
_SIGNAL_NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
_FATAL_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
_CTRL_C_EVENT, _CTRL_BREAK_EVENT = 0, 1


class _Stoppable(Protocol):
    def handle_interrupt(self) -> None: ...

    def abort_operations(self) -> None: ...

    def close(self) -> None: ...


_stations: list[_Stoppable] = []
_signal_pipes: dict[int, int] = {}
"""The write end of the pipe of each signal that a watcher thread handles."""
_console_handlers: list[Any] = []


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _dispatch_interrupt() -> None:
    for station in _stations[::-1]:
        station.handle_interrupt()


def _close_stations() -> None:
    stations = _stations[::-1]
    for station in stations:
        station.abort_operations()
    for station in stations:
        try:
            station.close()
        except InstrumentError as error:
            logging.getLogger("hwnoise").error("%s", error)


def _handle_fatal_signal(number: int, frame: FrameType | None) -> None:
    # Python joins other threads before it exits, so a thread that drives a bench must be stopped.
    for station in _stations[::-1]:
        station.abort_operations()
    _dispatch_interrupt()  # a notebook kernel catches SystemExit
    raise SystemExit(128 + number)


@dataclass(frozen=True)
class _InterruptHandler:
    """Switches the outputs off if the previous handler raises, even if the program catches the exception."""

    previous: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.previous(number, frame)
        except BaseException:
            _dispatch_interrupt()
            raise


def _watch_signal(number: int, pipe: int) -> None:
    with open(pipe, "rb", buffering=0) as stream:
        while data := stream.read(2**16):
            if number != signal.SIGINT:
                _close_stations()
                faulthandler.unregister(number)
                os.kill(os.getpid(), number)
            elif b"Stack" in data:  # the header of a traceback, which may arrive in several parts
                _dispatch_interrupt()


def _start_signal_watchers() -> None:
    """Handle signals without the main thread, which alone may call `signal.signal`.

    `faulthandler` accepts a registration from any thread, and writes to a pipe when the signal arrives.
    """
    for number in (signal.SIGINT, *_FATAL_SIGNALS):
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if number not in _signal_pipes and signal.getsignal(number) is default:
            read_end, _signal_pipes[number] = os.pipe()
            threading.Thread(target=_watch_signal, args=(number, read_end), daemon=True).start()
            chain = number == signal.SIGINT
            faulthandler.register(number, _signal_pipes[number], all_threads=False, chain=chain)


def _stop_signal_watchers() -> None:
    with contextlib.suppress(KeyError):
        while True:
            number, pipe = _signal_pipes.popitem()
            faulthandler.unregister(number)
            os.close(pipe)


def _handle_console_event(event: int) -> bool:
    """Run in a new thread by Windows, which ends the process 5 s after its console is closed."""
    if event == _CTRL_C_EVENT:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            threading.Thread(target=_dispatch_interrupt).start()
    elif event != _CTRL_BREAK_EVENT or signal.getsignal(_FATAL_SIGNALS[-1]) is signal.SIG_DFL:
        _close_stations()
    return False


def _set_console_handler(is_enabled: bool) -> None:
    if sys.platform == "win32":
        import ctypes

        # The callback is never freed, because it may be running when it is unregistered.
        if not _console_handlers:
            _console_handlers.append(ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)(_handle_console_event))
        ctypes.windll.kernel32.SetConsoleCtrlHandler(_console_handlers[0], is_enabled)


def install_signal_handlers(*cell_info: object) -> None:
    """Install any missing handler. A notebook kernel replaces the SIGINT handler before every cell."""
    if not _stations:
        return
    if not _is_main_thread():
        if sys.platform != "win32":
            _start_signal_watchers()
        return
    _stop_signal_watchers()
    if callable(handler := signal.getsignal(signal.SIGINT)) and not isinstance(handler, _InterruptHandler):
        signal.signal(signal.SIGINT, _InterruptHandler(handler))
    for number in _FATAL_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _handle_fatal_signal)


def _remove_signal_handlers() -> None:
    _stop_signal_watchers()
    if _is_main_thread():
        if isinstance(handler := signal.getsignal(signal.SIGINT), _InterruptHandler):
            signal.signal(signal.SIGINT, handler.previous)
        for number in _FATAL_SIGNALS:
            if signal.getsignal(number) is _handle_fatal_signal:
                signal.signal(number, signal.SIG_DFL)


def _clear_stations() -> None:
    """A forked child shares the parent's connections, and must not switch the parent's outputs off."""
    _stations.clear()
    _remove_signal_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_stations)


@contextlib.contextmanager
def register_shutdown(station: _Stoppable) -> Iterator[None]:
    """Within the block, shut `station` down on Ctrl-C, a fatal signal, a closed console, and at exit."""
    _stations.append(station)
    atexit.register(station.close)
    if len(_stations) == 1:
        _set_console_handler(True)
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register("pre_run_cell", install_signal_handlers)  # a second registration is ignored
    install_signal_handlers()
    try:
        yield
    finally:
        atexit.unregister(station.close)
        with contextlib.suppress(ValueError):
            _stations.remove(station)
        if not _stations:
            _set_console_handler(False)
            _remove_signal_handlers()


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defer SIGINT and the fatal signals until the end of the block."""
    pending: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: signal.raise_signal(pending[0]) if pending else None)
        if _signal_pipes and _is_main_thread():
            install_signal_handlers()  # `signal.signal` would silently replace the watchers' handlers
        for number in (signal.SIGINT, *_FATAL_SIGNALS) if _is_main_thread() else ():
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, frame: pending.append(number))
        yield
