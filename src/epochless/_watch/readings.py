"""Reading what is too large or too opaque to walk: arrays, long containers, and objects that keep their state in C.

A reading has a *form*, which is equal for as long as the value is, and *parts*: the things inside it that are
compared on their own, such as a dataset that a record refers back to. It is the same whoever asks for it, so
the loader and each cache share one.
"""

import collections
import contextlib
import io
import itertools
import marshal
import pickle
import sys
import time
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from epochless._code.authors import is_users, package_of
from epochless._codec import arrays
from epochless._system.signals import pass_on_interruption
from epochless._watch import buffers, bulk_hash, kinds
from epochless._watch.buffers import Array, Place
from epochless._watch.kinds import Kind
from epochless._watch.traits import StandIn, traits_of

_CHUNK = 4096  # items pickled at a time, which keeps pickle's memo in the processor's cache
_LARGE_CHUNK = 2**20  # bytes from which the memo is kept, since the next chunk may reach the same things
_SAFE_RECURSION = 10_000  # beyond this limit, pickle would overrun the C stack before it raises
_MANY_FLOATS = 16
_MANY_ARRAYS = 64  # from which they are examined together
_HASHED_TOGETHER = 2**16  # bytes from which an array waits, to be hashed with the others in threads
# What costs about as much as visiting one value
_FROZEN_ITEMS, _PICKLED_BYTES, _HASHED_BYTES = 64, 256, 2**14


@dataclass(slots=True)
class Reading:
    """What one scan made of one value."""

    form: Any
    parts: Sequence[Any] = ()
    classes: Iterable[type] = ()  # of the objects that went into the form
    unreadable: bool = False  # the form says only which object it is
    adapted: bool = False  # a library's inner state was left out
    for_anyone: bool = True  # it has no small arrays in shared memory, which a cache hashes and a worker need not
    work: int = 0  # in values visited: unlike `seconds`, the same on a busy machine
    seconds: float = 0.0

    @property
    def is_frozen(self) -> bool:
        """Whether it is of a container whose items cannot change."""
        return isinstance(self.form, _Frozen)


