"""Finding a nameless file by its name, through any living process of this user that holds it.

A process has at most one descriptor of each file, since closing a second would drop its locks.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import psutil

from epochless._store.shm import fd_server
from epochless._system import posix as system
from epochless._system import ulimits


@dataclass
class _Held:
    """A file that this process holds, and how often."""

    fd: int
    count: int = 1


_held: dict[str, _Held] = {}
_mutex = threading.RLock()


def create(name: str) -> int:
    with _mutex:
        held = _held[name] = _Held(system.nameless_file(name))
    offer()
    return held.fd


def acquire(name: str, pid: int) -> int | None:
    """A descriptor of the file, from this process or from `pid`. Each success needs one `release`."""
    with _mutex:
        if name in _held:
            _held[name].count += 1
            return _held[name].fd
        fd = fd_server.fetch(pid, name) if system.FALLBACK else _open_through_proc(pid, name)
        if fd is not None:
            _held[name] = _Held(fd)
    offer()
    return fd


def release(name: str) -> None:
    with _mutex:
        held = _held[name]
        held.count -= 1
        if not held.count:
            del _held[name]
            os.close(held.fd)


def release_all(test: Callable[[str], bool]) -> None:
    """Release each file whose name passes the test. It is for files that this process holds once."""
    with _mutex:
        for name in list(filter(test, list(_held))):
            release(name)


def offer() -> None:
    """Let others find what this process holds. With /proc they can anyway."""
    if system.FALLBACK:
        fd_server.serve(lambda: {name: held.fd for name, held in _held.copy().items()})


def find(prefix: str, first: Iterable[int] = ()) -> Iterator[tuple[int, list[str]]]:
    """Each process that holds files whose names start with `prefix`, with the names. Asks `first` first."""
    asked = set()
    for pid in itertools.chain([os.getpid()], first, _processes()):
        if pid in asked:
            continue
        asked.add(pid)
        if names := [name for name in _names(pid) if name.startswith(prefix)]:
            yield pid, names


def why_closed(pid: int) -> str | None:
    """What keeps this process from the files of that one. None if nothing does, or if that one has ended."""
    try:
        fd_server.greet(pid) if system.FALLBACK else os.readlink(f"/proc/{pid}/exe")  # guarded as its descriptors are
    except OSError as error:
        if error.errno == errno.EMFILE:
            return ulimits.cause_of(error.errno)
        if psutil.pid_exists(pid):
            where = "its socket does not answer" if system.FALLBACK else f"/proc/{pid}/fd cannot be read"
            return f"{where}: {error.strerror or error}"
    return None


def _names(pid: int) -> list[str]:
    if pid == os.getpid():
        return list(_held)
    return fd_server.names(pid) if system.FALLBACK else list(_links(pid))


def _processes() -> Iterator[int]:
    if system.FALLBACK:
        yield from fd_server.processes()
        return
    for entry in os.listdir("/proc"):
        with contextlib.suppress(OSError):
            if entry.isdigit() and os.stat(f"/proc/{entry}").st_uid == os.geteuid():
                yield int(entry)


def _name_behind(link: str) -> str | None:
    target = os.readlink(link).removesuffix(" (deleted)")
    name = target.removeprefix("/memfd:" + system.PREFIX)
    return name if name != target else None


def _links(pid: int) -> dict[str, str]:
    links = {}
    with contextlib.suppress(OSError):
        for entry in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if name := _name_behind(link := f"/proc/{pid}/fd/{entry}"):
                    links[name] = link
    return links


def _open_through_proc(pid: int, name: str) -> int | None:
    link = _links(pid).get(name)
    if link is None:
        return None
    # The number may name another file by now. O_PATH pins it without opening it, so that it can be checked.
    try:
        pinned = os.open(link, os.O_PATH)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    try:
        own = f"/proc/self/fd/{pinned}"
        if _name_behind(own) != name or os.fstat(pinned).st_uid != os.geteuid():
            return None
        return os.open(own, os.O_RDWR)
    finally:
        os.close(pinned)


def after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
