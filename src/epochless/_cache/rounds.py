"""Reading keys one after another, where some are misses or checks. Each load runs once, and in its turn.

A *round* claims the keys that are left, and goes on until it comes to one that somebody else is loading. It publishes
and releases its claims before it waits for that one, so no two readers wait for each other. A dataset's tail runs
inside a round, and may read a cached dataset, as mixup does. Such a read waits for no one.
"""

import collections
import contextvars
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from epochless._cache import checks
from epochless._cache.checks import Checks
from epochless._cache.entries import Entries, Entry
from epochless._cache.far_tiers import FarTiers
from epochless._cache.origin import Differs, Loaded, Origin
from epochless._calls import observation
from epochless._files import recording, stamps
from epochless._plan.reasons import IN_ORDER, Reason, Refusal
from epochless._store.backoff import WarnOnce
from epochless._store.shm.cache_store import Claim, Key, MemoryStore
from epochless._store.shm.segment import CHECKS, HITS, LATEST_REASON, MISSES, NOT_STORED, OUTDATINGS, PLAIN, REFUSED
from epochless._system.posix import Buffer

PATIENCE = 120.0  # seconds without progress after which a waiter loads the key too
_LONGEST_NAP = 0.02
_PUBLISH_EVERY = 0.05  # seconds: slow loads are published one by one, since others may be waiting
_TRIES = 3  # to read an entry between two invalidations
_PROVE_NOTHING = Reason.FAILED, Reason.FULL, Reason.CHANGED  # as the verdict on a check

_LASTING = {
    Reason.RANDOM: "every load has drawn random numbers",
    Reason.UNSTORABLE: "no copy would behave as its values do",
    Reason.NO_GAIN: "its loads only map a file",
}

_reading = contextvars.ContextVar[tuple[MemoryStore, ...]]("reading", default=())  # the stores with a round here

Item = Buffer | Loaded  # a hit's value, or a load


class Tiered(Protocol):
    """What a round needs of the cache."""

    store: MemoryStore
    entries: Entries
    checks: Checks
    far: FarTiers | None
    label: str
    warn_once: WarnOnce
    ahead: set[Key]

    def differed(self, what: str, invalidations: int) -> None: ...
    def give_up(self, refusal: Refusal) -> None: ...
    def note_full(self, origin: Origin) -> None: ...
    def trusts(self, outdatings: int) -> None: ...


def read_in_turn(
    cache: Tiered, keys: Sequence[Key], origin: Origin, take: Callable[[Key, Item], Any], must_check: bool = False
) -> None:
    """Gives each key's item to `take`, before the next is loaded."""
    done, nap, since, stalls = 0, 0.0001, time.monotonic(), 0
    if cache.store.segment.lock_held_here:  # a signal handler must not write under another operation
        for key in keys:
            take(key, origin.load(key, ()))
        return
    outer = _reading.get()
    may_wait = not (outer and origin.is_a_dataset and (cache.store in outer or observation.current() is None))
    while done < len(keys):
        is_patient = may_wait and time.monotonic() - since < PATIENCE
        if may_wait and not is_patient:
            cache.warn_once(
                "stuck",
                f"Another process or thread has been loading a value from {cache.label} for {PATIENCE:.0f} s "
                "and may be stuck. Loading it here too.",
            )
        rest, start = keys[done : done + 1 if stalls else None], done
        turn = Round(cache, origin, is_patient, must_check)
        try:
            _reading.set((*outer, cache.store))
            turn.open(rest)
            for at, key in enumerate(rest):
                if (item := turn.item(key, rest, at, stalls >= _TRIES)) is None:
                    break
                take(key, item)
                done += 1
        finally:
            _reading.set(outer)
            turn.close()
        if done > start:
            nap, since, stalls = 0.0001, time.monotonic() if is_patient else since, 0
        else:
            stalls += 1
            time.sleep(nap := min(nap * 1.5, _LONGEST_NAP))


