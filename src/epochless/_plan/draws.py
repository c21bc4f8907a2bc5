"""Whether using a value may give another result each time, as far as can be told without running it."""

import functools
import inspect
import io
import mmap
import random
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epochless import _libraries as libraries
from epochless._calls.chance import Chance, chance_of, generator_of
from epochless._code import code
from epochless._code.authors import is_users, package_of
from epochless._code.bytecode import KEY, USES, Access, Scope, accesses_of
from epochless._libraries import library_of
from epochless._plan import pipelines
from epochless._system.torch_compat import BaseIterator
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind, attribute_of

METHODS = frozenset(name for library in libraries.ALL.values() for name in library.drawing_methods)

_LONGEST_LIST = 64


def is_a_source(value: Any) -> bool:
    """Whether all that is taken from it draws."""
    return value is random or value is np.random or kinds.kind_of(type(value)) is Kind.GENERATOR


def is_a_dataset(value: Any) -> bool:
    cls = type(value)
    reads = isinstance(getattr(cls, "__getitem__", None), types.FunctionType) and not callable(value)
    return reads and (is_users(cls) or any(base.__name__ == "Dataset" for base in cls.__mro__[1:]))


def is_an_iterator(value: Any) -> bool:
    """One whose place nothing shows. A file's is followed call by call, and a class of the user's has attributes."""
    cls = type(value)
    is_pythons = package_of(cls) in ("builtins", "itertools", "_csv", "csv") and not issubclass(cls, io.IOBase)
    return hasattr(cls, "__next__") and (is_pythons or issubclass(cls, BaseIterator))


@dataclass
class Reach:
    """The user's code that some code may run, and the attributes and variables that all of it names."""

    functions: dict[types.FunctionType, dict[str, Any]] = field(default_factory=dict)  # with their known values
    names: set[str] = field(default_factory=set)  # of attributes, on whatever object
    used: set[str] = field(default_factory=set)  # from here on, only through `self`, a global or a closure
    written: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)
    handles: set[str] = field(default_factory=set)  # that hold a file's position, a lock or a queue
    unfollowed: set[types.FunctionType] = field(default_factory=set)  # properties, which the hook does not see
    draws_in_compiled_code: bool = False


@dataclass
class _Search:
    """The state of one question."""

    pipelines_too: bool = False
    changing: frozenset[str] = frozenset()
    reach: Reach | None = None  # if that is wanted, the search never ends early
    seen: set[Any] = field(default_factory=set)


def may_draw(value: Any, pipelines_too: bool = False, changing: frozenset[str] = frozenset()) -> bool:
    """With `pipelines_too`, also whether it may apply a `Compose` that starts with fixed steps. Code that names one
    of `changing` counts as drawing."""
    return _draws(value, _Search(pipelines_too, changing))


def reach_of(value: Any, known: dict[str, Any] | None = None, reach: Reach | None = None) -> Reach:
    """Of a value that is called, or of a function with those values of its arguments. It adds to `reach`."""
    search = _Search(reach=(reach := reach or Reach()))
    _draws(value, search) if known is None else _function_draws(value, known, search)
    return reach


def names_entropy(function: types.FunctionType) -> bool:
    return any(chance_of(value) in (Chance.HIDDEN, Chance.MAKES) for _, value in _named(function, {}))


def _draws(value: Any, search: _Search) -> bool:
    return _value_draws(value, search) and search.reach is None


def _value_draws(value: Any, search: _Search) -> bool:
    key = (id(value.__func__), id(value.__self__)) if isinstance(value, types.MethodType) else id(value)
    if kinds.kind_of(type(value)) is Kind.ATOM or key in search.seen:
        return False
    search.seen.add(key)
    if _is_chance(value) or is_an_iterator(value):
        return True
    if type(value) in (list, tuple, dict):
        items = list(value.values() if type(value) is dict else value) if len(value) <= _LONGEST_LIST else []
        wanted = (item for item in items if callable(item) or type(item) in (list, tuple, dict) or is_a_source(item))
        return any(_draws(item, search) for item in wanted)
    if isinstance(value, functools.partial):
        return any(_draws(item, search) for item in (value.func, *value.args, *value.keywords.values()))
    if isinstance(value, types.MethodType):
        return _method_draws(value.__func__, value.__self__, search)
    if isinstance(value, type):
        return _is_of_a_library_that_draws(value) or _calls_draw(value, None, search)
    if isinstance(value, types.FunctionType):
        if any(map(is_users, code.functions_in(value))):
            return any(_function_draws(function, {}, search) for function in code.functions_in(value))
        named = (each for _, each in _named(value, {}))  # a library's, such as `RandomCrop.get_params`
        return any(_is_chance(each) and chance_of(each) is not Chance.HIDDEN for each in named)
    return callable(value) and not inspect.isroutine(value) and _object_draws(value, search)


def _is_chance(value: Any) -> bool:
    return is_a_source(value) or generator_of(value) is not None or chance_of(value) not in (None, Chance.ASKS)


def _method_draws(function: Any, receiver: Any, search: _Search) -> bool:
    if not isinstance(function, types.FunctionType):
        return False  # a memoized one, whose result is kept anyway
    if not any(map(is_users, code.functions_in(function))) and not is_a_dataset(receiver):
        return _is_of_a_library_that_draws(receiver if isinstance(receiver, type) else type(receiver))
    if search.reach is not None and isinstance(inspect.getattr_static(receiver, function.__name__, None), property):
        search.reach.unfollowed.add(function)
    return any(_function_draws(inner, _as_self(inner, receiver), search) for inner in code.functions_in(function))


