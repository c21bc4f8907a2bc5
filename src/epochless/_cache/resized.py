"""The results of a `Resize` that runs behind the cache on an image that comes straight from it.

That happens where no cut can lie behind it, as inside `with_transform` or in a wrapper around the cache. A result is
keyed by the pixels that it was made from, so it cannot be out of date. It lies in the entries' store and goes with it.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from epochless._calls import observation
from epochless._store.shm.cache_store import MemoryStore
from epochless._store.shm.segment import BY_FILE, BYTES, DERIVED, IN_TAILS, IN_USE

_MOST_SETTINGS = 3  # in all processes: a size may be drawn for each sample


class Resized:
    """For one store in one process. It is a `pixels.Keeper`."""

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._is_kept: dict[str, bool] = {}

    def __call__(self, settings: str, pixels: Any, how: tuple[Any, ...], size: int, make: Callable[[], Any]) -> Any:
        store = self._store
        if observation.current() is not None or store.segment.lock_held_here:
            return make()
        has_room = self._has_room(size)
        if not (has_room or store.counter(DERIVED)) or not self._keeps(settings):
            return make()
        versions = torch.__version__, getattr(sys.modules.get("PIL"), "__version__", "")  # for `name=`
        key = xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(pixels) + repr((versions, how)).encode())
        if (found := store.derived(key)) is not None:
            return np.frombuffer(found, np.uint8)
        made = make()
        if has_room:
            store.add_derived(key, made.data)
        return made

    def _has_room(self, size: int) -> bool:
        """Entries and decoded files save more. What is left of files that have changed is bounded by the entries."""
        store = self._store
        is_wanted = store.counter(DERIVED) + size <= store.counter(BYTES) and not store.full
        return is_wanted and not store.counter(BY_FILE) & (IN_TAILS | IN_USE) and store.has_room(size + store.awaited())

    def _keeps(self, settings: str) -> bool:
        if settings not in self._is_kept:
            segment, flag = self._store.segment, f"resized to {settings}"
            places = (segment.set_flag(f"resized, number {at}") for at in range(_MOST_SETTINGS))
            segment.with_lock(lambda: segment.has_flag(flag) or (any(places) and segment.set_flag(flag)))
            self._is_kept[settings] = segment.has_flag(flag)
        return self._is_kept[settings]
