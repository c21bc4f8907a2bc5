"""Which files a load has read, which paths it has asked about, and which folders it has listed.

Python reports each `open` and each listing to an audit hook. The hook cannot be removed and slows every audited call a
little, so it is installed only once a cache with `directory=` has a miss. `tracing` adds what Python does not report.
"""

import contextlib
import contextvars
import fcntl
import functools
import os
import shlex
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from epochless._cache import call_sites
from epochless._cache.call_sites import Author, Site
from epochless._files import stamps
from epochless._files.stamps import LISTED, OPTIONAL, PROBED, READ, Stamp

_LONGEST_PATH = 4096
_DESCRIPTORS = "/proc/self/fd"
_NOT_DATA = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
_IN_MEMORY = "/dev/shm/"  # where people do put data, beside these files of libraries
_NOT_DATA_IN_MEMORY = "torch_", "psm_", "pym-", "sem.", "nccl-", "cuda.", "__KMP"
_NOT_DATA_WITHIN = "/site-packages/", "/dist-packages/", "/epochless-v"
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_LISTINGS = "os.listdir", "os.scandir"
_GLOBS = "glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"
_NAMING = "sqlite3.connect", "subprocess.Popen"  # their files are opened in C, or by another program
_EVENTS = frozenset(("open", *_NAMING, *_LISTINGS, *_GLOBS))

Opened = dict[str, Stamp | None]  # a file by its path, where None stands for one that was written


@dataclass(eq=False)
class Recording:
    """What one load has done so far, also in threads that work for it."""

    opened: Opened
    watch: "Watch"
    named: set[str] = field(default_factory=set)  # the paths that calls were given
    traced: set[str] = field(default_factory=set)  # the keys in `opened` that only the tracer has found
    missed: dict[Site, str | None] = field(default_factory=dict)  # readers in C, until their paths are found
    unplaced: str | None = None  # a reader in C in code whose source is not at hand
    is_unfollowed: bool = False  # since a debugger or a profiler has taken the hooks
    globs_deeply: bool = False  # by a pattern that spans folders


