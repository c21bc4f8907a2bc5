"""Which files a load has read or written, which paths it has asked about, and which folders it has listed.

Python reports each `open`, each listing and each program that it starts to an audit hook. That hook cannot be removed,
and slows every audited call a little, so it is installed at a process's first load. The hook on calls adds the rest.
"""

import contextlib
import contextvars
import fcntl
import functools
import glob
import os
import re
import shlex
import sys
import threading
import types
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from epochless._files import stamps
from epochless._files.stamps import LISTED, OPTIONAL, READ, Files, Link, Stamp

LONGEST_PATH = 4096
_DESCRIPTORS = "/proc/self/fd"
_NOT_DATA = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
_IN_MEMORY = "/dev/shm/"  # where people do put data, beside these files of libraries
_NOT_DATA_IN_MEMORY = "torch_", "psm_", "pym-", "sem.", "nccl-", "cuda.", "__KMP"
_NOT_DATA_WITHIN = re.compile("/site-packages/|/dist-packages/|/epochless-v|/__pycache__/")
_GLOBS = "glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"
_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen", "os.system", *_GLOBS))


class Recording:
    """What one load has done so far, also in threads that work for it."""

    def __init__(self) -> None:
        self.is_open, self.thread = True, threading.get_ident()
        self.on_file: Callable[[Stamp], None] | None = None  # called before the load can use the file
        self.found: dict[str, Stamp] = {}  # by path, or by use and path
        self.written: set[str] = set()  # but not just appended to, as a log is
        self.appended: set[str] = set()
        self.rewritten: set[str] = set()  # after it had read them
        self.goes_on_without = False  # its code is ready for a file to be missing
        self.globs_deeply = False  # by a pattern that spans folders
        self._opened: set[str] = set()
        self._links: set[Link] = set()

    def stamps(self) -> list[Stamp]:
        """Without what the load has made itself, or removed again, such as a folder of extracted frames."""
        made = self.written | (self.appended - self._opened)
        found = (stamp for stamp in list(self.found.values()) if stamp.path not in made)
        return [stamp for stamp in found if not _has_been_removed(stamp)]

    def add(self, stamp: Stamp) -> None:
        if (key := stamp.path if stamp.use in (READ, OPTIONAL) else f"{stamp.use}\0{stamp.path}") not in self.found:
            self.found[key] = stamp
            if self.on_file is not None:
                self.on_file(stamp)

    def add_all(self, files: Files) -> None:
        """Those behind another cache's entry, which this load has used."""
        links = files.shared.chain(self._links) if files.shared else []
        self._links.update(links)
        for stamp in *files.own, *(stamp for link in links for stamp in link.stamps):
            self.add(stamp)

    def note_read(self, path: str) -> bool:
        """Whether it is a file of data."""
        if path not in self.found and (stamp := stamp_of_data(path)):
            self.add(stamp._replace(use=OPTIONAL) if self.goes_on_without else stamp)
        return path in self.found

    def note_given(self, values: Iterable[Any]) -> None:
        """Text that was given to code which may open it without Python's help."""
        for path in map(os.fsdecode, values):
            if not self.note_read(path) and (path.startswith("/") or os.path.isdir(os.path.dirname(path))):
                self.note_probe(path)

    def note_probe(self, value: Any, is_measured: bool = False) -> None:
        """Of a path that the load asks about, as with `os.path.exists`."""
        if isinstance(value, os.PathLike | str | bytes) and is_data(path := os.fsdecode(value)):
            self.add(stamps.of_probe(path))
            if is_measured:
                self.note_read(path)

    def note_database(self, path: str) -> None:
        """SQLite writes to a log beside it first."""
        if self.note_read(path):
            self.add(stamps.of_log(path))

    def note_open(self, path: str, flags: int, caller: types.FrameType) -> None:
        if flags & os.O_APPEND and flags & os.O_WRONLY:
            self.appended.add(path)
        elif flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self.written.update([path] * is_data(path))
            self.rewritten.update({path} & self._opened)
        elif self.note_read(path):
            self._opened.update({path} - self.written)
        elif is_data(path) and not _is_an_import(caller):
            self.note_probe(path)


_current = contextvars.ContextVar[Recording | None]("recording", default=None)
_PAUSED = Recording()
_PAUSED.is_open = False


def enter(recording: Recording) -> contextvars.Token[Recording | None]:
    _install_hook()
    return _current.set(recording)


leave = _current.reset


