"""What kind of thing each value is, and what lies inside it."""

import collections
import ctypes
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import pathlib
import pickle
import random
import re
import types
import uuid
from collections.abc import Callable, Sequence
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, TypeVar

import numpy as np
import torch

from epochless._transfer.pickler import has_name


class Kind(enum.Enum):
    ATOM = "atom"  # cannot change
    CODE = "code"  # a class, a module or a built-in function
    GENERATOR = "generator"  # of random numbers
    ARRAY = "array"  # bulk bytes: a tensor, a NumPy array, a ctypes value
    HANDLE = "handle"  # counts by name, through its hook
    RESOURCE = "resource"  # counts by identity: a lock, a file, a proxy
    COMPOSITE = "composite"  # has children by position, and is replaced whole: a container, a closure
    OBJECT = "object"  # has attributes by name, and can be edited in place
    FOREIGN = "foreign"  # keeps state where only its own pickling reaches


BASIC = frozenset({str, int, float, bool, bytes, type(None)})
CONTAINERS = list, tuple, dict, set, frozenset, collections.deque
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator

_ATOMS = (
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
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of a class's __flags__
_T = TypeVar("_T")
_EMPTY_CELL = "<empty cell>"


def per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Remember a function's result for each class."""
    return functools.lru_cache(4096)(function)


@per_class
def kind_of(cls: type) -> Kind:
    if cls in BASIC or issubclass(cls, _ATOMS):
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
    packages = {package_of(base) for base in cls.__mro__}
    # Arrow's data cannot change, and is often a mapped file that must not be read.
    if packages & {"pyarrow", "_weakrefset"} or (packages & _RESOURCE_PACKAGES and not _is_dataset(cls)):
        return Kind.RESOURCE
    # pandas fills caches among its attributes as it is read.
    if "pandas" in packages or any(map(_keeps_state_in_c, cls.__mro__)) or cls is object:
        return Kind.FOREIGN
    return Kind.OBJECT


def package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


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
        for base in cls.__mro__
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
        return {name: found[name] for name in value._epochless_parts_()}
    return found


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
        return () if has_name(value) else captured(value)
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, collections.OrderedDict | types.MappingProxyType):
        items = [*value.values(), *value.keys()]
    elif isinstance(value, dict):
        items = [*dict.values(value), *dict.keys(value)]
    else:  # a subclass's own __iter__ may be a dataset's
        items = list(next(base for base in CONTAINERS if isinstance(value, base)).__iter__(value))
    if isinstance(value, collections.defaultdict):
        items.append(value.default_factory)
    if cls not in CONTAINERS and (extra := attributes(value)):
        items += itertools.chain(*extra.items())
    return items


def captured(function: types.FunctionType) -> list[Any]:
    """A function's closure values and defaults."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(_EMPTY_CELL)
    return [*values, function.__defaults__, function.__kwdefaults__]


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
