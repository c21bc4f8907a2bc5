"""What makes a cache pass for its dataset: the same class to `isinstance`, the same attributes and methods."""

import abc
import contextvars
import copyreg
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from epochless._code.authors import is_users
from epochless._code.bytecode import calls_what_it_gets
from epochless._plan import known
from epochless._system.forwarding import not_forwarded
from epochless._watch.hooks import HANDLE

_BY_INDEX = "__iter__", "__contains__"
_SPECIAL = *_BY_INDEX, "__setitem__", "__delitem__", "__enter__", "__exit__"  # Python looks these up on the class
_MISSING: Any = object()
_asking = contextvars.ContextVar("asking", default=False)  # what a dataset has of its own
_set_class = vars(object)["__class__"].__set__


def _own_attribute(source: Any, name: str) -> Any:
    """Not one that the source only gets from a cache inside it, nor what a `__getattr__` makes of any name."""
    token = _asking.set(True)
    try:
        if not issubclass(type(source), Wrapper) and inspect.getattr_static(source, name, _MISSING) is not _MISSING:
            return getattr(source, name)
        try:
            found = getattr(source, name)
        except Exception:
            return _MISSING
        return _MISSING if found is None else found
    finally:
        _asking.reset(token)


class _Yielding:
    """An attribute of ours that gives way to the dataset's own. On the class it is always ours."""

    def __init__(self, name: str, method: Callable[..., Any] | None = None) -> None:
        self._name, self._method = name, method

    def __get__(self, cache: Any, owner: type | None = None) -> Any:
        if cache is None:
            return self._method or self
        if (found := _own_attribute(cache.__wrapped__, self._name)) is not _MISSING:
            return found
        if _asking.get():
            raise AttributeError(self._name)
        return vars(cache)[self._name] if self._method is None else types.MethodType(self._method, cache)

    def __set__(self, cache: Any, value: Any) -> None:
        source = cache.__wrapped__
        if self._method is not None or _own_attribute(source, self._name) is not _MISSING:
            setattr(source, self._name, value)
        elif self._name == "dataset":
            cache.__wrapped__ = value
        else:
            vars(cache)["after"] = checked_after(value)


class _Source:
    """The dataset that was given to `cached`. The class has none, or `inspect` would take it for a decorator's."""

    def __get__(self, cache: Any, owner: type | None = None) -> Any:
        if cache is None or "dataset" not in (held := cache.__dict__):  # the second while it is being unpickled
            raise AttributeError("__wrapped__")
        return held["dataset"]

    def __set__(self, cache: Any, dataset: Any) -> None:
        cache._epochless_check_(dataset)
        cache._epochless_hold_(dataset)


def checked_after(after: Any) -> Any:
    if after is not None and not callable(after):
        raise TypeError(f"after= takes a function of the sample, not {after!r}. Chain several with Compose.")
    return after


class _OfOneSource(abc.ABCMeta):
    """The type of a cache's class. Code that derives a class from `type(dataset)`, as torchvision's
    `wrap_dataset_for_transforms_v2` does, gets one that is derived from the source's."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if "_epochless_source_class_" in members:
            return super().__new__(cls, name, bases, members)
        real = tuple(vars(base)["_epochless_source_class_"]() if type(base) is cls else base for base in bases)
        return type(name, real, {"__module__": sys._getframe(1).f_globals.get("__name__"), **members})


_classes: "weakref.WeakKeyDictionary[type, dict[type, type]]" = weakref.WeakKeyDictionary()


def _class_for(ours: type, theirs: type) -> type:
    made = _classes.setdefault(theirs, {})
    if ours not in made:
        source_class = weakref.ref(theirs)
        members = {
            "_epochless_source_class_": source_class,
            "mro": staticmethod(lambda: list(source_class().__mro__)),  # type: ignore[union-attr]
            **{name: getattr(ours, name) for name in ("__module__", "__qualname__", "__doc__")},
        }
        if hasattr(theirs, "__len__") and not hasattr(ours, "__len__"):
            members["__len__"] = lambda self: len(self.__wrapped__)
        own = [name for name in _SPECIAL if hasattr(theirs, name) and not hasattr(ours, name)]
        members |= {name: _passed_on(name) for name in own if name not in _BY_INDEX or _is_the_users(theirs, name)}
        made[ours] = _OfOneSource(ours.__name__, (ours,), members)
    return made[ours]


def _is_the_users(cls: type, name: str) -> bool:
    """A library's dataset gives the same by index, which goes through the cache."""
    return isinstance(method := getattr(cls, name), types.FunctionType) and is_users(method)


def _passed_on(name: str) -> Callable[..., Any]:
    def method(cache: Any, *args: Any) -> Any:
        source = cache.__wrapped__
        if name == "__iter__" and vars(cache)["after"] is not None:  # which only reading by index would run
            return map(cache.__getitem__, range(len(cache)))
        result = getattr(source, name)(*args)
        return cache if result is source and name == "__enter__" else result

    return method


def _ours(cache: Any) -> type:
    cls = type(cache)
    return cls.__bases__[0] if type(cls) is _OfOneSource else cls


class Wrapper:
    """Its `__dict__` holds `dataset`, `after` and the handle. A prefix keeps our names from hiding the source's."""

    __wrapped__: Any = _Source()
    dataset: Any = _Yielding("dataset")
    after: Any = _Yielding("after")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, member in list(vars(cls).items()):
            if isinstance(member, types.FunctionType) and not name.startswith("_"):
                setattr(cls, name, _Yielding(name, member))

    def _epochless_check_(self, dataset: Any) -> None:
        """Raise if this kind of cache cannot hold it."""

    def _epochless_hold_(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset
        inner = vars(type(dataset)).get("_epochless_source_class_")
        _set_class(self, _class_for(_ours(self), inner() if inner else type(dataset)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        held = vars(self)
        if "after" not in held:
            return type(self)
        if held["after"] is not None and (
            isinstance(held["dataset"], list | tuple) or known.library_behind(held["dataset"]).is_read_by_columns
        ):
            return type(self)  # callers treat those as mere data: MONAI would not seed `after`
        return held["dataset"].__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_epochless_") or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        is_its_method = type(found) is types.MethodType and found.__self__ is self.__wrapped__
        # One that is passed on, say as a `collate_fn`, must stay what it is.
        if is_its_method and get_worker_info() is None and calls_what_it_gets(sys._getframe(1)):
            return functools.partial(_keeping_the_cache, self, found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dataset", "after", "__wrapped__", HANDLE):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(_ours(self)), *dir(self.__wrapped__)})

    def __repr__(self) -> str:
        return f"cached({self.__wrapped__!r})"

    def _epochless_around_(self, dataset: Any) -> Any:
        """A cache like this one, of another dataset."""
        raise NotImplementedError

    @not_forwarded
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = type(self).__getstate__(self)  # type: ignore[attr-defined,unused-ignore]
        return copyreg._reconstructor, (_ours(self), object, None), state  # type: ignore[attr-defined]

    def _epochless_parts_(self) -> tuple[str, ...]:
        return "dataset", "after", HANDLE


def _keeping_the_cache(cache: Wrapper, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For methods such as `with_transform` and `select`, which return a new dataset."""
    source, result = cache.__wrapped__, method(*args, **kwargs)
    if result is source:
        return cache
    return cache._epochless_around_(result) if type(result) is type(source) else result
