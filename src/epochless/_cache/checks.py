"""Which hits are *checked*: served as misses, and compared with their entries.

    each process's first hit of an epoch, and its first after an invalidation
    a few more in a store's first epoch with hits, and one entry of each process that has made any
    then as many as a share of the time allows, at places that rotate

This covers what no list can: a generator in a C library, an environment variable, a value from `worker_init_fn`.
"""

import collections
import os
import time
from collections.abc import Hashable

from torch.utils.data import get_worker_info

from epochless._store.shm.segment import (
    CHECKS,
    INVALIDATIONS,
    MAKERS,
    NEXT_CHECK,
    PASSED,
    QUICKEST_CHECK,
    VOUCHED,
    Segment,
)

# A maker is 0 in the trainer and below FAR in a worker. Numbers above ASKED made a sample that asked who made it.
FAR, ASKED = 30, 31

_SHARE = 0.01  # of the time; reading its batch in parts costs about as much again
_FIRST = 8  # checks of a new store
_SLOW = 0.25  # seconds from which the processes take turns, with twenty times as long between two checks
_COSTLY = 0.02  # likewise, for seconds of computing in the quickest check so far
_STRIDE = 2654435761  # a prime, so that it reaches every place of a batch


def maker_here() -> int:
    worker = get_worker_info()
    return 0 if worker is None else 1 + worker.id % (FAR - 1)


class Checks:
    """One process's schedule for one store. It draws from no generator."""

    def __init__(self, segment: Segment, length: int) -> None:
        self._segment, self._words, self._length = segment, segment.words, length
        self._epochs = collections.deque[Hashable](maxlen=8)  # several loaders may take turns
        self._pid, self._reads = 0, 0
        self._trusted: int | None = None  # the number of invalidations at its latest check of this epoch
        self._next, self._maker, self._computed = 0.0, 0, 0.0

    def follow(self, epoch: Hashable | None, reads: int) -> bool:
        """Before each read. True at the start of an epoch. Without a loader, that is after as many reads as samples."""
        is_new = self._pid != os.getpid() or (
            self._reads >= self._length > 0 if epoch is None else epoch not in self._epochs
        )
        if is_new:
            self._pid, self._reads, self._trusted, self._maker = os.getpid(), 0, None, maker_here()
            self._epochs.append(epoch)
        self._reads += reads
        return is_new

    @property
    def is_trusting(self) -> bool:
        return self._trusted == self._words[INVALIDATIONS]

    def is_due(self) -> bool:
        """Whoever made the entry."""
        words, now = self._words, time.monotonic()
        if words[NEXT_CHECK]:
            return now * 1e6 >= words[NEXT_CHECK] or not words[PASSED]
        return now >= self._next or not self.is_trusting or words[PASSED] < _FIRST

    def wanted_makers(self) -> int:
        """A bit for each of whose entries no other process has checked one."""
        return 0 if self._words[NEXT_CHECK] else self._words[MAKERS] & ~self._words[VOUCHED] & ~(1 << self._maker)

    def wants_several(self) -> bool:
        return self._words[PASSED] < _FIRST - 1 and not self._words[NEXT_CHECK]

    def place(self, count: int) -> int:
        return self._words[CHECKS] * _STRIDE % count

    def start(self) -> float:
        """Others do not start a slow one meanwhile."""
        if self._words[NEXT_CHECK]:
            self._words[NEXT_CHECK] = int((time.monotonic() + 20 * _SLOW) * 1e6)
        self._computed = time.thread_time()
        return time.monotonic()

    def passed(self, started: float, maker: int, invalidations: int) -> None:
        """`invalidations` are those at which the entry was read."""
        now, words, computed = time.monotonic(), self._words, 1 + int((time.thread_time() - self._computed) * 1e6)
        self._trusted, self._next = invalidations, now + (now - started) / _SHARE

        def note() -> None:
            if words[INVALIDATIONS] != invalidations:
                return
            words[PASSED] += 1
            words[VOUCHED] |= (maker != self._maker) << maker
            words[QUICKEST_CHECK] = min(words[QUICKEST_CHECK] or computed, computed)
            is_slow = now - started >= _SLOW or (words[PASSED] > 1 and words[QUICKEST_CHECK] >= _COSTLY * 1e6)
            words[NEXT_CHECK] = int((now + 20 * (now - started)) * 1e6) if is_slow else 0

        self._segment.with_lock(note)
