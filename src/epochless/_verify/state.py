"""What a source holds, watched closely enough to tell what one load has changed in it.

Small containers and objects are compared item by item, in one call into C. A *table* is too large for that. Its length
is compared, the hook reports stores into it, and each item that a load takes from it is watched for that load.
"""

import collections
import functools
import gc
import io
import itertools
import mmap
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from epochless._plan import draws
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.traits import traits_of

# The way to a value: the name of a root, then attributes and (True, key) pairs.
Reference = tuple[Any, ...]

_LONGEST = 32  # items of a container that is no table
_MOST_VALUES = 1024
_MOST_ARRAYS = 32
_SAMPLED = 256  # elements of an array that are compared, evenly spread
_CALL = operator.methodcaller("__call__")


class Change(NamedTuple):
    """To an attribute or a variable, or to something inside it."""

    name: str
    is_a_fill: bool = False  # it took a place that was empty, as a handle that is opened lazily does
    is_users: bool = True
    value: Any = None  # that is new
    is_direct: bool = False  # the attribute or variable itself has that value now


class Root(NamedTuple):
    """Where a walk starts: the source, a variable or a closure's cell."""

    key: str
    name: str
    current: Callable[[], Any]


class Watch:
    """Some values, and the objects, containers and arrays in them, nearest first."""

    def __init__(self, attributes_of: Callable[[Any], dict[str, Any]], memo_names: set[str]) -> None:
        """Code stores what it has loaded into the dicts of `memo_names`."""
        self._attributes_of, self._memo_names = attributes_of, memo_names
        self.values: dict[int, tuple[Any, Reference, str]] = {}  # each with the name of its attribute
        self.tables: dict[int, Any] = {}
        self.files: dict[int, str] = {}
        self.arrays: list[Any] = []
        self.iterators: list[str] = []
        self._holders: list[tuple[Any, Any, str]] = []  # each small container or `__dict__`, with the dict's owner
        self._readers: list[tuple[Callable[[], Any], Change]] = []  # of what is compared by value
        self._roots: list[Root] = []
        self._sampled = 0

    def start(self, found: Iterable[tuple[Any, Reference, str]], roots: Iterable[Root] = ()) -> "Watch":
        self._roots = list(roots)
        queue = collections.deque([*found, *((root.current(), (root.key,), root.name) for root in self._roots)])
        while queue and len(self.values) < _MOST_VALUES:
            value, reference, name = entry = queue.popleft()
            if kinds.kind_of(type(value)) is not Kind.ATOM and id(value) not in self.values:
                self.values[id(value)] = entry
                queue += self._inside(value, reference, name)
        self._getters = [root.current for root in self._roots]
        self._remember()
        return self

    def add_memos(self, memos: list[Any]) -> None:
        """Functions under `lru_cache`. Call it before `start`."""
        for memo in memos:
            self._readers.append((functools.partial(_misses, memo), Change("", True, False)))

    def take(self, table: Any, key: Any, item: Any) -> "Watch | None":
        _, reference, name = self.values[id(table)]
        if _is_frozen(item) or id(item) in self.values or (type(key) is slice and type(item) is type(table) is list):
            return None
        if isinstance(table, np.ndarray) and isinstance(item, np.ndarray) and not np.may_share_memory(item, table):
            return None
        return Watch(kinds.attributes, set()).start([(item, (*reference, (True, key)), name)])

    def stored_into(self, table: Any) -> Change | None:
        name = self.values[id(table)][2]
        if isinstance(table, dict) and len(table) != self._lengths.get(id(table)):
            return None  # which `changes` tells
        return Change(name, type(table) is list and name in self._memo_names and None in table[:: 1 + len(table) // 64])

    def changes(self) -> list[Change]:
        """Since the last call."""
        readings = list(map(_CALL, self._read))
        if readings == self._readings and kinds.same_objects(self._items, self._current()):
            return []
        found = [
            change._replace(is_a_fill=change.is_a_fill and new > old)
            for (_, change), old, new in zip(self._readers, self._readings, readings, strict=True)
            if old != new
        ]
        for root, old in zip(self._roots, self._bound, strict=True):
            found += _rebinding(root.name, old, root.current(), True)
        for (holder, owner, name), old in zip(self._holders, self._copies, strict=True):
            found += self._changes_in(holder, owner, name, old)
        for holder, _, name in [each for each in self._holders if each[1] is None and len(each[0]) > 8 * _LONGEST]:
            self._holders = [each for each in self._holders if each[0] is not holder]
            self._add_table(holder, name)
        self._remember()
        return found

    def _inside(self, value: Any, reference: Reference, name: str) -> Iterator[tuple[Any, Reference, str]]:
        cls = type(value)
        if isinstance(value, io.IOBase | mmap.mmap):
            self.files[id(value)] = name
        elif kinds.kind_of(cls) is Kind.ARRAY:
            self._add_array(value, name)
        elif kinds.kind_of(cls) is Kind.OBJECT and not hasattr(cls, "_epochless_parts_"):
            self._holders.append((kinds.instance_dict(value), value, name))
            users = traits_of(cls).users
            for attribute, item in self._attributes_of(value).items():
                if users and attribute not in kinds.instance_dict(value):  # a slot
                    self._roots.append(Root("", attribute, functools.partial(getattr, value, attribute, MISSING)))
                if users or attribute[:1] != "_" or attribute in ("_modules", "_buffers"):
                    yield item, (*reference, attribute), attribute if users else name
        elif issubclass(cls, kinds.CONTAINERS):
            base = kinds.mutable_base(value) or (tuple if issubclass(cls, tuple) else frozenset)
            if base.__len__(value) > _LONGEST:
                self._add_table(value, name)
                return
            self._holders += [(value, None, name)] * (base not in (tuple, frozenset))
            pairs = list(dict.items(value) if issubclass(cls, dict) else enumerate(base.__iter__(value)))
            for key, item in pairs if base not in (set, frozenset) else ():
                yield item, (*reference, (True, key)), name
        elif draws.is_an_iterator(value):
            self.iterators.append(name)

    def _add_table(self, table: Any, name: str) -> None:
        if base := kinds.mutable_base(table):
            is_a_memo = issubclass(base, dict) and name in self._memo_names
            self._readers.append((lambda: base.__len__(table), Change(name, is_a_memo)))
        self.tables[id(table)] = table

    def _add_array(self, array: Any, name: str) -> None:
        if not isinstance(array, np.ndarray | torch.Tensor):
            return
        self.arrays.append(array)
        if isinstance(array, torch.Tensor):
            if not array.is_inference():
                self._readers.append((lambda: array._version, Change(name)))  # which its views share
        elif array.dtype.hasobject or (array.flags.writeable and not isinstance(array, np.memmap)):
            self.tables[id(array)] = array
            if array.size and not array.dtype.hasobject and self._sampled < _MOST_ARRAYS:
                steps = [max(1, round(size / _SAMPLED ** (1 / array.ndim))) for size in array.shape]
                sample = array if array.size <= _SAMPLED else array[tuple(slice(None, None, step) for step in steps)]
                self._readers.append((sample.tobytes, Change(name)))
                self._sampled += 1

    def _current(self) -> list[Any]:
        return [*gc.get_referents(*self._flat), *map(_CALL, self._getters)]

    def _remember(self) -> None:
        self._flat, self._read = [holder for holder, _, _ in self._holders], [read for read, _ in self._readers]
        self._items, self._readings = self._current(), list(map(_CALL, self._read))
        self._bound, self._copies = list(map(_CALL, self._getters)), list(map(_copy_of, self._flat))
        self._lengths = {key: len(table) for key, table in self.tables.items() if isinstance(table, dict)}

    def _changes_in(self, holder: Any, owner: Any, name: str, old: Any) -> list[Change]:
        now = _copy_of(holder)
        if type(now) is list:
            if kinds.same_objects(old, now):
                return []
            pairs = list(zip(old, now, strict=False))
            is_a_fill = not old or (len(old) == len(now) and all(this is None or this is that for this, that in pairs))
            return [Change(name, is_a_fill, value=now[-1] if now else None)]
        keys = kinds.differing(old, now)
        if owner is not None:
            traits, cls = traits_of(type(owner)), type(owner)
            before = {key: old.get(key, _in_the_class(cls, key)) for key in keys if key not in traits.inner_state}
            found = [each for key, item in before.items() for each in _rebinding(key, item, now.get(key), traits.users)]
            is_a_step = callable(owner) or draws.is_a_dataset(owner)
            return [each for each in found if each.is_users or each.is_a_fill or is_a_step]
        new = [now[key] for key in keys if key in now and not kinds.same_atom(now[key], old.get(key, MISSING))]
        is_new = all(old.get(key) is None for key in keys if key in now)
        is_a_fill = bool(new) and is_new and (name in self._memo_names or not any(map(_is_frozen, new)))
        return [Change(name, is_a_fill, value=new[0] if new else None)] * bool(new or old.keys() - now.keys())


def follow(value: Any, steps: Iterable[Any]) -> Any:
    for step in steps:
        value = value[step[1]] if type(step) is tuple else kinds.attribute_of(value, step)
    return value


def _rebinding(name: str, old: Any, new: Any, is_users: bool) -> list[Change]:
    """A library's object may keep what it likes, but for a transform's counter or toggle."""
    if old is new or kinds.same_atom(old, new):
        return []
    is_a_fill = kinds.is_placeholder(old) or (kinds.mutable_base(old) is not None and not old)
    is_counting = isinstance(old, numbers.Integral) and isinstance(new, numbers.Integral) and name[:1] != "_"
    return [Change(name, is_a_fill, is_users, new, True)] * (is_users or is_a_fill or is_counting)


def _misses(memo: Any) -> Any:
    return memo.cache_info().misses


def _in_the_class(cls: type, name: str) -> Any:
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)
    return MISSING if hasattr(type(found), "__get__") else found


def _copy_of(holder: Any) -> Any:
    return dict.copy(holder) if isinstance(holder, dict) else kinds.contents(holder)


def _is_frozen(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_frozen, itertools.islice(value, _LONGEST)))
    return kinds.kind_of(type(value)) is Kind.ATOM
