"""What kind of thing each value is, and what lies inside it."""

import collections
import ctypes
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import itertools
import operator
import pathlib
import pickle
import random
import re
import types
import uuid
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, TypeVar

import numpy as np
import torch

from epochless._code import code
from epochless._code.authors import is_users, package_of
from epochless._codec import arrays
from epochless._system.torch_compat import BaseIterator
from epochless._watch.traits import StandIn


class Kind(enum.Enum):
    """How a scan treats the values of a class."""

    ATOM = "atom"  # cannot change
    CODE = "code"  # a class, a module or a built-in function
    GENERATOR = "generator"  # of random numbers
    ARRAY = "array"  # bulk bytes: a tensor, a NumPy array, a ctypes value
    HANDLE = "handle"  # counts by name, through its hook
    RESOURCE = "resource"  # counts by identity: a lock, a file, a proxy
    COMPOSITE = "composite"  # has children by position, and is replaced whole: a container, a closure
    OBJECT = "object"  # has attributes by name, and can be edited in place
    OPAQUE = "opaque"  # keeps state where only its own pickling reaches


BASIC = frozenset({str, int, float, bool, bytes, type(None)})
CONTAINERS = list, tuple, dict, set, frozenset, collections.deque
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator

ATOMS = (
    *(complex, range, type(...), enum.Enum, pathlib.PurePath, re.Pattern, uuid.UUID, decimal.Decimal),
    *(fractions.Fraction, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(np.number, np.bool_, np.character, np.datetime64, np.dtype, torch.dtype, torch.device),
    *(torch.layout, torch.memory_format),
)
_ARRAYS = torch.Tensor, np.ndarray, ctypes.Array, ctypes._SimpleCData, ctypes.Structure, SynchronizedBase
_CALLABLES = types.FunctionType, types.MethodType, functools.partial
_RESOURCE_PACKAGES = frozenset(
    {
        "threading",
        "_thread",
        "multiprocessing",
        "queue",
        "concurrent",
        "asyncio",
        "logging",
        "socket",
        "weakref",
        "tqdm",
    }
)
_HANDLE_PACKAGES = frozenset({"h5py", "netCDF4", "tables", "lmdb", "osgeo", "decord", "av", "ctypes", "_cffi_backend"})
_MUTABLE = collections.OrderedDict, list, dict, set, collections.deque
MUTABLE = (*_MUTABLE, collections.defaultdict, collections.Counter)
_LONG = 256  # items
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of a class's __flags__
_T = TypeVar("_T")
_EMPTY_CELL = "<empty cell>"


def per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Remember a function's result for each class."""
    return functools.lru_cache(4096)(function)


@per_class
def kind_of(cls: type) -> Kind:
    if cls in BASIC or issubclass(cls, ATOMS):
        return Kind.ATOM
    if hasattr(cls, "_epochless_handle_"):
        return Kind.HANDLE
    if issubclass(cls, GENERATORS):
        return Kind.GENERATOR
    if issubclass(cls, (*_ARRAYS, pickle.PickleBuffer, memoryview)):
        return Kind.ARRAY
    if issubclass(cls, type | types.ModuleType | types.CodeType):
        return Kind.CODE
    if issubclass(cls, (*CONTAINERS, *_CALLABLES, types.MappingProxyType)):
        return Kind.COMPOSITE
    if hasattr(cls, "_epochless_parts_"):
        return Kind.OBJECT
    if cls is StandIn:
        return Kind.OPAQUE
    if issubclass(cls, BaseIterator) or (package_of(cls) == "epochless" and not _is_plain_data(cls)):
        return Kind.RESOURCE
    packages = {package_of(base) for base in cls.__mro__}
    # Arrow's data cannot change, and is often a mapped file that must not be read.
    if packages & {"pyarrow", "_weakrefset"} or (packages & _RESOURCE_PACKAGES and not _is_dataset(cls)):
        return Kind.RESOURCE
    # pandas fills caches among its attributes as it is read.
    if packages & {"pandas", "h5py"} or any(map(_keeps_state_in_c, cls.__mro__)) or cls is object:
        return Kind.OPAQUE
    return Kind.OBJECT


def _is_plain_data(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, torch.utils.data.Sampler)


def is_handle(value: Any) -> bool:
    """Whether a value is a way to something outside it, such as a file, a connection or a running iterator."""
    cls = type(value)
    kind, closes = kind_of(cls), any(hasattr(cls, name) for name in ("close", "release", "__exit__", "__next__"))
    if kind is Kind.RESOURCE:
        return closes or package_of(cls) != "pyarrow"
    if kind is Kind.OBJECT:
        return closes and package_of(cls) not in ("PIL", "xarray") and not is_users(cls)
    return kind is Kind.OPAQUE and (closes or package_of(cls) in _HANDLE_PACKAGES)


def is_placeholder(value: Any) -> bool:
    """Whether it is what an attribute holds before data is loaded into it, or a handle that loading has opened."""
    return value is None or value is MISSING or is_handle(value)


def same_atom(this: Any, that: Any) -> bool:
    """Unlike ==, this tells 1 from 1.0 and True, and 0.0 from -0.0, and takes nan for nan."""
    cls = type(this)
    if this is that or cls is not type(that) or kind_of(cls) is not Kind.ATOM:
        return this is that
    if isinstance(this, np.generic):
        return bool(this.dtype == that.dtype) and this.tobytes() == that.tobytes()
    if cls is float or cls is complex or package_of(cls) in ("decimal", "datetime"):
        return repr(this) == repr(that)
    return bool(this == that)


def same_objects(these: Sequence[Any], those: Sequence[Any]) -> bool:
    if len(these) != len(those):
        return False
    if len(these) < _LONG or type(these) not in (list, tuple) or type(those) not in (list, tuple):
        return all(map(operator.is_, these, those))
    these, those = tuple(these), tuple(those)  # another thread could move a list's items from under us
    return len(these) == len(those) and _addresses(these) == _addresses(those)


def _addresses(items: tuple[Any, ...]) -> bytes:
    """A tuple holds its items' addresses right after its head. Comparing those is several times faster."""
    return arrays.borrow(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__).tobytes()


def differing(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The names that are bound to another object."""
    return [name for name in {**before, **now} if before.get(name, MISSING) is not now.get(name, MISSING)]


def _is_dataset(cls: type) -> bool:
    return issubclass(cls, torch.utils.data.Dataset)


def _keeps_state_in_c(cls: type) -> bool:
    if cls is object or cls is types.SimpleNamespace or cls.__module__ == "typing":
        return False
    like_a_python_class = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType) or not like_a_python_class


@per_class
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)  # a subclass may declare a slot again
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes(value: Any) -> dict[str, Any]:
    """A new dict of what the object holds, without running any of its code but the hook."""
    cls = type(value)
    found = dict(instance_dict(value))
    for name, member in _slots(cls).items():
        try:
            found[name] = member.__get__(value)
        except AttributeError:
            continue
    if hasattr(cls, "_epochless_parts_"):
        return {name: found[name] for name in value._epochless_parts_() if name in found}
    return found


def attribute_of(owner: Any, name: str, start: type | None = None) -> Any:
    """Without running any code. A property comes as a method. With `start`, as `super()` in that class finds it."""
    if isinstance(owner, types.ModuleType):
        return np.random if owner is np and name == "random" else vars(owner).get(name, MISSING)
    cls = owner if isinstance(owner, type) else type(owner)
    if start is not None:
        bases = cls.__mro__[cls.__mro__.index(start) + 1 :] if start in cls.__mro__ else ()
        member = next((vars(base)[name] for base in bases if name in vars(base)), MISSING)
    elif name in (held := attributes(owner) if cls is not owner else {}):
        return held[name]
    elif name in (modules := held.get("_modules") or {}):
        return modules[name]
    else:
        member = inspect.getattr_static(cls, name, MISSING)
    function = code.without_descriptor(member)
    if not isinstance(function, types.FunctionType) or isinstance(member, staticmethod):
        return function
    if isinstance(member, classmethod):
        return types.MethodType(function, cls)
    return function if owner is cls else types.MethodType(function, owner)


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def has_slots(value: Any) -> bool:
    return bool(_slots(type(value)))


MISSING: Any = enum.Enum("Missing", {"MISSING": 0}, module=__name__, qualname="Missing").MISSING  # type: ignore[attr-defined]
Missing = type(MISSING)


def put_attribute(target: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is MISSING, past any property or `__setattr__`."""
    member = _slots(type(target)).get(name)
    if value is not MISSING:
        member.__set__(target, value) if member else instance_dict(target).__setitem__(name, value)
    elif member is None:
        instance_dict(target).pop(name, None)
    elif name in attributes(target):
        member.__delete__(target)


def children(value: Any) -> Sequence[Any]:
    """What a composite holds, in an order that every copy of it shares, sets apart."""
    cls = type(value)
    if cls is list or cls is tuple:
        return value  # type: ignore[no-any-return]
    if isinstance(value, types.FunctionType):
        return captured(value)
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, collections.OrderedDict | types.MappingProxyType):
        items = [*value.values(), *value.keys()]
    elif isinstance(value, dict):
        items = [*dict.values(value), *dict.keys(value)]
    else:  # a subclass's own __iter__ may be a dataset's
        items = _at_once(next(base for base in CONTAINERS if isinstance(value, base)).__iter__, value)
    if isinstance(value, collections.defaultdict):
        items.append(value.default_factory)
    if cls not in CONTAINERS and (extra := attributes(value)):
        items += itertools.chain(*extra.items())
    return items


def _at_once(iterate: Callable[[Any], Iterable[Any]], container: Any) -> list[Any]:
    """In one call into C, so that no other thread can change the container under the iterator."""
    return list(itertools.chain.from_iterable(map(iterate, (container,))))


def captured(function: types.FunctionType) -> list[Any]:
    """A function's closure values and defaults."""
    return [*map(cell_value, function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY_CELL


def defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (function.__kwdefaults__ or {})


def mutable_base(value: Any) -> Any:
    """The built-in class through which a container is read and written without running a subclass's code."""
    return _mutable_base(type(value))


@per_class
def _mutable_base(cls: type) -> Any:
    return next((base for base in _MUTABLE if issubclass(cls, base)), None)


def contents(container: Any) -> list[Any]:
    """A mutable container's items, or its keys and values in turn."""
    base = mutable_base(container)
    if issubclass(base, dict):
        return list(itertools.chain.from_iterable(_at_once(base.items, container)))
    return _at_once(base.__iter__, container)


def contents_from_children(container: Any, items: Sequence[Any]) -> list[Any]:
    """The `contents` that a container of a class in MUTABLE had when these were its `children`."""
    if not isinstance(container, dict):
        return list(items)
    count = len(items) // 2
    return list(itertools.chain.from_iterable(zip(items[count : 2 * count], items[:count], strict=True)))


def refill(container: Any, items: list[Any]) -> None:
    """Give a container the `contents` that it had."""
    base = mutable_base(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


_WIDEST_LEVEL = 2**22  # items; a survey gives up beyond this rather than build huge lists
_DEEPEST_LEVEL = 8


def survey(items: Sequence[Any]) -> tuple[set[type], bool]:
    """The types found in `items` through tuples, lists and dicts, level by level at C speed, and whether
    the search reached the bottom."""
    found: set[type] = set()
    level = items
    for _ in range(_DEEPEST_LEVEL):
        types_here = set(map(type, level))
        found |= types_here
        nested = {cls for cls in types_here if is_plain_container(cls)}
        if not nested:
            return found, True
        holders = level if nested == types_here else [item for item in level if type(item) in nested]
        if sum(map(len, holders)) > _WIDEST_LEVEL:
            break
        level = list(itertools.chain.from_iterable(holders))
        if dict in nested:
            level += itertools.chain.from_iterable(holder.values() for holder in holders if type(holder) is dict)
    return found, False


def is_plain_container(cls: type) -> bool:
    """Named tuples count, but nothing with attributes of its own."""
    return cls in (list, dict, tuple) or (issubclass(cls, tuple) and not cls.__dictoffset__)


def computes_attributes(cls: type) -> bool:
    return hasattr(cls, "__getattr__") or isinstance(cls.__getattribute__, types.FunctionType)
