"""What workers have had to work out for themselves: copies of functions, and checks of fast forms.

They list it in shared memory. The trainer does the same before it forks the next ones, which then need not.
"""

import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash

from epochless._calls import following, serving
from epochless._code.code import functions_in
from epochless._fast import catalogue, loading, operations
from epochless._store.shm.budget import Budget
from epochless._store.shm.dict_store import MutableStore
from epochless._store.shm.segment import Segment
from epochless._system.signals import ignoring_failure

_STEP, _OPERATION, _FUNCTION = range(3)
_MOST = 2048


class Lessons:
    """One process's access to that list, which only grows."""

    def __init__(self, segment: Segment) -> None:
        self._store = MutableStore(segment, Budget(None))
        self._known: set[Any] = set()
        self._progress: Any = None

    def tell(self) -> None:
        """In a worker, after a read."""
        progress = following.progress, len(catalogue.checked_steps), len(serving.copies)
        if progress == self._progress or self._store.segment.lock_held_here:
            return
        self._progress = progress
        with ignoring_failure():
            for lesson in _lessons_here():
                if lesson not in self._known and self._store.counters()[0] < _MOST:
                    self._known.add(lesson)
                    self._store.put(xxhash.xxh3_128_digest(data := pickle.dumps(lesson)), data, b"", False)

    def learn(self) -> None:
        if self._progress == (changes := self._store.changes):
            return
        lessons = [each for each in map(pickle.loads, filter(len, self._store.keys())) if each not in self._known]
        if any(kind != _FUNCTION for kind, *_ in lessons) and not loading.has_kernels():
            return
        catalogue.refresh()
        for lesson in lessons:
            with ignoring_failure():
                _learn(*lesson)
        self._known.update(lessons)
        self._progress = changes


def _lessons_here() -> Iterator[tuple[Any, ...]]:
    yield from ((_STEP, step) for step in catalogue.checked_steps)
    yield from ((_OPERATION, name) for name in operations.checked())
    for code, copy, module in list(serving.copies.values()):
        if copy is not None:
            yield _FUNCTION, module, code.co_name, code.co_firstlineno, following.record_of(copy)


def _learn(kind: int, *what: Any) -> None:
    if kind == _STEP:
        catalogue.fast_form(pickle.loads(what[0]))
    elif kind == _OPERATION:
        operations.check(what[0])
    elif (function := _function_at(*what[:3])) is not None and (twin := serving.copy_of(function)) is not None:
        following.adopt(twin.__code__, what[3])


def _function_at(module: str, name: str, line: int) -> types.FunctionType | None:
    """For an inner function, one with its code and an empty closure."""
    members = list(vars(sys.modules[module]).values())
    members += [each for cls in members if issubclass(type(cls), type) for each in vars(cls).values()]
    wrappers = types.FunctionType, staticmethod, classmethod
    for outer in (each for member in members if type(member) in wrappers for each in functions_in(member)):
        codes = [outer.__code__] if outer.__globals__.get("__name__") == module else []
        for code in codes:
            if (code.co_name, code.co_firstlineno) == (name, line):
                cells = tuple(types.CellType() for _ in code.co_freevars)
                return outer if code is outer.__code__ else types.FunctionType(code, outer.__globals__, closure=cells)
            codes += [each for each in code.co_consts if type(each) is types.CodeType]
    return None