class Scan:
    """One look at the program's objects. Whoever takes part in it reads each object, container and array once."""

    def __init__(self, new_pass: bool = False, alone: bool = False) -> None:
        """If `alone`, the caches that it comes across are left as they are."""
        self.new_pass, self.alone = new_pass, alone
        self.advanced: set[int] = set()  # the caches that have taken part
        self.worker_init_fn: Any = None  # of the loader that it is for
        self.may_fork = True  # that loader, right afterwards
        self.locator = buffers.Locator()
        self._held: dict[int, tuple[Any, Any]] = {}
        self._for_cache = False  # of the reading that is being made
        self._readings: dict[Any, tuple[Any, Reading]] = {}
        self._hashes: dict[Any, tuple[Any, bytes | None]] = {}

    def attributes(self, value: Any) -> dict[str, Any]:
        if (known := self._held.get(id(value))) is None:
            known = self._held[id(value)] = value, kinds.attributes(value)
        return known[1]

    def children(self, value: Any) -> Sequence[Any]:
        if (known := self._held.get(id(value))) is None:
            known = self._held[id(value)] = value, tuple(kinds.children(value))
        return known[1]

    def forget_objects(self) -> None:
        """After attributes have been assigned. No data has been written, so its readings still hold."""
        self._held.clear()

    def read(self, value: Any, kind: Kind, earlier: Reading | None, for_cache: bool) -> Reading:
        """An array's reading leaves out its numbers, which `content` hashes."""
        if known := self._readings.get(id(value)) or self._readings.get((id(value), for_cache)):
            return known[1]
        started, self._for_cache = time.perf_counter(), for_cache
        if kind is Kind.COMPOSITE:
            reading = self._bulk(value, earlier)
        else:
            reading = self._array(value) if kind is Kind.ARRAY else self._opaque(value)
        reading.seconds = time.perf_counter() - started
        self._readings[id(value) if reading.for_anyone else (id(value), for_cache)] = value, reading
        return reading

    def content(self, array: Array) -> bytes | None:
        """A hash of an array's numbers. None if they cannot be read."""
        key = _memory_of(array)
        if key not in self._hashes:
            try:
                self._hashes[key] = array, buffers.content_hash(array)
            except Exception as error:  # a device that holds no data, or that this process cannot use
                pass_on_interruption(error)
                self._hashes[key] = array, None
        return self._hashes[key][1]

    def hash_together(self, found: Iterable[Array]) -> None:
        """Spread the large ones over threads, ahead of the calls of `content`."""
        waiting = {
            key: array for array in found if _is_large_block(array) and (key := _memory_of(array)) not in self._hashes
        }
        pieces = [buffers.blocks(array) for array in waiting.values()]
        hashes = iter(buffers.hash_all([block for blocks in pieces for block in blocks]) if pieces else ())
        for (key, array), blocks in zip(waiting.items(), pieces, strict=True):
            self._hashes[key] = array, b"".join(next(hashes) for _ in blocks)

    def _bulk(self, value: Any, earlier: Reading | None) -> Reading:
        items = self.children(value)
        frozen = earlier.form if earlier is not None and earlier.is_frozen else None
        if frozen is None or not kinds.same_objects(frozen.items, items):
            frozen = _Frozen(type(value), items) if all(map(_immutable, _chunks(items))) else None
        if frozen is not None:
            return Reading(frozen, work=len(items) // _FROZEN_ITEMS)
        return self._pickled(value, items)

    def _array(self, value: Any) -> Reading:
        array = buffers.as_array(value)
        has_attributes = isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, np.memmap)
        inside = [vars(value)] if has_attributes and getattr(value, "__dict__", None) else []
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            inside += array.ravel().tolist()
        reading = self._pickled(value, inside) if inside else Reading(type(value))
        reading.form = reading.form, buffers.describe(array)
        reading.work += buffers.size_of(array) // _HASHED_BYTES
        return reading

    def _opaque(self, value: Any) -> Reading:
        if isinstance(value, StandIn):
            reading = self._pickled(value, [value.describe(value.value)])
            reading.adapted = True
            return reading
        if isinstance(value, weakref.ref):
            return Reading(id(value), (value(),))
        if (state := _state_of(value)) is not None:
            reading = self._pickled(value, [state])
            reading.adapted |= traits_of(type(value)).describe is not None
            return reading
        is_code = callable(value) and (hasattr(value, "__name__") or hasattr(value, "qualified_name"))
        unreadable = not (is_code or kinds.is_handle(value) or package_of(type(value)) == "builtins")
        return Reading(id(value), unreadable=unreadable)

    def _pickled(self, value: Any, items: Sequence[Any]) -> Reading:
        try:
            try:
                return _Reader(self, False, self._for_cache).read(value, items)
            except RecursionError:
                return _Reader(self, True, self._for_cache).read(value, items)
        except Exception as error:
            pass_on_interruption(error)
            return Reading(id(value), unreadable=True)


class _Frozen:
    """The form of many deeply immutable items: a shallow copy, compared by identity first."""

    __slots__ = "cls", "items"

    def __init__(self, cls: type, items: Sequence[Any]) -> None:
        self.cls, self.items = cls, items

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Frozen) or (self.cls, len(self.items)) != (other.cls, len(other.items)):
            return False
        pairs = zip(_chunks(self.items), _chunks(other.items), strict=True) if other is not self else ()
        return all(
            kinds.same_objects(these, those) or _exact_bytes(these) == _exact_bytes(those) for these, those in pairs
        )


def _exact_bytes(items: Sequence[Any]) -> object:
    try:
        return pickled_without_memo(items, 5)
    except Exception as error:
        pass_on_interruption(error)
        return object()


