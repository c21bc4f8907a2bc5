"""One cache's level *calls*: which samples run under the hook, which are explored, and whether all that pays.

What one process learns, the others read in the cache's segment: the routes among its flags, and the words below.
"""

import time
import types

from epochless._cache import borrowed, diagnostics
from epochless._cache.decoded import DecodedFiles, FileStore
from epochless._cache.scope import Keeps, Scope
from epochless._cache.tiered import TieredCache
from epochless._calls import routes
from epochless._libraries.decoding import Recipe, Source
from epochless._store.shm.cache_store import MemoryStore
from epochless._store.shm.segment import (
    BY_FILE,
    CALLS_BALANCE,
    CALLS_SAMPLES,
    EXPLORED,
    HITS,
    IN_HEADS,
    IN_TAILS,
    IN_USE,
    IS_OFF,
    MISSES,
    PASSES,
    ROUTES,
    USED,
)

_FIRST = 3  # heads, and other samples, that are explored
_SHARE = 0.002  # of the time for later ones, which find a rare route
_LEAST_PAUSE = 0.5  # seconds
_MOST_ROUTES, _MOST_GUESSES = 200, 64
_JUDGED = 256  # warm samples
_CALL, _SAMPLE = 1e-6, 1e-5  # seconds that the hook adds to each


class ByFile:
    """In one process."""

    def __init__(self, tiered: TieredCache, shared: FileStore) -> None:
        self._tiered, self.shared, self._words = tiered, shared, tiered.segment.words
        self.files = DecodedFiles(shared, tiered, _note_full)
        ours, theirs = self._words, self.files.store.segment.words  # no cycle must delay freeing the memory
        tiered.store.beside = lambda: theirs[USED] if ours[BY_FILE] & IN_USE else 0
        self.expects_a_refusal: bool | None = None  # as its latest load here had one
        self._routes: dict[types.CodeType, bool] = {}
        self._known_routes, self._guesses = 0, set[types.CodeType]()
        self._next = dict.fromkeys((True, False), time.monotonic() + _LEAST_PAUSE)  # by whether it is a head
        self._balance, self._samples, self._flushed = 0.0, 0, 0.0

    @classmethod
    def of(cls, tiered: TieredCache) -> "ByFile | None":
        """None where this process cannot reach the decoded files."""
        return None if tiered.files is None or tiered.files.segment is None else cls(tiered, tiered.files)

    @property
    def is_on(self) -> bool:
        return not self._words[BY_FILE] & IS_OFF

    @property
    def is_in_use(self) -> bool:
        return bool(self._words[BY_FILE] & IN_USE)

    @property
    def reaches_a_reader(self) -> bool:
        return bool(self._words[BY_FILE] & (IN_HEADS | IN_TAILS))

    def wants(self, whole: bool) -> bool:
        """Whether whole samples, or what follows a cut, are to be read in a scope."""
        bits = self._words[BY_FILE]
        return not bits & IS_OFF and bool(bits & (IN_TAILS | IN_HEADS * whole) or self._explores(False))

    def scope(self, guesses: bool = False) -> Scope:
        """For those."""
        is_new = self._words[EXPLORED] < _FIRST
        return Scope(self, Keeps.ALL, False, self._explores(False), guesses or is_new)

    def head(self, is_a_check: bool) -> Scope | None:
        """For a miss or a check. The head of a check really decodes."""
        explores = self._explores(True) and not is_a_check
        if not self.is_on or not (
            explores or (self._words[BY_FILE] & IN_TAILS if is_a_check else self.reaches_a_reader)
        ):
            return None
        if is_a_check:
            return Scope(self, Keeps.AWAY, True, False, False)
        if self.expects_a_refusal or self._tiered.store.paused:
            keeps = Keeps.ALL
        else:
            waits = self.expects_a_refusal is None or self.files.past_memory is not None
            keeps = Keeps.UNTIL_THE_VERDICT if waits else Keeps.NOTHING
        return Scope(self, keeps, True, explores, self._words[EXPLORED + 1] < _FIRST)

    def _explores(self, is_a_head: bool) -> bool:
        return self._words[EXPLORED + is_a_head] < _FIRST or time.monotonic() >= self._next[is_a_head]

    # For a scope

    def is_on_a_route(self, code: types.CodeType) -> bool:
        if self._words[ROUTES] != self._known_routes:
            self._routes, self._known_routes = {}, self._words[ROUTES]
        if (found := self._routes.get(code)) is None:
            found = self._routes[code] = self._tiered.segment.has_flag(routes.name_of(code))
        return found

    def may_guess(self, code: types.CodeType) -> bool:
        if len(self._guesses) < _MOST_GUESSES:
            self._guesses.add(code)
        return code in self._guesses

    def add_route(self, route: list[types.CodeType], decodes: bool, is_a_head: bool) -> None:
        for code in route:
            if not self.is_on_a_route(code) and self._words[ROUTES] < _MOST_ROUTES:
                self._tiered.store.count({ROUTES: self._tiered.segment.set_flag(routes.name_of(code))})
        self._set((IN_HEADS if is_a_head else IN_TAILS) * decodes)

    def borrowed(self, key: bytes, source: Source, recipe: Recipe) -> bytes | None:
        return None if self.files.past_memory is None else borrowed.row(self.files, key, source, recipe)

    def finish(self, scope: Scope) -> None:
        now, was_a_head = time.perf_counter(), scope.began_as_a_head
        if scope.explores:
            self._next[was_a_head] = time.monotonic() + max(_LEAST_PAUSE, (now - scope.started) / _SHARE)
            self._tiered.store.count({EXPLORED + was_a_head: scope.was_explored})
        if scope.stored or scope.is_in_use:
            self._set(IN_USE)
        if not (scope.explores or scope.is_guessing or was_a_head):
            self._samples += 1
            self._balance += scope.saved - scope.spent - scope.calls * _CALL - _SAMPLE
        if self._samples and now - self._flushed > 0.01:
            self._flush(now)

    def _flush(self, now: float) -> None:
        """The level is judged by samples from the second epoch on, and each time by the latest."""
        store, words = self._tiered.store, self._words
        if (
            words[HITS] + words[MISSES] > store.dense + _JUDGED
            if store.dense
            else words[PASSES] or words[HITS] > _JUDGED
        ):
            store.count({CALLS_BALANCE: int(self._balance * 1e9), CALLS_SAMPLES: self._samples})
        self._balance, self._samples, self._flushed = 0.0, 0, now
        if (samples := words[CALLS_SAMPLES]) >= _JUDGED:
            balance = words[CALLS_BALANCE]
            self._set(IS_OFF * (balance < 0))
            store.count({CALLS_SAMPLES: -samples, CALLS_BALANCE: -balance // 2})

    def _set(self, bits: int) -> None:
        def note() -> None:
            self._words[BY_FILE] |= bits

        if bits & ~self._words[BY_FILE]:
            self._tiered.segment.with_lock(note)


def _note_full(tiered: TieredCache, files: MemoryStore) -> None:
    if not tiered.segment.has_flag("warned full"):
        (_, _, count, held), reads, length = files.counters(), sum(tiered.store.counters()[:2]), tiered.store.dense
        total, what = held * length // reads if 0 < reads < length else None, f"{count:,} decoded files"
        tiered.warn_once(
            "full", diagnostics.full(tiered.label, what, held, total, files.refusal(), bool(tiered.far), "")
        )
