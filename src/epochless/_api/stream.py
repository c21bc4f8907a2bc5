"""`cached` around an IterableDataset: its own code runs, and the files that it decodes are served."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from epochless._cache import explanation
from epochless._cache.decoded import FileStore
from epochless._cache.options import Options
from epochless._cache.stats import CacheStats
from epochless._cache.stream import served
from epochless._cache.tiered import TieredCache
from epochless._store.shm.segment import Segment
from epochless._system.forwarding import not_forwarded
from epochless._watch.hooks import HANDLE

PICKLE_FORMAT = 2


class StreamHandle:
    """All of a cached stream that is not the user's. Its store has no entries, only the counters and the routes."""

    __slots__ = "__weakref__", "options", "tiered"

    def __init__(self, options: Options, label: str, tiered: TieredCache | None = None, is_new: bool = True) -> None:
        self.options, self.tiered = options, tiered
        if is_new:
            self.tiered = TieredCache(Segment.create(), 0, options.storage, bytes(16), label)
            self.tiered.files = FileStore.join(self, options.storage, options.version)

    def _epochless_handle_(self) -> Any:
        return self.tiered and self.tiered.segment.name


class CachedStream(IterableDataset[Any]):
    """What `cached` returns for one. Attributes other than its own are read from and written to `dataset`."""

    dataset: Any
    after: Callable[..., Any] | None
    _epochless_: StreamHandle

    def __init__(self, dataset: Any, after: Callable[..., Any] | None, options: Options) -> None:
        vars(self).update(dataset=dataset, after=after, _epochless_=StreamHandle(options, type(dataset).__name__))

    def __iter__(self) -> Iterator[Any]:
        return served(self.dataset, self.after, self._epochless_.tiered)

    def stats(self) -> CacheStats:
        """Over all processes. A hit is an item for which no file was decoded."""
        tiered = self._epochless_.tiered
        return CacheStats(0, 0, 0, 0) if tiered is None else tiered.stats()

    def explain(self) -> str:
        """What is cached, and why."""
        return explanation.of_a_stream(self.dataset, self._epochless_.tiered)

    def invalidate(self) -> None:
        """Forget the decoded files in memory. A file that changes is decoded again without this."""
        if (tiered := self._epochless_.tiered) is not None:
            tiered.forget_files()

    def close(self) -> None:
        """Give the memory back, unless other caches share it. Later reads go to the source."""
        handle = self._epochless_
        tiered, handle.tiered = handle.tiered, None
        if tiered is not None and tiered.files is not None:
            tiered.files.leave(handle, handle.options.storage)

    def __repr__(self) -> str:
        return f"cached({self.dataset!r})"

    def __getattr__(self, name: str) -> Any:
        if name in ("dataset", "after", HANDLE) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).__setitem__(name, value) if name in vars(self) else setattr(self.dataset, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.dataset, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.dataset)})

    def __copy__(self) -> "CachedStream":
        return stream_of(copy.copy(self.dataset), self.after, self._epochless_.options)

    @not_forwarded
    def __getstate__(self) -> dict[str, Any]:
        handle = self._epochless_
        held = {"dataset": self.dataset, "after": self.after, "options": handle.options, "store": handle.tiered}
        return {"format": PICKLE_FORMAT, **held, "closed": handle.tiered is None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > PICKLE_FORMAT:
            raise ValueError(f"This pickle of a cache has format {state['format']}. Upgrade epochless to read it.")
        is_new = state["store"] is None and not state["closed"]
        handle = StreamHandle(state["options"], type(state["dataset"]).__name__, state["store"], is_new)
        vars(self).update(dataset=state["dataset"], after=state["after"], _epochless_=handle)

    def _epochless_parts_(self) -> tuple[str, ...]:
        return "dataset", "after", HANDLE


class SizedCachedStream(CachedStream):
    """For one that tells its length."""

    def __len__(self) -> int:
        return len(self.dataset)


def stream_of(dataset: Any, after: Callable[..., Any] | None, options: Options) -> CachedStream:
    return (SizedCachedStream if hasattr(type(dataset), "__len__") else CachedStream)(dataset, after, options)