def pickled_without_memo(items: Sequence[Any], protocol: int) -> bytes:
    """The memo would make the bytes depend on which equal strings are the same object."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol)
    pickler.fast = True
    pickler.dump(items)
    return file.getvalue()


class _Reader:
    """Hashes a pickle of many items, which goes through lists, dicts and scalars at the speed of C.

    An object inside an item is only numbered there, and read later as an item of its own, so records that refer to
    each other cause no recursion. If `flat`, the same goes for containers.
    """

    def __init__(self, scan: Scan, flat: bool, for_cache: bool) -> None:
        self._scan, self._flat, self._for_cache = scan, flat, for_cache
        self._for_anyone = True
        self._hash = xxhash.xxh3_128()
        self._bytes = self._work = 0
        self._waiting: collections.deque[Any] = collections.deque()
        self._numbers: dict[int, int] = {}
        self._numbered: list[Any] = []
        self._parts: dict[int, Any] = {}
        self._classes: dict[type, None] = {}
        self._arrays: list[Array] = []  # left out of the pickle, in order
        self._not_floats: set[tuple[type, str]] = set()  # attributes
        self._adapted = False

    def read(self, value: Any, items: Sequence[Any]) -> Reading:
        pickler = None
        for chunk in itertools.chain(_chunks(items), iter(self._take_waiting, [])):
            if pickler is None:
                pickler = _FingerprintPickler(self, 5)
                pickler.reader = self
            before = self._bytes
            opened = self._opened(chunk)
            if not self._flat and sys.getrecursionlimit() > _SAFE_RECURSION and not kinds.survey(opened)[1]:
                raise RecursionError
            pickler.dump(opened)
            self._hash_arrays()
            pickler = pickler if self._bytes - before >= _LARGE_CHUNK else None
        form, work = (type(value), self._hash.digest()), self._work + self._bytes // _PICKLED_BYTES
        return Reading(
            form,
            list(self._parts.values()),
            self._classes,
            adapted=self._adapted,
            for_anyone=self._for_anyone,
            work=work,
        )

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._bytes += memoryview(data).nbytes

    def reduce(self, value: Any) -> Any:
        """How a value is written that is no built-in container or scalar."""
        cls = type(value)
        if cls is torch.Tensor or cls is np.ndarray:
            self._arrays.append(value)
            return _placeholder, ()
        kind = kinds.kind_of(cls)
        if kind is Kind.ATOM or value is _placeholder or cls is _Numbered:
            return NotImplemented
        if _is_record(cls):
            return _placeholder, (self._number(value),)
        if issubclass(cls, kinds.CONTAINERS):
            return _placeholder, (self._class(cls),), list(kinds.children(value))
        if isinstance(value, type | types.FunctionType) and not is_users(value) and "<" not in value.__qualname__:
            return _placeholder, (id(value),)
        if kind is Kind.OPAQUE and (state := _state_of(value)) is not None:
            self._adapted |= traits_of(cls).describe is not None
            return _placeholder, (self._class(cls),), state
        return _placeholder, (self._part(value),)

    def _take_waiting(self) -> list[Any]:
        return [self._waiting.popleft() for _ in range(min(_CHUNK, len(self._waiting)))]

    def _opened(self, chunk: Sequence[Any]) -> Sequence[Any]:
        """The items, with records replaced by their attributes."""
        if self._flat:
            return [self._flattened(item) for item in chunk]
        records = set(filter(_is_record, set(map(type, chunk))))
        return [self._record(item) if type(item) in records else item for item in chunk] if records else chunk

    def _record(self, value: Any) -> tuple[int, dict[str, Any]]:
        traits = traits_of(type(value))
        self._adapted |= traits.adapted
        held = traits.visible(kinds.attributes(value))
        for name, item in held.items():
            if type(item) is list and len(item) >= _MANY_FLOATS and (type(value), name) not in self._not_floats:
                if (packed := _packed_floats(item)) is None:
                    self._not_floats.add((type(value), name))
                held[name] = item if packed is None else (_placeholder, packed)
        return self._class(type(value)), held

    def _flattened(self, value: Any) -> Any:
        cls = type(value)
        if _is_record(cls):
            inside: Iterable[Any] = itertools.chain.from_iterable(self._record(value)[1].items())
        elif issubclass(cls, kinds.CONTAINERS):
            inside = kinds.children(value)
        else:
            return value
        return self._class(cls), [
            _Numbered(self._number(item)) if issubclass(type(item), kinds.CONTAINERS) else item for item in inside
        ]

    def _class(self, cls: type) -> int:
        self._classes[cls] = None
        return id(cls)

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbered)
            self._numbered.append(value)
            self._waiting.append(value)
        return self._numbers[id(value)]

    def _part(self, value: Any) -> str:
        if id(value) not in self._parts:
            self._numbers[id(value)] = len(self._parts)
            self._parts[id(value)] = value
        return f"part {self._numbers[id(value)]}"

    def _hash_arrays(self) -> None:
        """Many small ones are hashed together. Of the others, those that are not private are parts."""
        found, self._arrays = self._arrays, []
        small = (
            [array for array in found if buffers.size_of(array) < _HASHED_TOGETHER]
            if len(found) >= _MANY_ARRAYS
            else []
        )
        hashed = bulk_hash.hash_plain(small, self._scan.locator, self._for_cache) if small else None
        self._for_anyone &= not small or (hashed is not None and not hashed.shared)
        if hashed is not None:
            self._hash.update(hashed.digest)
            self._work += len(small) + hashed.size // _HASHED_BYTES
        taken = set(map(id, small)) if hashed else set()
        for at, array in enumerate(found) if len(taken) < len(found) else ():
            if id(array) not in taken:
                self._hash.update(f"{at} {self._alone(array)}".encode())

    def _alone(self, array: Array) -> Any:
        numbers = not (array.dtype.hasobject if isinstance(array, np.ndarray) else vars(array))
        if (
            numbers
            and self._scan.locator.locate(array).place is Place.PRIVATE
            and (content := self._scan.content(array))
        ):
            self._work += 1 + buffers.size_of(array) // _HASHED_BYTES
            return buffers.describe(array), content
        return self._part(array)


class _Numbered(int):
    """Stands for a container in a flat pickle."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _placeholder, (int(self), "container")


