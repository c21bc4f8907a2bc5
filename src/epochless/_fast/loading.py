"""Importing the kernels. Until they are there, and after any failure, the user's steps run.

The first time on a machine, a process of its own compiles them, so that no batch waits for that. It holds a lock on
this file meanwhile, and outlives a short program.
"""

import contextlib
import fcntl
import functools
import gc
import importlib.util
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from epochless._system.signals import ignoring_failure, pass_on_interruption
from epochless._system.warnings import warn

_MODULES = [f"epochless._fast.{name}" for name in ("pillow_operations", "tensor_operations", "tensor_colours")]
_PAUSE = 1.0  # seconds between looks at the lock
# Its first process ends at once, so that the program has no child which it does not know of.
_PROGRAM = """import os, sys
if not os.fork():
    sys.path[:] = sys.argv[1:]
    from epochless._fast import loading
    loading._import_kernels()"""


class _NotCompiled(Exception):
    """The disk lacks a kernel."""


class _State:
    """Of this process."""

    def __init__(self) -> None:
        self.is_ready = self.is_importing = self.has_asked = False
        self.next_try = 0.0
        self.undo: list[Callable[[], Any]] = []  # for a child that another thread forks meanwhile


_state = _State()


def is_ready() -> bool:
    return _state.is_ready


def is_compiling() -> bool:
    """Whether they have been asked for here, and are yet to come."""
    return not _state.is_ready and 0 < _state.next_try < math.inf


def has_kernels(wait: bool = False) -> bool:
    state = _state
    if state.is_ready or state.is_importing or state.next_try > (sys.float_info.max if wait else time.monotonic()):
        return state.is_ready
    try:
        state.is_importing, state.next_try = True, time.monotonic() + _PAUSE
        if importlib.util.find_spec("numba") is None:
            state.next_try = math.inf
        else:
            _try_to_load(state, wait)
    except Exception as error:  # Numba does not fit this NumPy, or Ctrl-C has left it half imported
        pass_on_interruption(error)
        state.next_try = math.inf
        warn(
            f"Numba could not be loaded ({type(error).__name__}: {error}), so your transforms run as they are, with "
            "the same results. If its import was interrupted, restart Python. Otherwise: pip install --upgrade numba"
        )
    finally:
        state.is_importing, state.undo = False, []
    return state.is_ready


def _try_to_load(state: _State, wait: bool) -> None:
    with open(__file__, "rb") as lock, _without_collecting():
        state.undo.append(functools.partial(os.dup2, 2, lock.fileno(), False))  # closes it, but keeps its number taken
        if not _locked(lock, fcntl.LOCK_SH if wait else fcntl.LOCK_SH | fcntl.LOCK_NB):
            return
        if importlib.import_module("numba").config.DISABLE_JIT:
            state.next_try = math.inf
            return
        try:
            with _only_from_disk():
                _import_kernels()
        except _NotCompiled:
            if not (wait or state.has_asked or getattr(sys, "frozen", False)):
                state.has_asked = _locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return _compile_elsewhere(lock) if state.has_asked else None
            _import_kernels()  # what the other process has compiled, if anything, could not be kept
    state.is_ready = True


def _locked(file: Any, how: int) -> bool:
    try:
        fcntl.flock(file, how)
    except OSError as error:  # any other comes from a file system without locks, where each process asks for itself
        return not isinstance(error, BlockingIOError)
    return True


def _compile_elsewhere(lock: Any) -> None:
    with contextlib.suppress(OSError):
        quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [sys.executable, "-c", _PROGRAM, *map(os.fspath, sys.path)]
        subprocess.run(command, pass_fds=[lock.fileno()], start_new_session=True, check=False, **quiet)


def _import_kernels() -> None:
    for name in _MODULES:
        importlib.import_module(name)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Numba makes many objects, and none is garbage."""
    was_on = gc.isenabled()
    try:
        _state.undo += [gc.enable] * was_on
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _only_from_disk() -> Iterator[None]:
    """Numba would first import all that compiling needs, SciPy among it, which is two thirds of the time."""
    from numba.core import event

    thread, held = threading.get_ident(), dict[str, Any]()

    class Refuse(event.Listener):  # type: ignore[misc,unused-ignore]
        def on_start(self, event: Any) -> None:
            if threading.get_ident() == thread:
                raise _NotCompiled

        def on_end(self, event: Any) -> None:
            pass

    try:
        with ignoring_failure():
            from numba.core.registry import cpu_target
            from numba.core.runtime.nrt import rtsys

            context = cpu_target.target_context
            rtsys.initialize(context)
            held, refresh = vars(context), context.refresh
            held["refresh"] = lambda: None if threading.get_ident() == thread else refresh()
        with event.install_listener("numba:compile", Refuse()):
            yield
    finally:
        held.pop("refresh", None)


def is_missing(error: Exception) -> bool:
    return isinstance(error, _NotCompiled)


def after_fork() -> None:
    """The thread that was importing is not here to release the import's lock."""
    if _state.is_importing:
        _state.is_importing, _state.next_try = False, math.inf
        while _state.undo:
            _state.undo.pop()()
