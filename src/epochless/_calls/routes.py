"""Finding the *routes*: the functions, whoever wrote them, through which loading reaches a reader.

A few samples are *explored*: read under Python's profiler, which shows the stack at each call of a reader. So that
those are served too, the hook then also *guesses*, and follows whatever is given a path, bytes or a generator.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

from epochless._calls import callees, readers
from epochless._calls.observation import paths_in
from epochless._code.authors import is_users
from epochless._libraries.decoding import Reader

_GENERATOR = 0x20  # a flag of code
_LEAST_BYTES = 64
_MOST_CALLS = 50_000  # that are looked at in one sample
_OURS_ON_ROUTES = "epochless._plan.", "epochless._fast.pipeline", "epochless._libraries.", "epochless._cache.read"

_IN_PYTHON = {(name.partition(".")[0], name.rpartition(".")[2]): reader for name, reader in readers.ALL.items()}
_WITH_READERS = frozenset(package for package, _ in _IN_PYTHON) | sys.stdlib_module_names

Found = Callable[[list[types.CodeType], Reader], None]  # is told the functions on the stack


def name_of(code: types.CodeType) -> str:
    """The same in every process, and for a rewritten copy."""
    return f"route {code.co_filename}:{code.co_firstlineno} {code.co_name}"


def is_a_good_guess(function: types.FunctionType, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _package(function.__globals__) in (*sys.stdlib_module_names, "epochless") and not is_users(function):
        return False
    if is_users(function) or callees.is_a_dataset(type(owner)) or function.__code__.co_flags & _GENERATOR:
        return True
    given = *args, *kwargs.values()
    return any(map(_is_data, given)) or bool(paths_in(given))


def _is_data(value: Any) -> bool:
    if type(value) is dict and len(value) <= 64:
        return any(type(item) is bytes and _is_data(item) for item in value.values())
    return type(value) is types.GeneratorType or (type(value) is bytes and len(value) >= _LEAST_BYTES)


class Explorer:
    """Python's profiler for the time of one sample. `found` is not told of the frames from `entry` outwards."""

    def __init__(self, entry: types.FrameType, found: Found, is_in_a_reader: Callable[[], bool]) -> None:
        self._entry, self._found, self._is_in_a_reader = entry, found, is_in_a_reader
        self.is_whole = True  # or an import, which would take far longer, has ended it, and another try will see more
        self._calls_left = _MOST_CALLS * (sys.getprofile() is None)
        if self._calls_left:
            sys.setprofile(self._event)

    def stop(self) -> None:
        if self._calls_left:
            self._calls_left = 0
            sys.setprofile(None)

    def _event(self, frame: Any, event: str, callee: Any) -> None:
        if self._calls_left == 1:
            self.stop()
        elif event == "call":
            self._calls_left -= 1
            if (name := frame.f_code.co_name) in readers.LAST_NAMES:
                self._note(frame.f_back, _reader_running(frame, name))
            elif name == "<module>":
                self.stop()
                self.is_whole = False
        elif event == "c_call" and callee.__name__ in readers.LAST_NAMES:
            is_inside = _package(frame.f_globals) in _WITH_READERS and "datasets" not in frame.f_code.co_filename
            self._note(frame, None if is_inside else _reader_called(callee))

    def _note(self, frame: types.FrameType | None, reader: Reader | None) -> None:
        if reader is not None and not self._is_in_a_reader():
            self._found(on_the_stack(frame, self._entry), reader)


def on_the_stack(frame: types.FrameType | None, entry: types.FrameType) -> list[types.CodeType]:
    found = []
    while frame is not None and frame is not entry:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module.startswith(_OURS_ON_ROUTES) if package == "epochless" else package not in _PYTHONS_OWN:
            found.append(frame.f_code)
        frame = frame.f_back
    return found


def _reader_running(frame: types.FrameType, name: str) -> Reader | None:
    reader = _IN_PYTHON.get((_package(frame.f_globals), name))
    if reader is None or name != "__getitem__":
        return reader
    return readers.reader_of(getattr(type(frame.f_locals.get("self")), name, None))


def _reader_called(callee: Any) -> Reader | None:
    """The profiler is not told when a compiled class is called, but of its object's methods."""
    return readers.reader_of(callee) or readers.reader_of(type(callee.__self__))


def _package(variables: dict[str, Any]) -> str:
    return str(variables.get("__name__")).partition(".")[0]


_PYTHONS_OWN = sys.stdlib_module_names - {"__main__", "test"}
