"""The results of a `Resize` that runs behind the cache on an image that comes straight from it.

That happens where no cut can lie behind it: inside `with_transform`, in a wrapper around the cache, or after a draw. A
result is keyed by the pixels that it was made from, so it cannot be out of date. It is held beside the decoded files,
in memory alone, and only in room that nothing else will need.
"""

from collections.abc import Callable
from typing import Any

import torch
import xxhash

from epochless._cache import decoded
from epochless._cache.by_file import ByFile
from epochless._cache.entries import Entry
from epochless._calls import observation
from epochless._files.stamps import Files
from epochless._libraries.decoding import Source
from epochless._store.shm.cache_store import Claim
from epochless._store.shm.segment import Segment

_MOST_SETTINGS = 3  # in all processes: a size may be drawn for each sample


class Resized:
    """For one cache in one process. It is a `pixels.Keeper`."""

    def __init__(self, level: ByFile, segment: Segment) -> None:
        self._level, self._files, self._segment = level, level.files, segment
        self._is_kept: dict[str, bool] = {}

    def __call__(self, settings: str, pixels: Any, how: tuple[Any, ...], size: int, make: Callable[[], Any]) -> Any:
        has_room = self._files.has_spare_room(size)
        if observation.current() is not None or not (has_room or self._level.has_resized) or not self._keeps(settings):
            return make()
        source = Source(xxhash.xxh3_128_digest(pixels), len(pixels))
        key = decoded.key_of(source, ("PIL", torch.__version__, *how))
        if (found := self._files.in_memory(key, source, lambda meta, array: array.copy())) is not None:
            return found[2]
        array = make()
        if has_room and not self._files.store.segment.lock_held_here:
            self._level.note_resized()
            self._store(key, array)
        return array

    def _keeps(self, settings: str) -> bool:
        if settings not in self._is_kept:
            segment, flag = self._segment, f"resized to {settings}"
            places = (segment.set_flag(f"resized, number {at}") for at in range(_MOST_SETTINGS))
            segment.with_lock(lambda: segment.has_flag(flag) or (any(places) and segment.set_flag(flag)))
            self._is_kept[settings] = segment.has_flag(flag)
        return self._is_kept[settings]

    def _store(self, key: bytes, array: Any) -> None:
        tiered, claim = self._files.tiered, Claim()
        tiered.begin(None, 0)
        try:
            tiered.store.claim(claim, [key], True)
            if claim.mine and (row := tiered.entries.row_of(Entry(decoded.row_of((None, array), 0), Files(), 0))):
                tiered.store.publish(claim, [(key, row)])
        finally:
            tiered.store.release(claim)
