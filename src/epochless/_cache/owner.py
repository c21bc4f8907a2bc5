"""The owner's side of a cached dataset: moves it to a new shelf whenever its source has been edited."""

import os
import time
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from epochless._cache import transform_split
from epochless._cache.options import Storage, open_segment
from epochless._cache.source_tracker import Edit, SourceTracker
from epochless._cache.stats import CacheStats
from epochless._cache.tiered import TieredCache
from epochless._codec import FORMAT
from epochless._store.shm.cache_store import MOST_DENSE, Key
from epochless._watch.walk import Excluded, name_to_exclude

_SMALL_SOURCE = 1000  # a snapshot's size up to which it takes about 2 ms
_LOOK_SHARE = 0.05  # of the time, at most, for looks that nobody asked for


@dataclass(frozen=True)
class Options:
    storage: Storage
    ignore: Excluded
    version: Any
    encoded: bool
    with_index: bool
    allow_random: bool


class CacheOwner:
    def __init__(
        self, source: Any, options: Options, tiered: TieredCache | None = None, past: tuple[int, int] = (0, 0)
    ) -> None:
        self.options, self.tiered = options, tiered
        self.identity = SourceTracker(source, options.ignore)
        self.in_worker = get_worker_info() is not None  # a worker owns only a cache that it made itself
        self.past = past  # the hits and misses of earlier shelves
        self.unverified: list[Key] = []  # loaded here since the last look, if other runs will see them
        self._pid = os.getpid()
        self._misses_at_look = 0
        self._reads_at_pass_start = 0
        self._edited_last_pass = self._edited_this_pass = False
        self._warned: set[str] = set()

    def open(self, source: Any) -> TieredCache:
        options, storage = self.options, self.options.storage
        if options.encoded:
            transform_split.check_encodable(source)
        length = len(source) if isinstance(source, Sized) else 0
        dense = length if length <= MOST_DENSE else 0
        settings = FORMAT, options.version, options.encoded, options.allow_random, length
        identity = self.identity.digest(settings) if storage.portable else b""
        self.tiered = TieredCache(
            open_segment("cached", storage.name, identity), dense, storage, identity, type(source).__name__
        )
        self._misses_at_look = self.tiered.stats().misses
        return self.tiered

    def can_afford_a_look(self) -> bool:
        """Always for a small source, however busy the machine is."""
        identity = self.identity
        return identity.size <= _SMALL_SOURCE or identity.seconds < _LOOK_SHARE * (
            time.monotonic() - identity.looked_at
        )

    def look(self, source: Any, new_pass: bool) -> list[Edit]:
        """The edits that `move` has not acted on yet. Call it under the identity's mutex."""
        if self.tiered is not None:
            self._count_pass(self.tiered, new_pass)
        self._verify(source)
        return self.identity.edits

    def move(self, source: Any) -> tuple[TieredCache, str | None]:
        """The shelf for the source as it was at the last look, and a warning if that cost the entries."""
        old, edits, warning = self.tiered, self.identity.edits, None
        if old is None or edits or old.store.retired:
            lost = self._leave()
            self._edited_this_pass |= bool(edits) and lost.hits + lost.misses > 0
            new = self.open(source)
            self.identity.edits = []
            if old is not None:
                new.segment.copy_flags(old.segment)
            warning = self._warning(edits, new.label) if lost.entries or lost.misses else None
        assert self.tiered is not None
        # After edits in two passes running, entries would only be thrown away before their first use.
        self.tiered.store.pause(self._edited_last_pass and self._edited_this_pass)
        return self.tiered, warning

    def close(self) -> None:
        self.settle()
        self._leave()

    def settle(self) -> None:
        """The last look, for when the cache is closed or collected, or the program ends."""
        if self.options.storage.portable and self.tiered is not None and self._pid == os.getpid():
            with self.identity.mutex:
                if self.tiered.stats().misses != self._misses_at_look:
                    self._verify(None)

    def stats(self) -> CacheStats:
        now = CacheStats(0, 0, 0, 0) if self.tiered is None else self.tiered.stats()
        return CacheStats(self.past[0] + now.hits, self.past[1] + now.misses, now.entries, now.bytes)

    def after_fork(self) -> None:
        self._pid, self.unverified = os.getpid(), []
        self.identity.after_fork()

    def _verify(self, source: Any) -> None:
        """An in-place edit is found only by a look. What was loaded since the one before may already show it,
        and must not stay under the old identity, where other runs would find it."""
        tiered, identity = self.tiered, self.identity
        identity.look(tiered.segment.has_flag if tiered else lambda note: False, source)
        if tiered is None or not self.options.storage.portable:
            return
        misses = tiered.stats().misses
        if misses != self._misses_at_look and any(edit.shared for edit in identity.edits):
            tiered.invalidate(None)
        elif self.unverified and any(edit.in_place for edit in identity.edits):
            tiered.invalidate(self.unverified)
        self.unverified, self._misses_at_look = [], misses

    def _count_pass(self, tiered: TieredCache, new_pass: bool) -> None:
        stats = self.stats()
        reads = stats.hits + stats.misses - self._reads_at_pass_start
        if reads > 0 and (new_pass or reads >= tiered.store.dense):
            self._reads_at_pass_start += reads
            self._edited_last_pass, self._edited_this_pass = self._edited_this_pass, False

    def _leave(self) -> CacheStats:
        """The shelf's last figures."""
        tiered, self.tiered = self.tiered, None
        if tiered is None:
            return CacheStats(0, 0, 0, 0)
        lost = tiered.stats()
        self.past = self.past[0] + lost.hits, self.past[1] + lost.misses
        tiered.leave()
        return lost

    def _warning(self, edits: list[Edit], label: str) -> str | None:
        names = list(dict.fromkeys(name_to_exclude(edit.path) or "dataset" for edit in edits))
        if self._warned.issuperset(names):
            return None
        self._warned.update(names)
        return (
            f"{label}.{', '.join(names[:5])} changed, so its cache starts again empty, and stops filling while "
            "that happens in every pass. To keep the cache through such edits, look labels up in after= with "
            f'with_index=True and ignore=["{names[0]}"], or @memoize the costly part. ignore= alone is only for '
            "attributes that do not affect the cached sample."
        )
