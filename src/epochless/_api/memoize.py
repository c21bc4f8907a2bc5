"""`memoize`: a function whose results all of a program's processes share.

A spawned worker imports the function afresh and is handed nothing, so a module-level function's store is
labelled with its identity and with multiprocessing's authentication key, which a program's processes inherit
and no other program has. A local function has a store of its own, which travels with it.
"""

import collections
import functools
import importlib
import inspect
import multiprocessing
import os
import types
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, ParamSpec, TypeVar, overload

import xxhash
from torch.utils.data import get_worker_info

from epochless._cache import diagnostics, torch_hooks
from epochless._cache.calls import Call, Observers
from epochless._cache.function_tracker import FunctionTracker
from epochless._cache.identity import masked
from epochless._cache.options import Directory, Storage, open_segment
from epochless._cache.stats import CacheStats
from epochless._cache.tiered import TieredCache
from epochless._calls import observation
from epochless._code import code
from epochless._code.bytecode import only_forwards
from epochless._codec import FORMAT, classes
from epochless._compat import format_1, pickles
from epochless._store.shm.segment import Segment
from epochless._system.forwarding import not_forwarded
from epochless._system.sizes import Size
from epochless._system.warnings import warn
from epochless._transfer.pickler import reaches_workers_by_name
from epochless._watch import kinds, tracker
from epochless._watch.digest import Digester, NotPortable
from epochless._watch.readings import Scan

_P = ParamSpec("_P")
_R = TypeVar("_R")

_OF_ONE_PROCESS = "_signature", "_tracker", "_inherits", "_observers", "__annotate__"

_decorations: collections.Counter[bytes] = collections.Counter()


