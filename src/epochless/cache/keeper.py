"""The owner's side of a cached dataset: moves it to a new shelf whenever its source has been edited."""

import time
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from epochless._warnings import warn
from epochless.cache.identity import Edit, Identity
from epochless.cache.shelf import Shelf
from epochless.cache.stats import CacheStats
from epochless.cache.storage import Storage, open_segment
from epochless.store.memory import MOST_DENSE
from epochless.watch.walk import Excluded, name_to_exclude

_FORMAT = 1  # of encoded values; part of the identity, so that a release never reads a form it does not know
_CHEAP_LOOK = 0.002  # seconds
_LOOK_SHARE = 0.05  # of the time, at most, for looks that nobody asked for


@dataclass(frozen=True)
class Options:
    storage: Storage
    ignore: Excluded
    version: Any
    encoded: bool
    with_index: bool


class Keeper:
    def __init__(self, source: Any, options: Options, past: tuple[int, int] = (0, 0)) -> None:
        self.options = options
        self.identity = Identity(source, options.ignore)
        self.in_worker = get_worker_info() is not None  # a worker owns only a cache that it made itself
        self.past = past  # the hits and misses of earlier shelves
        self._reads_at_pass_start = 0
        self._edited_last_pass = self._edited_this_pass = False
        self._warned: set[str] = set()

    def open(self, source: Any) -> Shelf:
        options, storage = self.options, self.options.storage
        length = len(source) if isinstance(source, Sized) else 0
        dense = length if length <= MOST_DENSE else 0
        identity = (
            self.identity.digest((_FORMAT, options.version, options.encoded, length)) if storage.portable else b""
        )
        return Shelf(open_segment("cached", storage.name, identity), dense, storage, identity, type(source).__name__)

    def can_afford_a_look(self) -> bool:
        seconds = self.identity.seconds
        return seconds < _CHEAP_LOOK or seconds < _LOOK_SHARE * (time.monotonic() - self.identity.looked_at)

    def count_pass(self, shelf: Shelf, new_pass: bool) -> None:
        stats = self.stats(shelf)
        reads = stats.hits + stats.misses - self._reads_at_pass_start
        if reads > 0 and (new_pass or reads >= shelf.store.dense):
            self._reads_at_pass_start += reads
            self._edited_last_pass, self._edited_this_pass = self._edited_this_pass, False

    def give_up(self, shelf: Shelf, edits: list[Edit]) -> CacheStats:
        """Leave a shelf, and return its last figures."""
        lost = shelf.stats()
        self.past = self.past[0] + lost.hits, self.past[1] + lost.misses
        self._edited_this_pass |= bool(edits) and lost.hits + lost.misses > 0
        shelf.leave()
        return lost

    @property
    def restless(self) -> bool:
        """Edited in two passes running: entries would be thrown away before their first use."""
        return self._edited_last_pass and self._edited_this_pass

    def warn_of(self, edits: list[Edit], label: str, lost: CacheStats) -> None:
        names = list(dict.fromkeys(name_to_exclude(edit.path) or "dataset" for edit in edits))
        if (lost.entries or lost.misses) and not self._warned.issuperset(names):
            self._warned.update(names)
            warn(
                f"{label}.{', '.join(names[:5])} changed, so its cache starts again empty, and stops filling while "
                "that happens in every pass. To keep the cache through such edits, look labels up in after= with "
                f'with_index=True and ignore=["{names[0]}"], or @memoize the costly part. ignore= alone is only for '
                "attributes that do not affect the cached sample."
            )

    def stats(self, shelf: Shelf | None) -> CacheStats:
        now = CacheStats(0, 0, 0, 0) if shelf is None else shelf.stats()
        return CacheStats(self.past[0] + now.hits, self.past[1] + now.misses, now.entries, now.bytes)
