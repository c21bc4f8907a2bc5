"""The level *calls*: the user's code runs whole and in order, as a copy whose calls of readers are served by file.

Only the functions on a route to a reader run as such copies. `rewrite.served` makes them.
"""

import ast
import contextvars
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from epochless._calls import callees, following, readers, rewrite, routes
from epochless._code import source, syntax
from epochless._codec import images
from epochless._fast import pipeline as fast
from epochless._libraries.decoding import Decodes, Reader

_LEAD_NOWHERE = "epochless._libraries.pillow", "epochless._codec", "epochless._api"
_TAKE_ITERABLES: dict[Any, slice] = {iter: slice(1), enumerate: slice(1), zip: slice(None)}


class Scope(Decodes, Protocol):
    """The reading of one sample."""

    calls: int  # that have come by the hook
    is_guessing: bool
    is_in_a_reader: bool

    def is_on_a_route(self, code: types.CodeType) -> bool: ...
    def may_guess(self, code: types.CodeType) -> bool: ...
    def has_served(self, frame: types.FrameType, reader: Reader) -> None: ...


scope = contextvars.ContextVar[Scope | None]("scope", default=None)


def after_fork() -> None:
    """A child that was started by a load never comes back to the end of its scope."""
    scope.set(None)
    if type(getattr(sys.getprofile(), "__self__", None)) is routes.Explorer:
        sys.setprofile(None)


class Hook:
    """What rewritten code calls. Outside a scope it only follows images."""

    @staticmethod
    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What makes the call, without a frame of its own."""
        if not callable(callee):
            return callee  # so that Python says so
        here = scope.get()
        made = (here and prepared(here, callee, args, kwargs)) or with_images(callee, args, kwargs)
        return made or functools.partial(callee, *args, **kwargs)

    @staticmethod
    def at(table: Any) -> Any:
        read = getattr(type(table), "__getitem__", None)
        if type(read) in _COMPILED or (here := scope.get()) is None:
            return table
        if readers.reader_of(read) is not None:
            return callees.Indexed(functools.partial(call, types.MethodType(read, table)))  # type: ignore[arg-type]
        twin = _followed(here, callees.method(type(table), "__getitem__"), table, (), {})
        return table if twin is None else callees.Indexed(twin)

    @staticmethod
    def loaded(image: Any) -> Any:
        images.load_waiting([image])
        return image

    @staticmethod
    def over(items: Any) -> Any:
        if type(getattr(type(items), "__iter__", None)) is not types.FunctionType or (here := scope.get()) is None:
            return items
        twin = _followed(here, callees.method(type(items), "__iter__"), items, (), {})
        return items if twin is None else _Iterable(twin)


class _Iterable:
    """Its iterator comes from a function."""

    __slots__ = ("__iter__",)

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self.__iter__ = start


_COMPILED = frozenset({type(None), types.WrapperDescriptorType, types.MethodDescriptorType})


def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of ours, as rewritten code would make it."""
    return Hook.call(callee, *args, **kwargs)()


def item(table: Any, key: Any) -> Any:
    return Hook.at(table)[key]


def prepared(here: Scope, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """None for a call that is made as it is. A reader has already run."""
    here.calls += 1
    while type(callee) is functools.partial:
        callee, args, kwargs = callee.func, (*callee.args, *args), callee.keywords | kwargs
    if here.is_in_a_reader:
        return None
    if (reader := readers.reader_of(callee)) is not None:
        try:
            here.is_in_a_reader = True
            result = reader(here, callee, *args, **kwargs)
        finally:
            here.is_in_a_reader = False
        here.has_served(sys._getframe(1), reader)
        if result is not NotImplemented:
            return lambda: result
    if type(callee) in (type, types.BuiltinFunctionType):
        changed = _for_a_builtin(here, callee, args)
        return None if changed is None else functools.partial(callee, *changed, **kwargs)
    if len(args) == 1 and not kwargs and fast.takes(callee, args[0]) and following.has_an_image(args):
        return None
    twin = _followed(here, *callees.behind(callee), args, kwargs)
    return None if twin is None else functools.partial(twin, *args, **kwargs)


def with_images(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    return following.prepared(callee, args, kwargs, copy_of)  # type: ignore[no-any-return]


def _step(step: Any, value: Any) -> Any:
    here = scope.get()
    is_on_a_route = here is not None and not fast.takes(step, value)
    made = prepared(here, step, (value,), {}) if here and is_on_a_route else None
    made = made or following.prepared(step, (value,), {}, copy_of, True)
    return step(value) if made is None else made()


def enter(callee: Any, /, *args: Any) -> Any:
    """A call of ours, of code that may make images of its own."""
    function, owner = callees.behind(callee)
    if function is None or following.has_an_image(args) or scope.get() is not None:
        return call(callee, *args)
    if (twin := copy_of(function)) is None or not following.is_worth_it(twin.__code__):
        return callee(*args)
    return twin(*args) if owner is None else twin(owner, *args)


def _for_a_builtin(here: Scope, callee: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Other arguments for one that calls or iterates on the caller's behalf."""
    if callee is map and args and callable(args[0]):
        return functools.partial(call, args[0]), *map(Hook.over, args[1:])
    if type(callee) is types.BuiltinFunctionType and callee is not iter:
        return None
    if (which := _TAKE_ITERABLES.get(callee)) is None or (callee is iter and len(args) != 1):
        return None
    return *map(Hook.over, args[which]), *args[len(args[which]) :]


def _followed(here: Scope, function: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is None:
        return None
    code = function.__code__
    is_a_guess = here.is_guessing and (not here.calls or routes.is_a_good_guess(function, owner, args, kwargs))
    if not here.is_on_a_route(code) and not (is_a_guess and here.may_guess(code)):
        return None
    twin = copy_of(function)
    return twin if owner is None or twin is None else types.MethodType(twin, owner)


def copy_of(function: types.FunctionType) -> types.FunctionType | None:
    code = function.__code__
    if (known := copies.get(id(code))) is None:
        module = str(function.__globals__.get("__name__"))
        tree = None if module.startswith(_LEAD_NOWHERE) else source.definition_of(function, {})
        known = copies[id(code)] = code, None if tree is None else compiled(function, tree.args, tree.body, {}), module
    return None if known[1] is None else source.bound(known[1], function)


def compiled(function: Any, arguments: ast.arguments, body: list[ast.stmt], constants: dict[str, Any]) -> Any:
    body = rewrite.served(function, syntax.copied(body))
    return source.compiled(function, syntax.copied(arguments), body, {**constants, rewrite.CALLS: Hook})


copies: dict[int, tuple[types.CodeType, types.CodeType | None, str]] = {}  # the code keeps its address taken
fast.follow = _step
