"""Under `threads=`, loads take turns at objects that hide their state, such as a tokenizer.

Calling a Python object around one takes a turn for that call. Any other use may set something for a later one, so it
keeps the turn until the load ends.
"""

import contextlib
import contextvars
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from epochless._code.authors import is_users
from epochless._watch import kinds

current = contextvars.ContextVar["Turn | None"]("turn", default=None)


_PATIENCE = 10.0  # seconds


class Stuck(BaseException):
    """Ends a load past the user's handlers. The one whose turn it is may be waiting for a lock that this one holds."""


class Turns:
    """A lock that gives up once it has long stayed in one hand."""

    def __init__(self) -> None:
        self._lock, self._taken, self.were_stuck = threading.Lock(), 0, False
        self.release = self._lock.release

    def acquire(self) -> None:
        while not self.were_stuck:
            taken = self._taken
            if self._lock.acquire(timeout=_PATIENCE):
                self._taken += 1
                return
            self.were_stuck |= taken == self._taken
        raise Stuck


class Turn:
    """One load's. `guarded` has the addresses of those objects, and of all that leads to one."""

    def __init__(self, guarded: Collection[int], lock: Turns) -> None:
        self._guarded, self._lock = guarded, lock
        self._own, self._uses = threading.Lock(), 0  # a load may have threads of its own
        self._has_ended = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            with self._own:
                if self._uses:
                    self._lock.release()
                self._uses, self._has_ended = 0, True

    def touch(self, value: Any) -> bool:
        """Before something is done with it that the hook cannot follow."""
        if is_guarded := id(value) in self._guarded:
            self._take()
        return is_guarded

    def around(self, made: Callable[[], Any] | None, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What makes a call that the hook does not follow."""
        call = made or functools.partial(callee, *args, **kwargs)
        while type(callee) is functools.partial:
            callee, args, kwargs = callee.func, (*callee.args, *args), callee.keywords | kwargs
        is_bound = type(callee) in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
        function = callee.__func__ if type(callee) is types.MethodType else callee
        if type(function) is types.FunctionType and is_users(function) and not _reports(function):
            self._take()  # it may reach any of them through a global
        elif not any(map(self.touch, (is_bound and callee.__self__, *args, *kwargs.values()))):
            if id(callee) not in self._guarded:
                return made
            if kinds.kind_of(type(callee)) is kinds.Kind.OBJECT:
                return functools.partial(self._briefly, call)
            self._take()  # it may keep its result, to be read next
        return call

    def _briefly(self, call: Callable[[], Any]) -> Any:
        self._take()
        try:
            return call()
        finally:
            with self._own:
                self._uses -= not self._has_ended
                if not (self._uses or self._has_ended):
                    self._lock.release()

    def _take(self) -> None:
        with self._own:
            if not (self._uses or self._has_ended):
                self._lock.acquire()
            self._uses += not self._has_ended


def _reports(function: types.FunctionType) -> bool:
    """One that rewritten code has defined does, if it makes any call."""
    return any(type(each).__name__ == "Sites" for each in function.__code__.co_consts) or not function.__code__.co_names
