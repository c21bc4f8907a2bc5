"""What one load has done, as the hook reports it."""

import contextlib
import contextvars
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from epochless._calls import turns
from epochless._calls.chance import Chance, generator_of
from epochless._files import recording
from epochless._files.recording import Recording
from epochless._files.stamps import Files
from epochless._system import rng
from epochless._system.signals import is_interruption

# What code raises and handles about its own data. Any other error may pass, as storage's does, and so is a failure.
_ORDINARY = (
    *(ValueError, KeyError, IndexError, LookupError, AttributeError, TypeError, StopIteration, ImportError),
    *(ModuleNotFoundError, ArithmeticError, ZeroDivisionError, OverflowError, AssertionError, NameError),
    *(UnboundLocalError, UnicodeDecodeError, UnicodeEncodeError, NotImplementedError, SyntaxError, GeneratorExit),
)


class Unreachable(BaseException):
    """Ends a check at a failed read, past the user's handlers, so that the entry can be served."""


class Held(Protocol):
    """What the source holds, by address."""

    tables: dict[int, Any]  # containers and arrays that are too large to be watched whole
    files: dict[int, str]  # open for reading, with their names

    def take(self, table: Any, key: Any, item: Any) -> Any:
        """Start to watch an item of a table."""


class Call(NamedTuple):
    """One that has yet to return."""

    callee: Any
    has_paths: bool
    is_seeded: bool = True  # of one that makes a generator


class Observation:
    """Threads that work for the load report here too."""

    def __init__(self, files: Recording, held: Held, ends_at_a_failure: bool = False) -> None:
        self.files, self.held, self._ends_at_a_failure = files, held, ends_at_a_failure
        self.is_open, self.turn = True, turns.current.get()
        self.draw: str | None = None  # the place of the first
        self.has_failed = self.asked_which_process = False
        self.position: str | None = None  # a file of the source's that was read from wherever the last load left it
        self.context: str | None = None  # a manager around the cut that does more than close a file
        self.taken: list[Any] = []  # what `Held.take` gave
        self.stored_into: list[Any] = []  # tables
        self.calls: dict[tuple[int, int, int], Call] = {}
        self._made: dict[int, Any] = {}  # generators
        self._unseeded: dict[int, str] = {}
        self._seeded: set[Any] = set()  # global generators' owners
        self._seeding: str | None = None  # the place of one that has not been undone
        self._placed: set[int] = set()  # files

    def end(self) -> None:
        self.is_open = self.files.is_open = False
        self.has_failed |= any(call.has_paths for call in self.calls.values())  # those have raised
        self.draw = self.draw or self._seeding or next(iter(self._unseeded.values()), None)
        if self.asked_which_process and self._made:
            self.draw = self.draw or ""

    def note_draw(self) -> None:
        self.draw = self.draw or _place()

    def note_chance(self, chance: Chance, callee: Any, args: tuple[Any, ...]) -> None:
        if chance is Chance.HIDDEN or (chance is Chance.SEEDS and (not args or args[0] is None)):
            self.note_draw()
        elif chance is Chance.SEEDS:
            self._seeded.add(np.random if callee is np.random.seed else rng.module_of(generator_of(callee)))
            self._seeding = _place()
        elif chance is Chance.RESTORES:
            self._seeding = None
        self.asked_which_process |= chance is Chance.ASKS

    def use(self, generator: Any, method: str = "", args: tuple[Any, ...] = ()) -> None:
        """A generator that is called, or given to a call."""
        if method == "seed" and id(generator) in self._made and args and args[0] is not None:
            self._unseeded.pop(id(generator), None)
        elif method == "seed" or not (id(generator) in self._made or rng.module_of(generator) in self._seeded):
            self.note_draw()

    def touch(self, file: Any, method: str = "", args: tuple[Any, ...] = ()) -> None:
        """One of the source's open files."""
        if method == "seek" and args[1:] in ((), (os.SEEK_SET,), (os.SEEK_END,)):
            self._placed.add(id(file))
        elif id(file) not in self._placed and method != "fileno":
            self.position = self.held.files[id(file)]

    def begin(self, site: tuple[int, int], call: Call) -> None:
        key = *site, threading.get_ident()
        self.has_failed |= key in self.calls and self.calls[key].has_paths  # the last one here has raised
        self.calls[key] = call

    def finish(self, site: tuple[int, int], result: Any) -> None:
        if (call := self.calls.pop((*site, threading.get_ident()), None)) is None:
            return
        if not call.has_paths:
            self._made[id(result)] = result
            if not call.is_seeded and call.callee is not torch.Generator:  # whose seed is fixed
                self._unseeded[id(result)] = _place()
        elif _is_nothing(call.callee, result) or _is_a_bad_answer(result):
            self._fail()

    def caught(self, error: BaseException | None) -> None:
        if isinstance(error, Unreachable):
            raise error
        thread = threading.get_ident()
        was_given_paths = any(call.has_paths for key, call in list(self.calls.items()) if key[2] == thread)
        if error is not None and is_interruption(error) and type(error) is not GeneratorExit:
            self.has_failed = True
        elif was_given_paths or not is_ordinary(error):
            self._fail()

    def _fail(self) -> None:
        self.has_failed = True
        if self._ends_at_a_failure and self.files.thread == threading.get_ident():
            raise Unreachable

    def take_over(self, inner: "Observation", files: Files, may_draw: bool) -> None:
        """What the load of a cache inside this one has done."""
        if not may_draw:
            self.draw = self.draw or inner.draw
            self.asked_which_process |= inner.asked_which_process
        self.has_failed |= inner.has_failed
        self.files.add_all(files)


_current = contextvars.ContextVar[Observation | None]("observation", default=None)


def current() -> Observation | None:
    found = _current.get()
    return found if found is not None and found.is_open else None


@contextlib.contextmanager
def observing(load: Observation) -> Iterator[None]:
    """Tasks and threads that copy the context, as those of asyncio do, report to it as well."""
    tokens = _current.set(load), recording.enter(load.files)
    try:
        yield
    finally:
        _current.reset(tokens[0])
        recording.leave(tokens[1])


def note_given(values: Iterable[Any]) -> None:
    """Arguments of code that runs without the hook."""
    if (load := current()) is not None:
        load.files.note_given(paths_in(values, 3))


def is_ordinary(error: BaseException | None) -> bool:
    return type(error) in _ORDINARY


def paths_in(values: Iterable[Any], depth: int = 2) -> list[Any]:
    """Those that may be paths or URLs, also inside short containers."""
    found = []
    for value in values:
        if issubclass(cls := type(value), str):
            if len(value) < recording.LONGEST_PATH and ("/" in value or "." in value) and "\n" not in value:
                found.append(value)
        elif cls is list or cls is tuple or cls is dict:
            if depth and len(value) <= 256:
                found += paths_in(value.values() if cls is dict else value, depth - 1)
        elif hasattr(cls, "__fspath__"):
            found.append(value)
    return found


def _is_nothing(callee: Any, result: Any) -> bool:
    """A compiled reader gives None for a file that it cannot read. A method or a Python function may just act."""
    is_compiled = type(callee) is types.BuiltinFunctionType
    return result is None and is_compiled and isinstance(callee.__self__, types.ModuleType | None)


def _is_a_bad_answer(result: Any) -> bool:
    if not any(hasattr(type(result), name) for name in ("raise_for_status", "getheaders", "release_conn")):
        return False
    status = getattr(result, "status_code", None) or getattr(result, "status", None)
    return isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST


def _place() -> str:
    """The line of loading code that is calling the hook."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
