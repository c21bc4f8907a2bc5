"""Which files a load has read, and whether they are still the same.

Python reports each `open` to an audit hook. The hook cannot be removed and slows every audited call a little, so it
is installed only once a cache with `directory=` has a miss. A library that opens files in C is not seen.
"""

import contextlib
import fcntl
import functools
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

_LARGEST_HASHED = 2**28  # bytes; a larger file counts by its size and time alone
_TOO_RECENT = 50_000_000  # nanoseconds in which a second write may leave the time of modification as it is
_LONGEST_PATH = 4096
_DESCRIPTORS = "/proc/self/fd"
_NOT_DATA = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
_NOT_DATA_WITHIN = "/site-packages/", "/dist-packages/", "/epochless-v"
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class Stamp(NamedTuple):
    """A file as it was when it was opened."""

    path: str
    size: int
    modified: int  # -1 if that was too recent to rely on
    contents: str | None = None  # a hash


Opened = dict[str, Stamp | None]  # None stands for a file that was written


class _Recording(threading.local):
    """The files that this thread's load has opened so far."""

    opened: Opened | None = None


_recording = _Recording()


@contextlib.contextmanager
def recording(into: Opened) -> Iterator[None]:
    _install_hook()
    outer, _recording.opened = _recording.opened, into
    try:
        yield
    finally:
        _recording.opened = outer
        note_opened(into)  # a memoized function's files are its caller's too


def is_recording() -> bool:
    return _recording.opened is not None


def note_opened(opened: Opened) -> None:
    """Take what another thread has recorded for this one's."""
    if _recording.opened is not None:
        _recording.opened.update(opened | _recording.opened)


def note_paths(values: Iterable[Any]) -> None:
    """Take those of a call's arguments that name a file for read, whatever opens them."""
    if _recording.opened is not None:
        for value in values:
            if isinstance(value, os.PathLike | str):
                _note(value, False)


def stamp_of(path: str) -> Stamp | None:
    """Without its contents. None unless it is an ordinary file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    settled = time.time_ns() - status.st_mtime_ns > _TOO_RECENT
    return Stamp(path, status.st_size, status.st_mtime_ns if settled else -1) if stat.S_ISREG(status.st_mode) else None


def stamp_of_data(path: str) -> Stamp | None:
    """None also for a file of the system, of a library or of ours."""
    is_other = len(path) >= _LONGEST_PATH or path.startswith(_NOT_DATA) or path.endswith((".py", ".pyc"))
    return None if is_other or any(part in path for part in _NOT_DATA_WITHIN) else stamp_of(path)


def open_in_this_process() -> set[str]:
    """The paths behind its descriptors, but for those that only write or append. Nothing where /proc is missing."""
    found = set()
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # it has been closed since
            if not fcntl.fcntl(int(name), fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND):
                found.add(os.readlink(f"{_DESCRIPTORS}/{name}"))
    return found


def some_with_contents(stamps: Iterable[Stamp]) -> Iterator[Stamp]:
    """For files that no load has read whole, and that may be a whole dataset: no more is hashed than of one file."""
    left = _LARGEST_HASHED
    for stamp in stamps:
        fits = stamp.size <= left
        left -= stamp.size * fits
        yield with_contents(stamp) if fits else stamp


def with_contents(stamp: Stamp, at_any_size: bool = False) -> Stamp:
    """None are recorded if the file has changed since, so that it then counts as changed."""
    if stamp.size > _LARGEST_HASHED and not at_any_size:
        return stamp
    contents = _hash(stamp) if stamp.modified < 0 else _known_hash(stamp)
    now = stamp_of(stamp.path)
    is_same = now is None or (now.size == stamp.size and stamp.modified in (-1, now.modified))
    return stamp._replace(contents=contents if is_same else None)


def refreshed(stamp: Stamp) -> Stamp | None:
    """The stamp as it would be now, or None if the file has other contents. One that is gone has not changed."""
    now = stamp_of(stamp.path)
    if now is None or (now.size == stamp.size and now.modified == stamp.modified >= 0):
        return stamp
    if now.size != stamp.size or stamp.contents is None:
        return None
    return now if (now := with_contents(now, at_any_size=True)).contents == stamp.contents else None


def _hash(stamp: Stamp) -> str | None:
    state, outer, _recording.opened = xxhash.xxh3_128(), _recording.opened, None
    try:
        with open(stamp.path, "rb") as file:
            for block in iter(functools.partial(file.read, 2**20), b""):
                state.update(block)
    except OSError:
        return None
    finally:
        _recording.opened = outer
    return state.hexdigest()


_known_hash = functools.lru_cache(256)(_hash)  # many samples may come from one file


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _recording.opened is not None and not isinstance(arguments[0], int):
        _note(arguments[0], bool((arguments[2] or 0) & _WRITES))


def _note(name: Any, written: bool) -> None:
    opened, path = _recording.opened, os.fsdecode(name)
    if opened is None:
        return
    if written:
        opened[path] = None
    elif path not in opened and (stamp := stamp_of_data(path)):
        opened[path] = stamp