class Watch:
    """How the loads of one source are recorded."""

    def following(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        """Entered in each thread that works for a load."""
        return contextlib.nullcontext()

    def found(self, stamp: Stamp) -> None:
        """Called before the load can use the file."""

    def finished(self, recording: Recording) -> None:
        """Called after each load that did not raise."""


class _Current(threading.local):
    """The load that this thread is working for."""

    recording: Recording | None = None


_current = _Current()
_watch = contextvars.ContextVar[Watch]("watch")  # which the threads of `threads=` inherit


@contextlib.contextmanager
def recording(into: Opened, watch: Watch | None = None) -> Iterator[None]:
    _install_hook()
    mine = Recording(into, watch or _watch.get())
    token = _watch.set(mine.watch)
    try:
        with working_for(mine):
            yield
        mine.watch.finished(mine)
    finally:
        _watch.reset(token)
        _drop_temporary(into)
        note_opened(into)  # a memoized function's files are its caller's too


@contextlib.contextmanager
def working_for(load: Recording) -> Iterator[None]:
    outer = _current.recording
    try:
        _current.recording = load
        with load.watch.following(load):
            yield
    finally:
        _current.recording = outer


def current() -> Recording | None:
    return _current.recording


def is_recording() -> bool:
    return _current.recording is not None


def note_opened(opened: Opened) -> None:
    """Take what another thread has recorded for this one's."""
    if (load := _current.recording) is not None:
        for key, stamp in list(opened.items()):
            load.opened.setdefault(key, stamp)


def note_paths(values: Iterable[Any], is_traced: bool = False, may_be_missing: bool = False) -> None:
    """Take those of a call's arguments that name a file for read, whatever opens them."""
    if (load := _current.recording) is not None:
        for value in values:
            if isinstance(value, os.PathLike | str) and _note_read(
                load, path := os.fsdecode(value), is_traced, may_be_missing
            ):
                load.named.add(path)


def note_probe(value: Any) -> None:
    """Of a path that the load asks about, as with `os.path.exists`."""
    if (load := _current.recording) is not None and isinstance(value, os.PathLike | str | bytes):
        _add(load, PROBED, os.fsdecode(value), stamps.of_probe, True)


def stamp_of_data(path: str) -> Stamp | None:
    """None also for a file of the system, of a library or of ours."""
    return stamps.of_file(path) if _is_data(path) else None


def open_in_this_process() -> set[str]:
    """The paths behind its descriptors, but for those that only write or append. Nothing where /proc is missing."""
    found = set()
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # it has been closed since
            if not fcntl.fcntl(int(name), fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND):
                found.add(os.readlink(f"{_DESCRIPTORS}/{name}"))
    return found


def _is_data(path: str) -> bool:
    if path.startswith(_IN_MEMORY):
        is_other = path.removeprefix(_IN_MEMORY).startswith(_NOT_DATA_IN_MEMORY) and path.count("/") == 3
    else:
        is_other = path.startswith(_NOT_DATA)
    is_other = is_other or len(path) >= _LONGEST_PATH or path.endswith((".py", ".pyc"))
    return not (is_other or any(part in path for part in _NOT_DATA_WITHIN))


def _drop_temporary(opened: Opened) -> None:
    """What the load itself has removed again, such as a folder of extracted frames, would never be found as it was."""
    for key, stamp in list(opened.items()):
        if stamp and stamp.use != READ and (stamp.contents or stamp.use == OPTIONAL):
            path = os.path.dirname(stamp.path) or "." if stamp.use == LISTED else stamp.path
            if not os.access(path, os.F_OK):
                opened.pop(key, None)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (load := _current.recording) is None or isinstance(arguments[0], int):
        return
    if event in _NAMING:
        return note_paths(_named_in(event, arguments))
    caller, path = sys._getframe().f_back, os.fsdecode(arguments[0] or ".")
    if caller is None or caller.f_globals is vars(stamps):
        return
    if event == "open" and (arguments[2] or 0) & _WRITES:
        load.opened[path] = None
    elif event == "open":
        is_found = _note_read(load, path, False, False)
        if not is_found and _is_data(path) and _is_of_the_load(caller):
            _add(load, PROBED, path, stamps.of_probe, False)
    elif event in _GLOBS:
        _note_glob(load, event, path, arguments, caller)
    elif _is_of_the_load(caller) and (load.globs_deeply or not call_sites.is_globbing(caller)):
        _add(load, LISTED, os.path.join(path, "*"), stamps.of_listing, False)


def _named_in(event: str, arguments: tuple[Any, ...]) -> list[Any]:
    if event == "sqlite3.connect":
        name = os.fsdecode(arguments[0])
        name = name.removeprefix("file:").partition("?")[0] if name.startswith("file:") else name
        return [name]
    words = call_sites.paths_in(arguments[1])[1:]
    with contextlib.suppress(ValueError):  # a shell's command is one of the words
        words += shlex.split(words[-1]) if words[:1] == ["-c"] else []
    return words


def _note_glob(load: Recording, event: str, path: str, arguments: tuple[Any, ...], caller: types.FrameType) -> None:
    """A pattern within one folder depends on the names that match, and not on the folder's other files."""
    if event == "glob.glob/2":
        within, pattern = os.fsdecode(arguments[2] or ""), path
    else:
        within, pattern = path, os.fsdecode(arguments[1])
    folder, names = os.path.split(pattern)
    if event.endswith("rglob") or "**" in names or not names or set(folder) & set("*?["):
        load.globs_deeply = True
        names, folder = "*", os.path.dirname(pattern.replace("?", "*").replace("[", "*").partition("*")[0])
    if _is_of_the_load(caller):
        _add(load, LISTED, os.path.join(within, folder, names), stamps.of_listing, False)


def _is_of_the_load(caller: types.FrameType) -> bool:
    """And not of an import on its way, or of ours."""
    return call_sites.author_behind(caller) in (Author.USER, Author.LIBRARY)


def _note_read(load: Recording, path: str, is_traced: bool, may_be_missing: bool) -> bool:
    """Whether it is a file of data, or stands in the place of one."""
    if not is_traced:
        load.traced.discard(path)
    if path not in load.opened and (stamp := stamp_of_data(path)):
        if call_sites.goes_on_without_a_file(sys._getframe()):
            stamp = stamp._replace(use=OPTIONAL)
        _keep(load, path, stamp, is_traced)
    if may_be_missing and path not in load.opened:
        _add(load, PROBED, path, stamps.of_probe, is_traced)
    return may_be_missing or path in load.opened


def _add(load: Recording, use: str, path: str, stamp_of: Callable[[str], Stamp], is_traced: bool) -> None:
    key = f"{use}\0{path}"  # which no file's path is
    if key not in load.opened and _is_data(path):
        _keep(load, key, stamp_of(path), is_traced)


def _keep(load: Recording, key: str, stamp: Stamp, is_traced: bool) -> None:
    load.opened[key] = stamp
    if is_traced:
        load.traced.add(key)
    load.watch.found(stamp)
