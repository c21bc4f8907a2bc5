"""Places that one load after another uses for its work in hand: an entry of a dict or a list, an array, or a file.

Loads that ran together would overwrite each other's. They are found by watching a few loads that run alone.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from epochless._calls.observation import paths_in
from epochless._files import recording
from epochless._plan.plan import Plan
from epochless._verify import thread_safety
from epochless._verify.holdings import Holdings

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_NOT_SCRATCH = "/proc/", "/sys/", os.devnull


class _Current(threading.local):
    """The files that this thread's load has named so far, and whether it opened each for writing."""

    files: dict[str, bool] | None = None


_current = _Current()


class Scratch:
    """What one process's watched loads have shown."""

    def __init__(self) -> None:
        self.found: str | None = None  # such a place, in words
        self._files: dict[str, tuple[bool, Any]] = {}  # whether a load wrote it, and how that load left it

    @contextlib.contextmanager
    def watching(self, source: Any, plan: Plan) -> Iterator[None]:
        _install_hook()
        holdings, outer = Holdings(source, plan), _current.files
        arrays, entries = thread_safety.buffer_hashes(holdings), thread_safety.entries(holdings)
        try:
            files = _current.files = {}
            yield
        finally:
            _current.files = outer
        arrays_now = thread_safety.buffer_hashes(Holdings(source, plan))
        places = [path for path in arrays.keys() & arrays_now.keys() if arrays[path] != arrays_now[path]]
        places += thread_safety.overwritten(entries)
        for path, is_written in files.items():
            state = _state_of(path)
            was_written, earlier = self._files.get(path, (False, state))
            if (is_written and was_written) or state != earlier:  # the second: a program or a C library wrote it
                places.append(f"the file {path}")
            self._files[path] = is_written, state
        self.found = self.found or next(iter(places), None)


def _state_of(path: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            status = os.stat(path)
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "subprocess.Popen", "os.remove") or (files := _current.files) is None:
        return
    if recording.is_paused():
        return
    if event == "subprocess.Popen":
        named = [(word, False) for word in paths_in([arguments[1][1:]])]
    else:
        flags = os.O_CREAT if event == "os.remove" else arguments[2] or 0
        is_a_log = flags & os.O_APPEND
        named = [] if isinstance(arguments[0], int) or is_a_log else [(arguments[0], bool(flags & _WRITES))]
    for name, is_written in named:
        if not (path := os.fsdecode(name)).startswith(_NOT_SCRATCH) and not path.endswith(".lock"):
            files[path] = files.get(path, False) or is_written