def load_ahead(cache: Tiered, keys: Sequence[Key], origin: Origin) -> None:
    """Those that no tier has and nobody else is loading. It waits for no one."""
    turn = Round(cache, origin, True, False)
    try:
        turn.open(keys)
        wanted = turn.load_all()
    finally:
        turn.close()
    cache.ahead.update(key for key, cell in zip(wanted, cache.store.find(wanted)[1], strict=True) if cell > 0)


class Round:
    """Call `close` in a `finally`."""

    def __init__(self, cache: Tiered, origin: Origin, is_patient: bool, must_check: bool) -> None:
        self._cache, self._store, self._far, self._origin = cache, cache.store, cache.far, origin
        self._is_patient, self._must_check, self._claim = is_patient, must_check, Claim()
        self._at_hand: dict[Key, Entry] = {}  # from the farther tiers, or loaded in this round
        self._names: dict[Key, bytes] = {}  # there
        self._wanted: dict[Key, None] = {}  # claimed, and not loaded yet
        self._awaited: set[Key] = set()
        self._ready: list[tuple[Key, Entry]] = []
        self._published = time.monotonic()
        self._counts, self._outdatings = collections.Counter[int](), self._store.counter(OUTDATINGS)

    def open(self, keys: Sequence[Key]) -> None:
        store, claim, keys = self._store, self._claim, list(dict.fromkeys(keys))
        if store.has_files:
            cells = {key: cell for key, cell in zip(keys, store.find(keys)[1], strict=True) if cell > 0}
            rows = zip(cells.items(), store.values(list(cells.values())), strict=True)
            if outdated := dict(pair for pair, row in rows if not self._cache.entries.is_current(row)):
                store.drop(outdated)
        will_be_kept = self._far is not None or (store.admitting and not store.full)
        store.claim(claim, keys, self._is_patient and will_be_kept)
        self._awaited = set(claim.awaited)
        if self._far is not None and claim.mine:
            found, busy, self._names = self._far.fetch(claim.mine, self._origin)
            self._at_hand = {key: Entry(value, files, checks.FAR) for key, (value, files) in found.items()}
            self._awaited.update(busy if self._is_patient else ())
        self._wanted = dict.fromkeys(key for key in claim.mine if key not in self._at_hand and key not in self._awaited)
        self._admit(list(self._at_hand.items()))

    def item(self, key: Key, keys: Sequence[Key], at: int, is_stalled: bool) -> Item | None:
        """None if the round must end here."""
        store, claim = self._store, self._claim
        if key in self._awaited or (at and store.invalidations != claim.invalidations):
            return None
        entry = self._at_hand.get(key)
        if entry is None and key in claim.found:
            row = bytes(store.values([claim.found[key]])[0])
            try:
                entry = self._cache.entries.entry_in(row) if store.confirm(claim.generation, 0) else None
            except (ValueError, EOFError):  # its link has just been cleared
                entry = None
            if entry is None and not is_stalled:
                return None
        if entry is None:
            return self._load(key)
        if (outer := recording.current()) is not None:
            outer.add_all(entry.files)
        if key in self._cache.ahead:
            self._cache.ahead.discard(key)
            return entry.value
        if self._is_to_be_checked(key, entry) and (fresh := self._check(key, entry, keys[at + 1 :])) is not None:
            return fresh
        self._counts[HITS] += 1
        self._cache.trusts(self._outdatings)
        return entry.value

    def load_all(self) -> list[Key]:
        wanted = list(self._wanted)
        for key in wanted:
            if self._origin.has_loaded(key) or key == wanted[0]:
                self._load(key)
        return wanted

    def close(self) -> None:
        try:
            self._publish()
        finally:
            try:
                if self._far is not None:
                    self._far.abandon(self._names.values())
            finally:
                self._store.release(self._claim)
                self._store.count(self._counts)

    def _load(self, key: Key) -> Loaded:
        self._wanted.pop(key, None)
        loaded = self._origin.load(key, self._wanted.keys())  # type: ignore[arg-type]
        if loaded.data is not None:
            maker = checks.maker_here() + checks.ASKED * loaded.asked_which_process
            entry = self._at_hand[key] = Entry(loaded.data, loaded.files, maker)
            self._ready.append((key, entry))
        if loaded.data is not None or loaded.refusal is not None:
            self._note_a_miss(loaded)
        if time.monotonic() - self._published > _PUBLISH_EVERY:
            self._publish()
        return loaded

    def _note_a_miss(self, loaded: Loaded) -> None:
        self._counts[HITS if loaded.was_served else MISSES] += 1
        if (refusal := loaded.refusal) is not None:
            self._counts[counter_of(refusal.reason)] += not loaded.is_held_by_file
            if refusal.reason in _LASTING:
                self._counts[REFUSED] += 1
                self._store.segment.words[LATEST_REASON] = IN_ORDER.index(refusal.reason)
            if refusal.is_for_all:
                self._cache.give_up(refusal)
            if refusal.reason is Reason.FULL and self._store.full:
                self._cache.note_full(self._origin)
            elif not loaded.is_held_by_file:
                self._origin.refused(refusal)

    def _is_to_be_checked(self, key: Key, entry: Entry) -> bool:
        schedule, origin = self._cache.checks, self._origin
        if not origin.is_checked:
            return False
        return (
            self._must_check
            or schedule.is_due()
            or bool(schedule.wanted_makers() >> entry.maker & 1)
            or origin.has_loaded(key)
        )

    def _check(self, key: Key, entry: Entry, later: Sequence[Key]) -> Loaded | None:
        """What it has loaded, which is delivered whether or not it is equal."""
        cache, origin, fresh = self._cache, self._origin, None
        is_there = all(os.path.exists(stamp.path) for stamp in entry.files.own if stamp.use == stamps.READ)
        origin.prepare()
        started = cache.checks.start()
        try:
            fresh = origin.check(key, later, entry.value) if is_there else None
        except Differs as differs:
            cache.differed(f"loading it now raises {differs.__cause__!r}", self._claim.invalidations)
            raise differs.__cause__ or differs from None
        self._counts[CHECKS] += fresh is not None
        if fresh is None or (
            fresh.refusal is not None and fresh.refusal.reason in _PROVE_NOTHING and not fresh.refusal.is_for_all
        ):
            what = None
        elif fresh.data is None:
            what = "it may no longer be stored"
        else:
            what = None if fresh.data == entry.value else origin.difference(key, entry.value, fresh.data)
        if what is None:
            cache.checks.passed(started, entry.maker, self._claim.invalidations)
            self._counts[HITS] += fresh is not None
        elif fresh is not None:
            fresh.was_served = False
            self._note_a_miss(fresh)
            cache.differed(what, self._claim.invalidations)
        return fresh

    def _publish(self) -> None:
        ready, self._ready, self._published = self._ready, [], time.monotonic()
        store = self._store
        if self._far is not None and store.invalidations == self._claim.invalidations and not store.paused:
            named = [(self._names[key], bytes(entry.value), entry.files) for key, entry in ready if key in self._names]
            self._far.save(named, self._origin.records_files)
            if named and store.invalidations != self._claim.invalidations:  # which may have come just before that
                self._far.forget_names([name for name, _, _ in named])
        refused = self._admit(ready)
        self._counts[counter_of(Reason.CHANGED if store.paused else Reason.FULL)] += refused * (
            (store.paused or self._far is None) and not store.counter(PLAIN)
        )

    def _admit(self, entries: list[tuple[Key, Entry]]) -> int:
        """How many have found no room."""
        store = self._store
        if not entries or not store.admitting:
            return len(entries)
        rows = [(key, row) for key, entry in entries if (row := self._cache.entries.row_of(entry)) is not None]
        makers = sum({1 << entry.maker for _, entry in entries})
        if refused := len(entries) - (store.publish(self._claim, rows, makers) if rows else 0):
            self._cache.note_full(self._origin)
        return refused


def usual_refusal(store: MemoryStore) -> Refusal:
    reason = IN_ORDER[store.counter(LATEST_REASON)]
    return Refusal(reason, _LASTING[reason], True)


def counter_of(reason: Reason) -> int:
    return NOT_STORED + IN_ORDER.index(reason)
