"""A dict and a list that all processes see."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, Mapping, MutableMapping, Sequence, ValuesView
from typing import Any, TypeVar, overload

import xxhash

from epochless import _codec as codec
from epochless._cache.keys import canonical, mapping_digest
from epochless._cache.options import open_segment, parse_name
from epochless._store.shm.budget import Budget
from epochless._store.shm.dict_store import FullError, MutableStore
from epochless._store.shm.list_store import PackedStore
from epochless._store.shm.segment import Segment
from epochless._system.forwarding import not_forwarded
from epochless._system.posix import Buffer
from epochless._system.sizes import Size, format_size
from epochless._watch.digest import Digester

_K = TypeVar("_K")
_V = TypeVar("_V")
_ABSENT: Any = object()


class SharedDict(MutableMapping[_K, _V]):
    """A dict in shared memory, for the place of `multiprocessing.Manager().dict()`.

    A read returns a copy, so assign again to change a value. Each operation on one key is atomic, `setdefault`
    and `pop` included. When `memory` is used up, a write raises MemoryError and changes nothing. With `name`,
    this user's other processes on this machine join the same dict, and `items` adds only keys that it lacks.
    """

    def __init__(
        self,
        items: Mapping[_K, _V] | Iterable[tuple[_K, _V]] = (),
        *,
        memory: Size | None = None,
        name: str | None = None,
    ) -> None:
        budget = Budget.parse(memory)
        self._store = MutableStore(open_segment("SharedDict", parse_name(name)), budget)
        for key, value in items if isinstance(items, ItemsView) else dict(items).items():
            self._put(key, value, overwrite=False)

    def __getitem__(self, key: _K) -> _V:
        data = self._store.get(mapping_digest(key))
        if data is None:
            raise KeyError(key)
        return codec.decode(data)  # type: ignore[no-any-return]

    def __setitem__(self, key: _K, value: _V) -> None:
        segment = self._store.segment
        if segment.lock_held_here:  # a signal handler, in the middle of another operation
            segment.deferred.append(lambda: self._put(key, value, overwrite=True))
        else:
            self._put(key, value, overwrite=True)

    def __delitem__(self, key: _K) -> None:
        if self._writable().pop(mapping_digest(key), False) is None:
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self._store.contains(mapping_digest(key))

    def __iter__(self) -> Iterator[_K]:
        return map(codec.decode, self._store.keys())

    def __reversed__(self) -> Iterator[_K]:
        return map(codec.decode, reversed(self._store.keys()))

    def __len__(self) -> int:
        return self._store.counters()[0]

    def setdefault(self, key: _K, default: _V = None) -> _V:  # type: ignore[assignment]
        found = self._put(key, default, overwrite=False)
        return default if found is None else codec.decode(found)

    def pop(self, key: _K, default: Any = _ABSENT) -> Any:
        item = self._writable().pop(mapping_digest(key), True)
        if item is None and default is _ABSENT:
            raise KeyError(key)
        return default if item is None else codec.decode(item[1])

    def popitem(self) -> tuple[_K, _V]:
        item = self._writable().pop_last()
        if item is None:
            raise KeyError("popitem(): the SharedDict is empty")
        return codec.decode(item[0]), codec.decode(item[1])

    def clear(self) -> None:
        self._writable().clear()

    def items(self) -> ItemsView[_K, _V]:
        return _Items(self)

    def values(self) -> ValuesView[_V]:
        return _Values(self)

    def copy(self) -> dict[_K, _V]:
        """An ordinary dict with the same items."""
        return dict(self.items())

    def __repr__(self) -> str:
        entries, size = self._store.counters()
        return f"<SharedDict of {entries:,} entries in {format_size(size)}>"

    @not_forwarded
    def __getstate__(self) -> tuple[Segment, int | None]:
        return self._store.segment, self._store.budget.limit

    def __setstate__(self, state: tuple[Segment | None, Budget | int | None]) -> None:
        budget = state[1] if isinstance(state[1], Budget) else Budget(state[1])  # format 1 had the object
        self._store = MutableStore(_alive(state[0], self), budget)

    @not_forwarded
    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedDict[_K, _V]":
        return SharedDict(self.items(), memory=self._store.budget.limit)

    def _writable(self) -> MutableStore:
        if self._store.segment.lock_held_here:
            raise RuntimeError(
                "A signal handler that interrupts an operation on a SharedDict can only read and assign."
            )
        return self._store

    def _put(self, key: _K, value: _V, overwrite: bool) -> Buffer | None:
        digest, data = mapping_digest(key), codec.encode(value)
        try:
            return self._writable().put(digest, codec.encode(canonical(key)), data, overwrite)
        except FullError as error:
            why, remedy = error.refusal
            raise MemoryError(
                f"{self!r} is full ({why}) and has no room for {format_size(len(data))} more. {remedy}, delete "
                "entries, or use cached(), which goes on loading what it cannot keep."
            ) from None

    def _epochless_handle_(self) -> str:
        return self._store.segment.name

    def _epochless_contents_(self) -> int:
        return self._store.changes


class _Items(ItemsView[Any, Any]):
    """Skips keys that another process deletes meanwhile."""

    _mapping: SharedDict[Any, Any]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for key in self._mapping:
            if (value := self._mapping.get(key, _ABSENT)) is not _ABSENT:
                yield key, value


class _Values(ValuesView[Any]):
    """Skips keys that another process deletes meanwhile."""

    _mapping: SharedDict[Any, Any]

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())


class SharedList(Sequence[_V]):
    """A read-only list, packed in shared memory, which workers read without growing.

    With `name`, this user's other processes on this machine share one copy. They give the same items, or none.
    """

    def __init__(self, items: Iterable[_V], *, name: str | None = None) -> None:
        self._store = PackedStore(open_segment("SharedList", parse_name(name)))
        self._digest: bytes | None = None
        items = iter(items)
        if not self._store.fill(map(codec.encode, items)):
            given = _digest_items(codec.decode(codec.encode(item)) for item in items)
            if given not in (_digest_items([]), _digest_items(self)):
                raise ValueError(f"A SharedList named {name!r} exists with other items. Give this one another name.")

    def __len__(self) -> int:
        return len(self._store)

    @overload
    def __getitem__(self, index: int) -> _V: ...

    @overload
    def __getitem__(self, index: slice) -> list[_V]: ...

    def __getitem__(self, index: int | slice) -> _V | list[_V]:
        length = len(self._store)
        if isinstance(index, slice):
            return [self[at] for at in range(length)[index]]
        at = operator.index(index)
        if not -length <= at < length:
            raise IndexError(f"index {at} is out of range for a SharedList of {length} items")
        return codec.decode(self._store.get(at % length))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} items>"

    @not_forwarded
    def __getstate__(self) -> tuple[Segment, bytes | None]:
        return self._store.segment, self._digest

    def __setstate__(self, state: tuple[Segment | None, bytes | None]) -> None:
        self._store, self._digest = PackedStore(_alive(state[0], self)), state[1]

    def _epochless_handle_(self) -> str:
        return self._store.segment.name

    def _epochless_digest_(self) -> bytes | None:
        if self._digest is None and len(self):
            self._digest = _digest_items(self)
        return self._digest or b""


def _digest_items(items: Iterable[Any]) -> bytes:
    state = xxhash.xxh3_128()
    for item in items:
        digester = Digester(lenient=True)
        state.update(digester.digest(item))
        if not digester.exact:  # an image, say
            state.update(codec.encode(item))
    return state.digest()


def _alive(segment: Segment | None, container: object) -> Segment:
    if segment is None:
        raise RuntimeError(
            f"This {type(container).__name__} is gone: a pickle of it is only a handle, and no process on this machine "
            "holds it any more. To save the contents, pickle dict(...) or list(...) of it."
        )
    return segment
