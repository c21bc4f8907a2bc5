"""Noticing that a worker fills a dict or a list with data, which `cached` or `@memoize` would hold once for all.

The first worker looks after 1, 2, 4, 8... batches. Counters, logs, open files and small lookup tables are no data.
"""

import collections
import functools
import gc
import itertools
import operator
import time
from collections.abc import Iterator
from typing import Any

from epochless._code.authors import is_users, package_of
from epochless._loader.config import length_of
from epochless._system.warnings import warn
from epochless._watch import kinds
from epochless._watch.kinds import Kind
from epochless._watch.paths import AttributeFilter, Path
from epochless._watch.traits import traits_of
from epochless._watch.variables import Anchor, Filled
from epochless._watch.walk import Graph

_LARGE = 2**20  # bytes of data that earn the warning, however few the entries
_ENTRY = 256  # bytes from which an entry that holds no array is data
_FEWEST, _ENOUGH = 4, 64  # entries that earn it, if there is one for each sample: a memo by class has fewer
_PROBED = 16  # entries of a container that stand for all
_RECORDS = 256  # of a list, that are looked into
_DEEPEST = 4
_PAUSE = 50  # times as long as the last look took
_LRU_CACHE = type(functools.cache(int))


class PrivateCaches:
    """Watches what one worker's loading stores. Make it before the first batch, after `worker_init_fn`."""

    def __init__(self, graph: Graph, keep: AttributeFilter, workers: int, stream: bool) -> None:
        self._graph, self._keep, self._stream, self._workers = graph, keep, stream, workers
        # The containers are kept, so that no other gets the id of one.
        self._at_start = {
            id(value): (value, _size(value), _records_with_data(value)) for _, value in self._containers()
        }
        self._samples = self._next_look = 0
        self._not_before = 0.0
        self._has_warned = False

    def after_batch(self, samples: int) -> None:
        self._samples += samples
        if self._has_warned or self._samples < self._next_look or (started := time.monotonic()) < self._not_before:
            return
        length = None if self._stream else length_of(self._graph.roots.dataset)
        needed = _ENOUGH if length is None else max(_FEWEST, min(_ENOUGH, length // self._workers // 2))
        if names := sorted(
            {path.attribute().shown() for path, value in self._containers() if self._fills(value, needed)}
        ):
            self._has_warned = True
            warn(_message(names[0], self._stream))
        self._next_look = 2 * self._samples if self._samples >= needed else needed
        took = time.monotonic() - started
        self._not_before = started + _PAUSE * took if self._samples > 4 * _ENOUGH else 0.0

    def _fills(self, container: Any, needed: int) -> bool:
        if self._stream and not isinstance(container, dict):  # a buffer for shuffling
            return False
        _, before, records = self._at_start.get(id(container), (None, 0, 0))
        if _records_with_data(container) >= records + _PROBED:
            return True
        if (added := _size(container, counts=before < kinds.mutable_base(container).__len__(container)) - before) <= 0:
            return False
        latest = _latest(container, added)
        data = [size for size, has_array in map(_data_in, latest) if has_array or size >= _ENTRY]
        handles = [entry for entry in latest if _is_open(entry) and not hasattr(entry, "getbands")]
        probed = min(added, _PROBED)
        is_one_value = not isinstance(container, dict) and added < _PROBED  # such as the fields of the last batch
        if sum(data) * added / probed >= _LARGE and not is_one_value:
            return True
        # Small entries count if there is one for each sample. A tokenizer's table of words has any other number.
        is_by_sample = isinstance(container, dict) and 2 * len(handles) < probed and added <= self._samples
        is_data = 2 * len(data) > probed or is_by_sample
        return not self._stream and is_data and added >= max(needed, 0.9 * self._samples)

    def _containers(self) -> Iterator[tuple[Path, Any]]:
        for path, value in self._places():
            value = value.value if type(value) is Filled else value
            if type(value) is _LRU_CACHE and is_users(value.__wrapped__):  # type: ignore[arg-type]
                held = (each for each in gc.get_referents(value) if type(each) is dict and each is not vars(value))
                yield from ((path, each) for each in held if value.cache_parameters()["maxsize"] is None)
                yield from ((path, each) for each in _bounded_results(value))
            elif issubclass(type(value), dict | list | collections.deque):
                yield path, value

    def _places(self) -> Iterator[tuple[Path, Any]]:
        """All that the graph had, and what has been assigned to its attributes and variables since."""
        graph = self._graph
        yield from ((node.path, node.value) for node in graph.nodes.values() if not node.inner)
        for node in graph.objects:
            now, traits = kinds.attributes(node.value), traits_of(type(node.value))
            if not node.inner and (names := kinds.differing(node.held, now)):
                watched = self._keep.attributes(node.value, node.path, traits.visible(now))
                for name in watched.keys() & names:
                    if traits.users or not name.startswith("_"):
                        yield Path(node.path, name), watched[name]
        for variable in graph.variables.values():
            if variable.kind is not Anchor.CODE:
                yield variable.path, variable.current()


def _bounded_results(function: Any) -> Iterator[list[Any]]:
    """An `lru_cache` with a size lists its keys and results in turn, for the garbage collector."""
    if (function.cache_parameters()["maxsize"] or 0) > _ENOUGH:
        yield [each for each in gc.get_referents(function) if _data_in(each)[1]]


def _values(container: Any, backwards: bool = False) -> Iterator[Any]:
    base = kinds.mutable_base(container)
    values = base.values(container) if issubclass(base, dict) else container
    order = type(values) if issubclass(base, dict) else base
    entries: Iterator[Any] = order.__reversed__(values) if backwards else order.__iter__(values)
    return entries


def _size(container: Any, counts: bool = False) -> int:
    """Its entries without the places that are still None. A long one is only counted through if it starts or ends
    with such places, since touching an entry costs a forked worker its memory."""
    length: int = kinds.mutable_base(container).__len__(container)
    ends = itertools.chain(*(itertools.islice(_values(container, side), _PROBED) for side in (False, True)))
    if counts or any(value is None for value in ends):
        return sum(map(operator.is_not, _values(container), itertools.repeat(None)))
    return length


def _records_with_data(container: Any) -> int:
    """Among some of a list's dicts, for `record["image"] = read(record["path"])`."""
    if type(container) is not list or not container or type(container[0]) is not dict:
        return 0
    return sum(_data_in(record)[1] for record in container[:: 1 + len(container) // _RECORDS])


def _latest(container: Any, added: int) -> list[Any]:
    filled = filter(functools.partial(operator.is_not, None), _values(container, backwards=True))
    return list(itertools.islice(filled, min(added, _PROBED)))


def _data_in(value: Any, depth: int = 0) -> tuple[int, bool]:
    """About how many bytes, and whether there is an array or an image among them."""
    cls = type(value)
    kind = kinds.kind_of(cls)
    if issubclass(cls, str | bytes | bytearray):
        return len(value), False
    if package_of(cls) == "PIL" and hasattr(value, "getbands"):
        return value.width * value.height * len(value.getbands()), True
    if kind is Kind.ARRAY:
        is_mapped = getattr(value, "_mmap", None) is not None  # an open file, whose pages all workers share
        size = 0 if is_mapped else int(getattr(value, "nbytes", 0))
        return size, size > 8
    if package_of(cls) == "pandas" and hasattr(value, "size"):
        return 8 * int(value.size), True
    if depth == _DEEPEST or kind not in (Kind.COMPOSITE, Kind.OBJECT) or callable(value) or _is_open(value):
        return 8, False
    parts = (
        kinds.attributes(value).values()
        if kind is Kind.OBJECT
        else value.values()
        if hasattr(value, "values")
        else value
    )
    found = [_data_in(part, depth + 1) for part in itertools.islice(parts, _PROBED)]
    return sum(size for size, _ in found) * len(parts) // max(1, len(found)), any(has for _, has in found)


def _is_open(value: Any) -> bool:
    return kinds.is_handle(value) or hasattr(type(value), "close")


def _message(name: str, stream: bool) -> str:
    memoize = "put @memoize on the function that loads an entry"
    remedy = memoize if stream else f"use cached(dataset), or {memoize}"
    return (
        f"The DataLoader's workers fill {name}. Each holds a copy of its own, which is lost when that worker ends. "
        f"To load each entry once for all workers and epochs, remove that cache and {remedy}. For results that the "
        "training loop should see, use a SharedDict."
    )