class _FingerprintPickler(pickle.Pickler):
    """Writes a pickle that is hashed and never loaded."""

    reader: _Reader

    def reducer_override(self, value: Any) -> Any:
        return self.reader.reduce(value)


def _packed_floats(items: list[Any]) -> bytes | None:
    """Pickle counts a reference to each, and so copies every page that a forked worker shares. marshal does not."""
    with contextlib.suppress(ValueError):
        if (data := marshal.dumps(items, 2))[5::9] == b"g" * len(items):
            return xxhash.xxh3_128_digest(data)
    return None


def _placeholder(*arguments: Any) -> None:
    """Stands for a constructor in such a pickle."""


@kinds.per_class
def _is_record(cls: type) -> bool:
    """Whether objects of this class are data of the container that holds them, and not parts."""
    if kinds.kind_of(cls) is not Kind.OBJECT or traits_of(cls).is_client:
        return False
    return not (issubclass(cls, torch.utils.data.Dataset) or hasattr(cls, "_epochless_parts_"))


def _state_of(value: Any) -> Any:
    """All that an opaque object will tell. None if it tells nothing."""
    if isinstance(value, StandIn):
        return None
    if type(value) is object:
        return ()
    try:
        if (describe := traits_of(type(value)).describe) is not None:
            return describe(value, False)
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        return (*reduced[:3], *(None if items is None else list(items) for items in reduced[3:5]))
    except Exception as error:
        pass_on_interruption(error)
        return None


def _chunks(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))


def _immutable(items: Sequence[Any]) -> bool:
    found, complete = kinds.survey(items)
    return complete and all(
        kinds.kind_of(cls) is Kind.ATOM or (issubclass(cls, tuple) and kinds.is_plain_container(cls)) for cls in found
    )


def _is_block(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.c_contiguous
    return arrays.is_dense(array) and array.is_contiguous() and not (array.is_conj() or array.is_neg())


def _is_large_block(array: Array) -> bool:
    return _is_block(array) and array.nbytes >= _HASHED_TOGETHER


def _memory_of(array: Array) -> Any:
    """Equal for two views of the same bytes."""
    return (arrays.address_of(array), array.nbytes) if _is_block(array) else id(array)