def current() -> Recording | None:
    found = _current.get()
    return found if found is not None and found.is_open else None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work of ours inside a load."""
    token = _current.set(_PAUSED)
    try:
        yield
    finally:
        _current.reset(token)


def is_paused() -> bool:
    return _current.get() is _PAUSED


def stamp_of_data(path: str) -> Stamp | None:
    """None also for a file of the system, of a library or of ours."""
    return stamps.of_file(path) if is_data(path) else None


def is_data(path: str) -> bool:
    if path.startswith(_IN_MEMORY):
        is_other = path.removeprefix(_IN_MEMORY).startswith(_NOT_DATA_IN_MEMORY) and path.count("/") == 3
    else:
        is_other = path.startswith(_NOT_DATA)
    return not (
        is_other or len(path) >= LONGEST_PATH or path.endswith((".py", ".pyc")) or _NOT_DATA_WITHIN.search(path)
    )


def open_in_this_process() -> set[str]:
    """The paths behind its descriptors, but for those that only write or append. Nothing where /proc is missing."""
    found = set()
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # it has been closed since
            if not fcntl.fcntl(int(name), fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND):
                found.add(os.readlink(f"{_DESCRIPTORS}/{name}"))
    return found


def _has_been_removed(stamp: Stamp) -> bool:
    if stamp.use == READ or not (stamp.contents or stamp.use == OPTIONAL):
        return False
    return not os.access(os.path.dirname(stamp.path) or "." if stamp.use == LISTED else stamp.path, os.F_OK)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _EVENTS is None:  # Python is shutting down, and has cleared this module
        return
    if event not in _EVENTS or (load := current()) is None or isinstance(arguments[0], int):
        return
    caller = sys._getframe().f_back
    if caller is None or caller.f_globals.get("__package__") == __package__:
        return
    if event in ("subprocess.Popen", "os.system"):
        folder = os.fsdecode(arguments[2] or "") if event == "subprocess.Popen" else ""
        for word in _words_of(arguments[1] if event == "subprocess.Popen" else arguments):
            load.note_read(os.path.join(folder, word))
        return
    path = os.fsdecode(arguments[0] or ".")
    if event == "open":
        load.note_open(path, arguments[2] or 0, caller)
    elif event == "sqlite3.connect":
        is_a_uri = path.startswith("file:")
        load.note_database(urllib.parse.unquote(urllib.parse.urlsplit(path).path) if is_a_uri else path)
    elif not _is_an_import(caller):
        pattern = _pattern_of(load, event, path, arguments) if event in _GLOBS else os.path.join(path, "*")
        if is_data(pattern) and (event in _GLOBS or load.globs_deeply or not _is_globbing(caller)):
            load.add(stamps.of_listing(pattern))


def _words_of(command: Any) -> Iterator[str]:
    """Each argument, each word of one that a shell will read, and what follows an option's `=` or `:`."""
    for argument in map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command):
        words = [argument]
        with contextlib.suppress(ValueError):
            lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words += lexer
        for word in words:
            yield from {word, word.partition("=")[2], word.partition(":")[2]} - {""}


def _pattern_of(load: Recording, event: str, path: str, arguments: tuple[Any, ...]) -> str:
    """A pattern within one folder depends on the names that match, and not on the folder's other files."""
    if event == "glob.glob/2":
        within, pattern = os.fsdecode(arguments[2] or ""), path
    else:
        within, pattern = path, os.fsdecode(arguments[1])
    folder, names = os.path.split(pattern)
    if event.endswith("rglob") or "**" in names or not names or set(folder) & set("*?["):
        load.globs_deeply = True
        for each in glob.glob(folder, root_dir=within or None, recursive=True) if set(folder) & set("*?[") else ():
            load.add(stamps.of_listing(os.path.join(within, each, names)))  # a plain name is only asked for
        names, folder = "*", os.path.dirname(pattern.replace("?", "*").replace("[", "*").partition("*")[0])
    return os.path.join(within, folder, names)


def _callers(frame: types.FrameType | None) -> Iterator[tuple[str, types.FrameType]]:
    """With their packages, as far as the load goes."""
    while frame is not None and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) != "epochless":
        yield package, frame
        frame = frame.f_back


def _is_an_import(frame: types.FrameType) -> bool:
    return any("importlib" in package or package == "zipimport" for package, _ in _callers(frame))


def _is_globbing(frame: types.FrameType) -> bool:
    for package, each in _callers(frame):
        if package not in sys.stdlib_module_names:
            break
        if package == "glob" or each.f_code.co_name in ("glob", "rglob"):
            return True
    return False
