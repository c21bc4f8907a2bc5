"""What rewritten code calls. The hook is given the real callee, and sorts it:

followed    the user's code, a dataset's methods and containers of steps: a rewritten copy runs in its place
known       it draws, makes a generator, asks about a path, or hands a function to a thread
harmless    the rest of Python's own library, whose reads the audit hook reports
opaque      all else: the paths that it is given count as read, and it must neither raise nor give a bad answer
"""

import ast
import asyncio
import collections
import contextlib
import functools
import inspect
import os
import pathlib
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from epochless._calls import callees, observation, rewrite, serving
from epochless._calls.chance import Chance, chance_of, generator_of
from epochless._calls.observation import Call, Observation, current, paths_in
from epochless._code import source, syntax
from epochless._code.authors import is_users, package_of
from epochless._watch import kinds

_QUIET_AFTER = 2000  # harmless calls at one place in a loop, after which it is compiled without the hook
_MOST_STEPS = 64
_MOST_KNOWN = 4096

# Whether each also depends on more than what is there.
_PROBES: dict[Any, bool] = dict.fromkeys(
    (os.path.exists, os.path.lexists, os.path.isfile, os.path.isdir, os.access), False
)
_PROBES |= dict.fromkeys((pathlib.Path.exists, pathlib.Path.is_file, pathlib.Path.is_dir), False)
_PROBES |= dict.fromkeys((os.stat, os.lstat, os.path.getsize, os.path.getmtime, pathlib.Path.stat), True)
# The place of the function that each is given.
_HAND_OVER: dict[Any, int] = {map: 0, filter: 0, asyncio.to_thread: 0, asyncio.BaseEventLoop.run_in_executor: 1}
_POOLS = ThreadPoolExecutor, ThreadPool
_STARTS_PROCESSES = "concurrent", "multiprocessing"

Statements = tuple[ast.arguments, list[ast.stmt]]


class Sites:
    """The places in one function at which it reports, and its rewritten code."""

    def __init__(self, statements: Statements | None = None, constants: dict[str, Any] | None = None) -> None:
        self._statements, self._constants = statements, {**(constants or {}), rewrite.CALLS: self}
        self._code: types.CodeType | None = None
        self._quiet: set[int] = set()
        self._harmless: dict[int, int] = {}  # for places in loops that have seen nothing else

    def copy_of(self, function: types.FunctionType) -> types.FunctionType:
        if (code := self._code) is None:
            assert self._statements is not None
            arguments, body = syntax.copied(self._statements[0]), syntax.copied(self._statements[1])
            body, in_loops = rewrite.hooked(function, body, set(self._quiet))
            self._harmless = dict.fromkeys(in_loops - self._quiet, 0)
            code = self._code = source.compiled(function, arguments, body, self._constants)
        return source.bound(code, function)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a lambda that rewritten code has made, and that is sent to another process."""
        return Sites, ()

    def call(self, site: int, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What makes the call, without a frame of its own."""
        if not callable(callee):
            return callee  # so that Python says so
        made = None
        if (load := current()) is not None:
            made = _prepared(load, (id(self), site), callee, args, kwargs)
            if load.turn is not None and type(made) is not _Followed:
                made = load.turn.around(made, callee, args, kwargs)
            if site in self._harmless:
                self._count(site, made is None and not any(map(_may_hide_state, _given(callee, args, kwargs))))
            if type(made) is _Followed:
                return made
        else:  # behind the cut
            return serving.Hook.call(callee, *args, **kwargs)
        made = made or functools.partial(callee, *args, **kwargs)
        here = serving.scope.get()
        return (here and serving.prepared(here, made, (), {})) or made

    def done(self, site: int, result: Any) -> Any:
        if (load := current()) is not None and load.calls:
            load.finish((id(self), site), result)
        return result

    def at(self, site: int, table: Any) -> Any:
        if (load := current()) is None:
            return serving.Hook.at(table)
        if id(table) in load.held.tables:
            take = functools.partial(self._take, site=site) if site in self._harmless else _take
            return callees.Indexed(functools.partial(take, load, table))
        read = _reader_of(table)
        if read is None and load.turn is not None:
            load.turn.touch(table)
        if site in self._harmless:
            self._count(site, read is None and not _may_hide_state(table))
        return serving.Hook.at(table) if read is None else callees.Indexed(read)

    def into(self, site: int, table: Any) -> Any:
        if (load := current()) is not None:
            if id(table) in load.held.tables:
                load.stored_into.append(table)
            if load.turn is not None:
                load.turn.touch(table)
            if site in self._harmless:
                self._count(site, id(table) not in load.held.tables and not _may_hide_state(table))
        return table

    def onto(self, owner: Any) -> Any:
        if (load := current()) is not None and load.turn is not None and not is_users(type(owner)):
            load.turn.touch(owner)
        return owner

    def over(self, items: Any) -> Any:
        if (load := current()) is not None and id(items) in load.held.files:
            load.touch(items)
        if load is not None and load.turn is not None and type(items) not in _PLAIN:
            load.turn.touch(items)
        return items

    loaded = staticmethod(serving.Hook.loaded)

    def tolerates(self) -> None:
        if (load := current()) is not None:
            load.files.goes_on_without = True

    def caught(self) -> None:
        if (load := current()) is not None:
            load.caught(sys.exc_info()[1])

    def _take(self, load: Observation, table: Any, key: Any, site: int) -> Any:
        """In a loop, as over the words of a text. A table of numbers or text gives nothing that could be edited."""
        found = _take(load, table, key)
        if site in self._harmless:
            self._count(site, kinds.kind_of(type(found)) is kinds.Kind.ATOM)
        return found

    def _count(self, site: int, is_harmless: bool) -> None:
        count = self._harmless.pop(site, 0) + 1
        if is_harmless and count < _QUIET_AFTER:
            self._harmless[site] = count
        elif is_harmless and self._statements is not None:
            self._quiet.add(site)
            self._code = None