def _object_draws(value: Any, search: _Search) -> bool:
    cls = type(value)
    if hasattr(cls, "_epochless_handle_"):
        return False
    if (inside := pipelines.steps_inside(value)) is not None:
        wanted = search.pipelines_too and bool(pipelines.fixed_start(value))
        return wanted or any(_draws(step, search) for step in inside)
    if pipelines.is_fixed(value):
        return False
    held = kinds.instance_dict(value)
    if (wrapped := held.get("__wrapped__")) is not None:
        if search.reach is not None and held.get("py_func") is wrapped:  # Numba has a generator of its own
            search.reach.draws_in_compiled_code |= may_draw(wrapped)
        return _draws(wrapped, search)
    if search.reach is not None and not is_users(cls):  # such as a `RandomApply` of the user's steps
        _draws([item for name, item in held.items() if name[0] != "_" or name == "_modules"], search)
    return _is_of_a_library_that_draws(cls) or _calls_draw(cls, value, search)


def _calls_draw(cls: type, instance: Any, search: _Search) -> bool:
    methods = (inspect.getattr_static(cls, name, None) for name in ("__call__", "forward"))
    functions = (function for method in methods for function in code.functions_in(method) if is_users(function))
    return any(_function_draws(function, _as_self(function, instance), search) for function in functions)


def _as_self(function: types.FunctionType, receiver: Any) -> dict[str, Any]:
    parts = function.__code__
    return {parts.co_varnames[0]: receiver} if receiver is not None and parts.co_argcount else {}


def _is_of_a_library_that_draws(cls: type) -> bool:
    if library_of(cls).is_fixed_class(cls):
        return False
    answers = (library_of(base).draws(base) for base in cls.__mro__)
    return next((answer for answer in answers if answer is not None), False)


def _function_draws(function: types.FunctionType, known: dict[str, Any], search: _Search) -> bool:
    parts, accesses = function.__code__, accesses_of(function.__code__)
    named = _named(function, known)
    if search.reach is not None:
        _note(search.reach, function, known, named)
    if any(not search.changing.isdisjoint(chain.names(parts)) for chain in accesses.chains if search.changing):
        return True
    receiver = known.get(parts.co_varnames[0]) if parts.co_argcount else None
    if accesses.uses_super and "__class__" in parts.co_freevars and receiver is not None:
        start = kinds.cell_value((function.__closure__ or ())[parts.co_freevars.index("__class__")])
        inherited = [attribute_of(receiver, name, start) for name in sorted(accesses.names)]
        if any(_draws(method, search) for method in inherited if isinstance(method, types.MethodType)):
            return True
    values = (value for _, value in named if value is not receiver)
    if any(_draws(attribute_of(value, "__getitem__") if is_a_dataset(value) else value, search) for value in values):
        return True
    return any(chain.steps and chain.steps[-1] in METHODS for chain in accesses.chains) and search.reach is None


def _named(function: types.FunctionType, known: dict[str, Any]) -> list[tuple[list[str], Any]]:
    """What its chains lead to, as far as they can be followed, each with the names on the way."""
    parts, found = function.__code__, []
    cells = dict(zip(parts.co_freevars, map(kinds.cell_value, function.__closure__ or ()), strict=True))
    values = cells | kinds.defaults(function) | known
    for chain in accesses_of(parts).chains:
        value = (function.__globals__ if chain.scope is Scope.GLOBAL else values).get(chain.name, MISSING)
        if chain.scope is Scope.IMPORT:
            value = random if "random" in (chain.name, *chain.steps) else MISSING
        for step in chain.steps:
            further = MISSING if value is MISSING or step.startswith(KEY) else attribute_of(value, step)
            if (is_a_source(value) and chance_of(further) is None) or step.startswith(KEY) or has_a_place(value):
                break
            value = further
        if value is not MISSING and chain.name != "__class__":
            found.append((chain.names(parts), value))
    return found


def has_a_place(value: Any) -> bool:
    """Whether one use of it decides what the next gets."""
    cls = type(value)
    if issubclass(cls, io.IOBase):
        return not value.closed and value.readable()
    if kinds.is_handle(value) and kinds.kind_of(cls) is Kind.OBJECT:  # an archive or a client has none
        return any(hasattr(cls, name) for name in ("seek", "__next__", "acquire"))
    if kinds.is_handle(value) and cls is not mmap.mmap:  # a compiled one may, unless it is read by key
        return not any(hasattr(cls, name) for name in ("__getitem__", "cursor", "begin"))
    return package_of(cls) in ("_thread", "queue", "mmap") and cls.__name__ != "_local"


def _note(reach: Reach, function: types.FunctionType, known: dict[str, Any], named: list[Any]) -> None:
    parts, accesses = function.__code__, accesses_of(function.__code__)
    reach.functions[function] = known
    reach.names |= accesses.used
    for chain in accesses.chains:
        is_shared = chain.scope is not Scope.LOCAL or chain.name in known or chain.name in parts.co_freevars
        if is_shared:
            reach.used.update(chain.names(parts)[: None if chain.access in USES else -1])
        if is_shared and chain.access is not Access.READS:
            reach.written.update(chain.names(parts)[-1:])
            reach.counted.update(chain.names(parts)[-1:] * (chain.access is Access.COUNTS))
    reach.handles.update(name for names, value in named if has_a_place(value) for name in names[:1])
