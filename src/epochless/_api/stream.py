"""`cached` around an IterableDataset: its own code runs, and the files that it decodes are served."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from epochless._api.wrapper import Wrapper
from epochless._cache import explanation, jobs
from epochless._cache.decoded import FileStore
from epochless._cache.options import Options
from epochless._cache.stats import CacheStats
from epochless._cache.stream import served
from epochless._cache.tiered import TieredCache
from epochless._store.shm.segment import Segment
from epochless._system.forwarding import not_forwarded

PICKLE_FORMAT = 2


class StreamHandle:
    """All of a cached stream that is not the user's. Its store has no entries, only the counters and the routes."""

    __slots__ = "__weakref__", "options", "storage", "tiered"

    def __init__(self, options: Options, label: str, tiered: TieredCache | None = None, is_new: bool = True) -> None:
        self.options, self.tiered = options, tiered
        self.storage = dataclasses.replace(options.storage, name=options.storage.name or jobs.name_of_the_job())
        if is_new:
            self.tiered = TieredCache(Segment.create(), 0, options.storage, bytes(16), label)
            self.tiered.files = FileStore.join(self, self.storage, options.version)

    def _epochless_handle_(self) -> Any:
        return self.tiered and self.tiered.segment.name


class CachedStream(Wrapper, IterableDataset[Any]):
    """What `cached` returns for one. It passes for `__wrapped__`, whose own attributes win over these."""

    _epochless_: StreamHandle

    def __init__(self, dataset: Any, after: Callable[..., Any] | None, options: Options) -> None:
        vars(self).update(after=after, _epochless_=StreamHandle(options, type(dataset).__name__))
        self._epochless_hold_(dataset)

    def __iter__(self) -> Iterator[Any]:
        return served(self.__wrapped__, vars(self)["after"], self._epochless_.tiered)

    def stats(self) -> CacheStats:
        """Over all processes. A hit is an item for which no file was decoded."""
        tiered = self._epochless_.tiered
        return CacheStats(0, 0, 0, 0) if tiered is None else tiered.stats()

    def explain(self) -> str:
        """What is cached, and why."""
        return explanation.of_a_stream(self.__wrapped__, self._epochless_.tiered)

    def invalidate(self) -> None:
        """Forget the decoded files in memory. A file that changes is decoded again without this."""
        if (tiered := self._epochless_.tiered) is not None:
            tiered.forget_files()

    def close(self) -> None:
        """Give the memory back, unless other caches share it. Later reads go to the source."""
        handle = self._epochless_
        tiered, handle.tiered = handle.tiered, None
        if tiered is not None and tiered.files is not None:
            tiered.files.leave(handle, handle.storage)

    def __copy__(self) -> "CachedStream":
        return self._epochless_around_(copy.copy(self.__wrapped__))

    def _epochless_around_(self, dataset: Any) -> "CachedStream":
        return CachedStream(dataset, vars(self)["after"], self._epochless_.options)

    @not_forwarded
    def __getstate__(self) -> dict[str, Any]:
        handle = self._epochless_
        held = {
            "dataset": self.__wrapped__,
            "after": vars(self)["after"],
            "options": handle.options,
            "store": handle.tiered,
        }
        return {"format": PICKLE_FORMAT, **held, "closed": handle.tiered is None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > PICKLE_FORMAT:
            raise ValueError(f"This pickle of a cache has format {state['format']}. Upgrade epochless to read it.")
        is_new = state["store"] is None and not state["closed"]
        handle = StreamHandle(state["options"], type(state["dataset"]).__name__, state["store"], is_new)
        vars(self).update(after=state["after"], _epochless_=handle)
        self._epochless_hold_(state["dataset"])