class _Followed(functools.partial[Any]):
    """The call of a copy that reports."""


_ANYWHERE = Sites()


def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of ours, as rewritten code would make it."""
    site = id(args)  # which no other call under way has
    return _ANYWHERE.done(site, _ANYWHERE.call(site, callee, *args, **kwargs)())


def item(table: Any, key: Any) -> Any:
    return _ANYWHERE.at(0, table)[key]


def can_follow(function: types.FunctionType) -> bool:
    """It also compiles the copy, which workers that are forked later then have."""
    return _copy_of(function) is not None


def _given(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return getattr(callee, "__self__", None) if inspect.isroutine(callee) else callee, *args, *kwargs.values()


def _may_hide_state(value: Any) -> bool:
    """A place that is given such a value keeps its hook, since threads may have to take turns there."""
    return kinds.kind_of(type(value)) in (kinds.Kind.OPAQUE, kinds.Kind.OBJECT)


def _take(load: Observation, table: Any, key: Any, *default: Any, read: Any = None) -> Any:
    found = serving.item(table, key) if read is None else read(key, *default)
    if (watch := load.held.take(table, key, found)) is not None:
        load.taken.append(watch)
    return found


def _reader_of(table: Any) -> Any:
    read = callees.method(type(table), "__getitem__")
    if read is None or not (is_users(read) or callees.is_a_dataset(type(table))) or package_of(read) == "epochless":
        return None
    return None if (twin := _copy_of(read)) is None else types.MethodType(twin, table)


def _prepared(load: Observation, site: tuple[int, int], callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """None for a harmless call."""
    while type(callee) is functools.partial:
        callee, args, kwargs = callee.func, (*callee.args, *args), callee.keywords | kwargs
    owner = callee.__self__ if type(callee) in (types.MethodType, types.BuiltinMethodType) else None
    if type(owner) in _PLAIN:
        is_a_lookup = type(owner) is dict and id(owner) in load.held.tables and callee.__name__ == "get" and args
        return functools.partial(_take, load, owner, *args, read=callee) if is_a_lookup else None
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) in _ROUTINES and (callee if function is callee else (function, type(owner))) in _opaque:
        _note_arguments(load, callee, owner, args, kwargs)
        return functools.partial(callee, *args, **kwargs) if _gives_paths(load, site, callee, args, kwargs) else None
    if (chance := chance_of(callee)) is Chance.MAKES:
        seeds = [*args, *kwargs.values()]
        load.begin(site, Call(callee, False, bool(seeds) and seeds[0] is not None))
    elif chance is not None:
        load.note_chance(chance, callee, args)
    elif generator_of(callee) is not None:
        load.use(owner, callee.__name__, args)
    elif (twin := _followed(callee)) is not None:
        return _Followed(twin, *args, **kwargs)
    _note_arguments(load, callee, owner, args, kwargs)
    if chance is None and (changed := _unfollowed(load, site, callee, owner, args, kwargs)) is not False:
        return None if changed is None else functools.partial(callee, *changed, **kwargs)
    return functools.partial(callee, *args, **kwargs)


_ROUTINES = types.FunctionType, types.BuiltinFunctionType
_opaque: set[Any] = set()  # the callees that are known to be, a method with its object's class
_PLAIN = frozenset({str, bytes, list, dict, set, tuple, int, float, collections.deque})


def _note_arguments(load: Observation, callee: Any, owner: Any, args: Any, kwargs: dict[str, Any]) -> None:
    files = load.held.files
    if files and id(owner) in files:
        load.touch(owner, callee.__name__, args)
    for value in *args, *kwargs.values():
        if kinds.kind_of(type(value)) is kinds.Kind.GENERATOR:
            load.use(value)
        elif files and id(value) in files:
            load.touch(value)


def _unfollowed(load: Observation, site: tuple[int, int], callee: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    """Other arguments for it, False to leave them, or None if it is harmless."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    package = _package_behind(function, owner)
    if package == "epochless":
        return False
    if package in sys.stdlib_module_names and (inspect.isroutine(function) or isinstance(function, type)):
        if function in _PROBES:
            load.files.note_probe(args[0] if function is callee and args else owner, _PROBES[function])
            return False
        if (at := 0 if isinstance(owner, _POOLS) else _HAND_OVER.get(function, len(args))) < len(args):
            return (*args[:at], _for(load, args[at]), *args[at + 1 :]) if callable(args[at]) else False
        if function is threading.Thread.start:
            _start_for(load, owner)
        load.files.goes_on_without |= function is contextlib.suppress
        if package not in _STARTS_PROCESSES:
            return None
    elif _is_always_opaque(callee, function, owner) and len(_opaque) < _MOST_KNOWN:
        _opaque.add(callee if function is callee else (function, type(owner)))
    return False if _gives_paths(load, site, callee, args, kwargs) else None


