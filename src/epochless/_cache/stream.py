"""A stream's iterator, which takes each item in a scope."""

from collections.abc import Callable, Iterator
from typing import Any

from epochless._cache.by_file import ByFile
from epochless._cache.tiered import TieredCache
from epochless._calls import serving
from epochless._fast import catalogue
from epochless._store.shm.segment import HITS, MISSES, PASSES
from epochless._system.stopwatch import count_cached


def served(dataset: Any, after: Callable[[Any], Any] | None, tiered: TieredCache | None) -> Iterator[Any]:
    """The stream's own iterator, where it is known that nothing is gained."""
    level = None if tiered is None else ByFile.of(tiered)
    catalogue.refresh()
    if tiered is not None:
        tiered.begin(object(), 0)
    if level is None or tiered is None or not level.wants(True):
        return iter(dataset) if after is None else _Items(iter(dataset), after, None, None)
    with level.scope(guesses=True):  # the functions that set a pipeline up are on no later stack
        return _Items(serving.call(iter, dataset), after, level, tiered)


class _Items:
    """It has the other attributes of the stream's iterator, such as its `state_dict`."""

    def __init__(self, items: Iterator[Any], after: Any, level: ByFile | None, tiered: TieredCache | None) -> None:
        self._epochless_items, self._after, self._level, self._tiered, self._is_new = items, after, level, tiered, True

    def __iter__(self) -> "_Items":
        return self

    def __next__(self) -> Any:
        level, tiered, items = self._level, self._tiered, self._epochless_items
        if level is None or tiered is None or not (self._is_new or level.wants(True)):
            return next(items) if self._after is None else self._after(next(items))
        with level.scope(guesses=self._is_new) as scope:
            self._is_new = False
            try:
                item = serving.call(items.__next__)
            except StopIteration:
                tiered.store.count({PASSES: 1})
                raise
            item = item if self._after is None else serving.call(self._after, item)
        if scope.served or scope.decoded:
            count_cached(1)
            tiered.store.count({HITS if scope.is_a_hit else MISSES: 1})
        return item

    def __getattr__(self, name: str) -> Any:
        if name == "_epochless_items":
            raise AttributeError(name)
        return getattr(self._epochless_items, name)
