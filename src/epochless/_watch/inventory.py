"""What an object graph holds, without reading its data: cheap enough for every worker to take."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from epochless._codec import arrays
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.walk import MOST_WALKED, Node, Path, Roots, View, Walker, everything

_LONG = 256  # items
_MUTABLE = list, dict, set, collections.deque
_LRU_CACHE = type(functools.cache(int))


class Inventory(Walker):
    def __init__(self, root: Roots, view: View = everything) -> None:
        super().__init__(view)
        self.generators: dict[int, tuple[Path, Any]] = {}
        self.data: list[tuple[Path, Any]] = []  # arrays and handles
        self._containers: dict[int, tuple[Any, int, list[Any] | None]] = {}
        self._memos: list[Any] = []
        self._seen_through = view
        self.walk(root)

    def on_leaf(self, kind: Kind, value: Any, path: Path) -> None:
        if kind is Kind.GENERATOR:
            self.generators.setdefault(id(value), (path, value))
        elif kind is Kind.ARRAY or kind is Kind.HANDLE:
            self.data.append((path, value))
        elif isinstance(value, _LRU_CACHE):
            self._memos.append(value)

    def on_composite(self, value: Any, visited: Sequence[Any], path: Path) -> None:
        base = _mutable_base(value)
        if base is not None:
            # Copying a large one would touch every item, and so unshare its pages in a forked worker.
            size = base.__len__(value)
            self._containers[id(value)] = value, size, _contents(value) if size <= MOST_WALKED else None

    def on_bulk(self, value: Any, items: Sequence[Any], path: Path) -> None:
        self.on_composite(value, (), path)
        for item in items if len(items) <= MOST_WALKED else ():  # records, say, each with a lazily opened handle
            if type(item) in _MUTABLE:
                self.on_composite(item, (), path)

    def put_back(self) -> bool:
        """Undo what this process has rebound, and what it did to small containers and `lru_cache`s.
        False if a large container has changed its length, which cannot be undone."""
        if any(
            kept is None and _mutable_base(value).__len__(value) != size
            for value, size, kept in self._containers.values()
        ):
            return False
        for node in self.nodes.values():
            for name in list(differing(node.attributes, self._seen_through(node.value, node.path))):
                kinds.put_attribute(node.value, name, node.attributes.get(name, MISSING))
        for value, _, kept in self._containers.values():
            if kept is not None and not same_objects(kept, _contents(value)):
                _refill(value, kept)
        members = (
            member
            for cls in {type(node.value) for node in self.nodes.values()}
            for base in cls.__mro__
            for member in vars(base).values()
        )
        for memo in (*self._memos, *(member for member in members if isinstance(member, _LRU_CACHE))):
            memo.cache_clear()
        return True


class Bindings:
    """Tells within about a microsecond per object whether any attribute has been rebound."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._dicts = [kinds.instance_dict(node.value) for node in nodes]
        self._slotted = [node.value for node in nodes if kinds.has_slots(node.value)]
        self._values = self._current()
        self._before = [kinds.attributes(node.value) for node in nodes]

    def unchanged(self) -> bool:
        return same_objects(self._values, self._current())

    def rebound(self) -> Iterator[tuple[Node, str, Any]]:
        """Each attribute that differs, with what it was."""
        for node, before in zip(self._nodes, self._before, strict=True):
            for name in differing(before, kinds.attributes(node.value)):
                yield node, name, before.get(name, MISSING)

    def _current(self) -> list[Any]:
        dicts = self._dicts + list(map(kinds.attributes, self._slotted)) if self._slotted else self._dicts
        return list(itertools.chain.from_iterable(map(dict.values, dicts)))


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


def differing(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    return (name for name in {**before, **now} if before.get(name, MISSING) is not now.get(name, MISSING))


def _mutable_base(value: Any) -> Any:
    return next((base for base in (collections.OrderedDict, *_MUTABLE) if isinstance(value, base)), None)


def _contents(value: Any) -> list[Any]:
    base = _mutable_base(value)
    return list(itertools.chain(*base.items(value)) if isinstance(value, dict) else base.__iter__(value))


def _refill(value: Any, contents: list[Any]) -> None:
    base = _mutable_base(value)
    base.clear(value)
    if isinstance(value, dict):
        for key, item in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(value, key, item)
    else:
        (base.update if base is set else base.extend)(value, contents)