def _is_always_opaque(callee: Any, function: Any, owner: Any) -> bool:
    """A library's function, or a method of one of its objects that can hold no step."""
    if type(function) is types.FunctionType:
        return not (is_users(function) or callable(owner) or function.__closure__)
    return type(callee) is types.BuiltinFunctionType and isinstance(owner, types.ModuleType | None)


def _gives_paths(load: Observation, site: tuple[int, int], callee: Any, args: Any, kwargs: Any) -> bool:
    if paths := paths_in((*args, *kwargs.values())):
        load.files.note_given(paths)
        load.begin(site, Call(callee, True))
    return bool(paths)


def _package_behind(function: Any, owner: Any) -> str:
    """A function under `lru_cache` has its own module's name, and a compiled method has none."""
    if type(function) is types.BuiltinMethodType and not isinstance(owner, types.ModuleType | None):
        return package_of(owner if isinstance(owner, type) else type(owner))
    if type(function) is types.FunctionType and is_users(function):
        return ""
    return "" if (package := package_of(function)) in ("__main__", "test") else package


def _for(load: Observation, work: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with observation.observing(load):
            return call(work, *args, **kwargs)

    return run


def _start_for(load: Observation, thread: threading.Thread) -> None:
    held, run = vars(thread), _for(load, thread.run)
    if callable(held.get("_target")):
        held["_target"] = functools.partial(call, held["_target"])
    if "run" not in held:
        held["run"] = lambda: (held.pop("run"), run())


def _followed(callee: Any) -> Any:
    """What to call in its place, or None."""
    function, owner = callees.behind(callee)
    if function is None or not _is_worth_following(function, owner) or (twin := _copy_of(function)) is None:
        return None
    return twin if owner is None else types.MethodType(twin, owner)


def _is_worth_following(function: types.FunctionType, owner: Any) -> bool:
    """A library's function is, where it may lead to the user's code or to a reader that the user has named."""
    if is_users(function):
        return True
    if package_of(function) == "epochless" or isinstance(owner, type):
        return False
    if (wrapped := vars(function).get("__wrapped__")) is not None and owner is None:
        return type(wrapped) is types.FunctionType and _is_worth_following(wrapped, None)
    if wrapped is not None and type(wrapped) is types.FunctionType and is_users(wrapped):
        return True
    return callees.is_a_dataset(type(owner)) or (callable(owner) and _holds_steps(owner))


def _holds_steps(container: Any, depth: int = 3) -> bool:
    """Whether it holds a callable of the user's or a compiled one, as a `Compose` may."""
    held = kinds.instance_dict(container)
    values = [value for name, value in held.items() if name[0] != "_"] + list(held.get("_modules", {}).values())
    steps = (step for value in values for step in (value[:_MOST_STEPS] if type(value) in (list, tuple) else [value]))
    for step in filter(callable, steps):
        step = step.func if type(step) is functools.partial else step
        cls = type(step)
        if cls is types.BuiltinFunctionType or is_users(step if isinstance(step, types.FunctionType) else cls):
            return True
        if cls is types.MethodType or (depth and not isinstance(step, type) and _holds_steps(step, depth - 1)):
            return True
    return False


def _copy_of(function: types.FunctionType) -> types.FunctionType | None:
    """None also for a function that rewritten code has defined, which reports already."""
    code = function.__code__
    if (known := _copies.get(id(code))) is None:
        tree = source.definition_of(function, {})
        known = _copies[id(code)] = code, None if tree is None else sites_of(function, tree.args, tree.body, {})
    return None if known[1] is None else known[1].copy_of(function)


def sites_of(function: types.FunctionType, arguments: Any, body: list[Any], constants: dict[str, Any]) -> Sites:
    """One object for equal statements: the collector cannot free the cycle between it and its code."""
    key = (
        function.__code__,
        function.__code__.co_filename,
        *(ast.dump(each, False, True) for each in (arguments, *body)),
    )
    return _sites.setdefault(key, Sites((arguments, body), constants))


_copies: dict[int, tuple[types.CodeType, Sites | None]] = {}  # the code keeps its address taken
_sites: dict[Any, Sites] = {}