class Memoized(Generic[_P, _R]):
    """What `memoize` returns: the function, with its results in a shared store."""

    __wrapped__: Callable[_P, _R]
    __qualname__: str

    def __init__(
        self, function: Callable[_P, _R], key: Callable[..., Any] | None, version: Any, storage: Storage
    ) -> None:
        _check_function(function, key)
        functools.update_wrapper(self, function, updated=())
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
        self._key, self._storage, self._has_version = key, storage, version is not None
        self._identity, self._exact, self._captured = _identify(function, key, version, strict=storage.portable)
        self._prepare()
        # Functions that differ only in values without a digest are told apart by the order of their making.
        self._kin = self._identity + ascii(storage.budget).encode()
        _decorations[self._kin] += 1
        self._ordinal = 0 if self._exact else _decorations[self._kin]
        self._open(join=_decorations[self._kin] == 1 or not self._exact)

    def _prepare(self) -> None:
        """What each process makes for itself."""
        self._tracker: FunctionTracker | None = None
        self._inherits: tuple[TieredCache, int] | None = None
        self._observers = Observers(self._storage.portable)
        self._read_signature()
        tracker.caches[id(self)] = self

    def _read_signature(self) -> None:
        function = self.__wrapped__
        try:
            self._signature: inspect.Signature | None = inspect.signature(function, follow_wrapped=False)
        except (TypeError, ValueError):
            self._signature = None
        self._knows_defaults = True
        if self._signature is None or _takes_anything(self._signature):
            self._signature = _inner_signature(function)
            # A decorator that adds an argument shifts the others, so that one may only seem to repeat a default.
            wrappers = list(code.functions_in(function))[:-1]
            self._knows_defaults = all(only_forwards(wrapper.__code__) for wrapper in wrappers)

    def _open(self, join: bool) -> None:
        storage = self._storage
        self._pid, self._program = os.getpid(), _program()
        if storage.name is not None or "<locals>" in self.__qualname__:
            segment = open_segment("memoize", storage.name, self._identity)
        else:
            label = "memo" + xxhash.xxh3_128_hexdigest(self._program + self._kin + str(self._ordinal).encode())
            in_child = multiprocessing.current_process().name != "MainProcess"
            segment = Segment.share(label) if join and in_child else Segment.create(label)
        self._tiered = TieredCache(segment, 0, storage, self._identity, self.__qualname__ + "()")

    def _current_tiered(self) -> TieredCache:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            if self._program != _program():  # imported by the fork server, which is no part of the program
                self._open(join=True)
        return self._tiered

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        tiered, watched = self._current_tiered(), self._current_tracker()

        observation.note_given((*args, *kwargs.values()))  # for a cached dataset that is calling, even if this is a hit
        self._inherit(tiered, watched)
        disturbances, keys = watched.source.disturbances, [masked(self._digest(args, kwargs), watched.mask)]
        observer = functools.partial(self._observers.of, self._source_of(args), tiered)
        if tiered.begin(torch_hooks.epoch()[0], 1):
            self._observers.renew()
        values: Any = tiered.read(keys, Call(self.__wrapped__, args, kwargs, observer, watched))
        if watched.source.disturbances != disturbances:
            tiered.invalidate(keys)
        return values[0]  # type: ignore[no-any-return]

    def _source_of(self, args: tuple[Any, ...]) -> Any:
        """What may keep files from one call to the next. For a method, that includes its object."""
        first = next(iter(self._signature.parameters), "") if self._signature and self._key else ""
        return types.MethodType(self.__wrapped__, args[0]) if args and first in ("self", "cls") else self.__wrapped__

    def _inherit(self, tiered: TieredCache, watched: FunctionTracker) -> None:
        if tiered.far is not None and self._inherits != (tiered, watched.mask):
            earlier = format_1.EntriesOfFormat1(
                self._storage, self._identity, tiered.label, watched.read, True, watched.mask
            )
            tiered.far.earlier = [earlier] if watched.read and not watched.noise else []
            self._inherits = tiered, watched.mask

    def _current_tracker(self) -> FunctionTracker:
        if self._tracker is None or self._tracker.reads_data:
            torch_hooks.before_reading(self)
        if self._tracker is None or not self._tracker.is_current():
            tracker.advance(self, Scan())
        assert self._tracker is not None
        return self._tracker

    def _digest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        if self._key is not None:
            owner = (self.__wrapped__.__self__,) if isinstance(self.__wrapped__, types.MethodType) else ()
            named = {"key=": self._key(*owner, *args, **kwargs)}
        elif self._signature is None:
            named = {"*args": args, **dict(sorted(kwargs.items()))}
        else:
            named = self._named(self._signature, args, kwargs)
        parts: list[bytes] = []
        digester = Digester(devices=True)
        for name, value in named.items():
            try:
                parts += name.encode(), digester.digest(value)
                trouble = "it holds a random generator" if digester.met_generator else None
            except NotPortable as error:
                trouble = str(error)
            if trouble:
                raise TypeError(
                    f"{self.__qualname__}() cannot be memoized on {name}: {trouble}. Say what identifies a call, "
                    "as in @memoize(key=lambda url, session: url)."
                )
        return xxhash.xxh3_128_digest(b"".join(parts))

    def _named(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, without those that only repeat a default, which the identity or the mask has."""
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:  # the call raises it, or a decorator takes arguments of its own
            return {"*args": args, **dict(sorted(kwargs.items()))}
        named = {}
        for name, value in given.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                named[name] = sorted(value.items())
            elif not (self._knows_defaults and (value is parameter.default or _same_default(value, parameter.default))):
                named[name] = value
        return named

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._key is None:
            raise _needs_key(self.__qualname__)
        return types.MethodType(self, instance)

    def cache_info(self) -> CacheStats:
        """Hits, misses, entries and bytes, over all processes."""
        return self._current_tiered().stats()

    def cache_invalidate(self, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Forget the result of this one call, in every process and tier. For a method, pass the object first."""
        tiered, watched = self._current_tiered(), self._current_tracker()
        self._inherit(tiered, watched)
        tiered.invalidate([masked(self._digest(args, kwargs), watched.mask)])

    def cache_clear(self) -> None:
        """Forget every result, in every process and tier, and start counting again."""
        tiered = self._current_tiered()
        tiered.invalidate(None)
        tiered.store.reset_counts()

    def __repr__(self) -> str:
        return f"<memoized {self.__qualname__}>"

    @not_forwarded
    def __deepcopy__(self, memo: dict[int, Any]) -> "Memoized[_P, _R]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        tiered = self._current_tiered()
        if reaches_workers_by_name(self):
            return memoized_by_name, (self.__module__, self.__qualname__, tiered, get_spawning_popen() is None)
        state = {name: value for name, value in vars(self).items() if name not in _OF_ONE_PROCESS}
        return object.__new__, (Memoized,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.state_of_a_function(state), _pid=os.getpid(), _program=_program())
        self._prepare()
        if vars(self)["_tiered"] is None:
            self._open(join=False)

    def _epochless_handle_(self) -> tuple[str, Any]:
        return self._current_tiered().segment.name, self._tracker.unknown_to_workers if self._tracker else (b"", 0)

    def _epochless_functions_(self) -> tuple[Any, ...]:
        function = self.__wrapped__
        function = function.__func__ if isinstance(function, types.MethodType) else function
        return (function,) if self._key is None else (function, self._key)

    def _epochless_advance_(self, scan: Scan) -> None:
        if self._tracker is None:
            self._tracker = FunctionTracker(
                self._epochless_functions_(), self._captured, self.__qualname__ + "()", scan
            )
            if self._storage.portable and not self._has_version and get_worker_info() is None:
                for path, value in self._tracker.handles:
                    warn(diagnostics.undescribed(self.__qualname__ + "()", path, value))
        else:
            self._tracker.advance(scan)
        self._read_signature()

    def _epochless_after_fork_(self, scanned: bool) -> None:
        if self._tracker is not None:
            self._tracker.source.after_fork()
            self._tracker.source.needs_scan |= not scanned

    def _epochless_digest_(self) -> bytes | None:
        return self._identity if self._exact else None


def memoized_by_name(module: str, qualname: str, tiered: TieredCache | None, running: bool) -> Any:
    """What a pickle calls."""
    importlib.import_module(module)
    function = classes.by_name(module, qualname)
    known = isinstance(function, Memoized) and tiered is not None and function._identity == tiered.identity
    if function is None or (running and tiered is not None and not known):
        raise LookupError(f"{qualname} has been defined or changed since this process started")
    if known:
        vars(function).update(_tiered=tiered, _pid=os.getpid(), _program=_program())
    return function


@overload
def memoize(
    function: Callable[_P, _R],
    *,
    key: Callable[..., Any] | None = None,
    memory: Size | None = None,
    name: str | None = None,
    version: Any = None,
    directory: Directory | None = None,
    disk: Size | None = None,
    remote: str | None = None,
    watch_files: bool = True,
) -> Memoized[_P, _R]: ...


@overload
def memoize(
    function: None = None,
    *,
    key: Callable[..., Any] | None = None,
    memory: Size | None = None,
    name: str | None = None,
    version: Any = None,
    directory: Directory | None = None,
    disk: Size | None = None,
    remote: str | None = None,
    watch_files: bool = True,
) -> Callable[[Callable[_P, _R]], Memoized[_P, _R]]: ...


def memoize(
    function: Callable[..., Any] | None = None,
    *,
    key: Callable[..., Any] | None = None,
    memory: Size | None = None,
    name: str | None = None,
    version: Any = None,
    directory: Directory | None = None,
    disk: Size | None = None,
    remote: str | None = None,
    watch_files: bool = True,
) -> Any:
    """Cache a function's results for all of a program's processes: `@memoize` or `@memoize(...)`.

    Calls are the same if their arguments are equal in value and type. `key`, which takes the function's own
    arguments, says otherwise; a method needs it. The other options are those of `cached`. Results belong to
    the function's code, and to the values of its defaults, its closure and the globals that it reads.
    """
    storage = Storage.parse(memory, name, directory, disk, remote, watch_files)
    if function is None:
        return lambda function: Memoized(function, key, version, storage)
    return Memoized(function, key, version, storage)


def _check_function(function: Any, key: Any) -> None:
    if isinstance(function, staticmethod | classmethod | property):
        raise TypeError(f"Put @{type(function).__name__} above @memoize, not below it.")
    if not callable(function):
        raise TypeError(
            f'memoize() takes a function, not {function!r}. Options are named, as in @memoize(memory="8GB").'
        )
    if key is not None and not callable(key):
        raise TypeError(
            f"key= takes a function of the call's arguments, such as lambda url, session: url, not {key!r}."
        )
    if any(
        test(function)
        for test in (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    ):
        raise TypeError(
            f"{function.__qualname__} yields or is async, so it has no result to keep. Memoize a plain function."
        )
    inner = inspect.unwrap(function)
    first = inner.__code__.co_varnames[: min(1, inner.__code__.co_argcount)] if inspect.isfunction(inner) else ()
    if key is None and (inspect.ismethod(function) or first in (("self",), ("cls",))):
        raise _needs_key(function.__qualname__)


def _needs_key(name: str) -> TypeError:
    return TypeError(
        f"{name} is a method, and memoize cannot know which attributes of self matter. Name all that do:\n\n"
        "    @memoize(key=lambda self, index: (self.root, self.size, index))"
    )


def _identify(function: Any, key: Any, version: Any, strict: bool) -> tuple[bytes, bool, list[bytes]]:
    """The identity, whether it covers everything, and the digests of the code, the closure values and defaults."""
    captured: list[bytes] = []
    parts: dict[str, Any] = {"the format": FORMAT, "version=": version, "key=": key}
    function = function.__func__ if isinstance(function, types.MethodType) else function
    if isinstance(function, types.FunctionType):
        parts["the code"] = code.code_digest(function)
        names = [*function.__code__.co_freevars, "a default", "a keyword's default"]
        parts.update(zip(names, kinds.captured(function), strict=True))
        parts.pop("__class__", None)
        held = zip(names, kinds.captured(function), strict=True)
        captured = [parts["the code"]]
        captured += [b"" if name == "__class__" else Digester(lenient=True).digest(value) for name, value in held]
    else:
        parts["the callable"] = function
    digester, digests = Digester(lenient=not strict), []
    for name, value in parts.items():
        try:
            digests.append(digester.digest(value))
        except NotPortable as error:
            raise TypeError(
                f"name=, directory= and remote= need an identity that other runs share, but {name} of "
                f"{code.full_name(function)} holds {error.what}, which has none. Make it a global or an "
                "argument that key= leaves out."
            ) from None
    return xxhash.xxh3_128_digest(b"".join(digests)), digester.exact, captured


def _takes_anything(signature: inspect.Signature) -> bool:
    return [p.kind for p in signature.parameters.values()] == [
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.VAR_KEYWORD,
    ]


def _inner_signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _same_default(value: Any, default: Any) -> bool:
    if type(value) is not type(default):
        return False
    digester = Digester(lenient=True, devices=True)
    return digester.digest(value) == digester.digest(default) and digester.exact


def _program() -> bytes:
    return xxhash.xxh3_128_digest(multiprocessing.current_process().authkey)
