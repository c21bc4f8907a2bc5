"""One identity's entries, across the tiers: memory, then disk and the server, then the source."""

import contextlib
import errno
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from epochless import _codec as codec
from epochless._cache import diagnostics, rounds
from epochless._cache.checks import Checks
from epochless._cache.entries import Entries
from epochless._cache.far_tiers import Earlier, FarTiers
from epochless._cache.options import Storage
from epochless._cache.origin import Loaded, Origin
from epochless._cache.rounds import Item, counter_of
from epochless._cache.stats import CacheStats
from epochless._codec.batch import columns
from epochless._codec.batch.rows import Rows, ScatteredRows, WindowRows
from epochless._files import recording
from epochless._files.shared import SharedFiles
from epochless._plan.reasons import IN_ORDER, Reason, Refusal
from epochless._store.backoff import WarnOnce
from epochless._store.shm.cache_store import Key, MemoryStore, Offsets
from epochless._store.shm.segment import (
    BY_FILE,
    BYTES,
    CHECKS,
    DERIVED,
    ENTRIES,
    HITS,
    IN_USE,
    IS_OFF,
    MISSES,
    OUTDATINGS,
    PLAIN,
    Segment,
)
from epochless._system import ulimits
from epochless._system.signals import ignoring_failure, pass_on_interruption
from epochless._system.warnings import warn
from epochless._watch import tracker

SampleChunks = Iterator[list[Any]]  # values, a few at a time

_LARGE = 2**16  # bytes from which values are decoded a few at a time, just before their use
_CHUNK = 2**21  # bytes of those that are decoded together
_TRIES = 3  # to read between two invalidations


@dataclass(frozen=True, slots=True)
class Finished:
    """Among values, a sample that needs nothing more."""

    sample: Any


@dataclass(frozen=True, slots=True)
class Gathered:
    """A batch that was built without making its samples."""

    batch: Any
    warm: bool  # all of it came from memory


Values = list[Any] | SampleChunks | Gathered


class Gather(Protocol):
    """Makes a batch of encoded samples, or None. It copies what it needs, and may be called on torn ones."""

    @property
    def takes_large(self) -> bool: ...
    def __call__(self, rows: Rows) -> Any: ...


class TieredCache:
    """The one read path: finds values in the nearest tier that has them, and loads each missing one once."""

    _refusal: Refusal | None = None  # which is for good

    def __init__(
        self, segment: Segment, dense: int, storage: Storage, identity: bytes, label: str, shared: Segment | None = None
    ) -> None:
        """`shared` lists the files behind stores that the source shares with other processes."""
        self.segment, self.storage, self.identity, self.label = segment, storage, identity, label
        self.store = MemoryStore(segment, dense, storage.budget)
        self.warn_once: WarnOnce = _Warner(segment)
        self.entries, self.checks = Entries(self.store, storage.watches_files), Checks(segment, dense)
        self.far = FarTiers(storage, identity, storage.name or label, self.warn_once) if storage.tiers else None
        self.shared_files = None if shared is None else SharedFiles(shared)
        self.ahead: set[Key] = set()  # loaded here for a read that has yet to come, and is then no hit
        self.files: Any = None  # a dataset's `decoded.FileStore`
        self._may_skip_stamps = False
        segment.users.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        earlier, shared = self.far and self.far.earlier, self.shared_files and self.shared_files.segment
        given = self.segment, self.store.dense, self.storage, self.identity, self.label
        return attach_cache, (*given, earlier, shared, self.files)

    def begin(self, epoch: Hashable | None, reads: int, is_scanned: bool = False) -> bool:
        """Before each read. True at the start of an epoch. `is_scanned`: the owner has scanned for this one."""
        if not self.segment.joined:
            self.segment.join()
        is_new = self.checks.follow(epoch, reads)
        if is_new or epoch is None:
            self._may_skip_stamps = is_scanned
            self.entries.begin_epoch()
        if is_new and self.far is not None:
            self.far.begin_epoch()
        return is_new

    def read(self, keys: Sequence[Key] | Offsets, origin: Origin, gather: Gather | None = None) -> Values:
        """The keys' values, in chunks if there are several large ones. With `gather`, what that makes of them instead,
        if it can."""
        return self._read(keys, origin, gather, origin.is_checked, len(keys))

    def _read(self, keys: Any, origin: Origin, gather: Gather | None, may_check: bool, hits: int) -> Values:
        for _ in range(0 if self.segment.lock_held_here or recording.current() else _TRIES):
            outdatings = self.store.counter(OUTDATINGS)
            generation, cells = self.store.find(keys)
            if (rows := self._rows(keys, cells)) is None or (may_check and self._wants_checks(rows)):
                break
            if may_check and self.checks.is_due():
                return self._around_a_check(_listed(keys), origin, gather)
            if not (gather and gather.takes_large) and len(keys) > 1 and len(rows.first()) >= _LARGE:
                return self._in_chunks(_listed(keys), rows.each(), generation, outdatings, origin)
            try:
                result = _build(rows, gather)
            except Exception as error:  # an invalidation may have zeroed an entry, or reading it alone tells why
                pass_on_interruption(error)
                break
            if self.store.confirm(generation, hits):
                self.trusts(outdatings)
                return result
        return self._in_turn(_listed(keys), origin, gather)

    def _rows(self, keys: Any, cells: Any) -> Rows | None:
        """None unless memory has them all, and none of their files has changed."""
        store = self.store
        is_an_array = isinstance(cells, np.ndarray)
        if (cells[cells.argmin()] if is_an_array else min(cells)) <= 0:
            return None
        if self.ahead and not self.ahead.isdisjoint(_listed(keys)):
            return None
        if is_an_array and (window := store.window()) is not None:
            rows: Rows = WindowRows(window, cells)
        else:
            rows = ScatteredRows(store.values(_listed(cells)))
        if store.unmapped:
            self.warn_once(
                "unmapped",
                f"The cache of {self.label} is too large to be mapped ({ulimits.cause_of(errno.ENOMEM)}), "
                "so reading it is slower. Raise that limit: it counts addresses, not memory.",
            )
        if not store.has_files or (self._may_skip_stamps and store.is_vouched_for(cells)):
            return rows
        return rows if all(map(self.entries.is_current, rows.each())) else None

    def _wants_checks(self, rows: Rows) -> bool:
        """Whether more than one may be due, so that they are best read one by one."""
        makers = self.checks.wanted_makers()
        return self.checks.wants_several() or bool(makers and any(makers >> row[-1] & 1 for row in rows.each() if row))

    def _around_a_check(self, keys: list[Key], origin: Origin, gather: Gather | None) -> Values:
        """Where nothing follows the cache, a hit does nothing, so the check may come first and from any place."""
        is_free = origin.has_no_tail
        at = self.checks.place(len(keys)) if is_free or (self.checks.is_trusting and gather is None) else 0
        if origin.checks_batches:
            return self._in_turn(keys, origin, gather, must_check=True)

        def part(some: list[Key], may_check: bool) -> SampleChunks:
            found: Any = self._read(some, origin, None, may_check, len(some)) if some else ()
            return iter([found] if isinstance(found, list) else found)

        def chunks(checked: list[Any] | None) -> SampleChunks:
            yield from part(keys[:at], False)
            yield checked or self._alone(keys[at], origin, must_check=True)
            yield from part(keys[at + 1 :], True)

        if origin.deliver is not None or not (is_free or at == 0):
            return chunks(None)
        before = self.store.invalidations
        checked = self._alone(keys[at], origin, must_check=True)
        if gather is not None and self.store.invalidations == before and (rows := self._gathered(keys, gather)):
            return rows
        return chunks(checked)

    def _gathered(self, keys: list[Key], gather: Gather) -> Gathered | None:
        """Of keys of which one has been counted already."""
        array = np.array(keys) if type(keys[0]) is int and self.store.dense and set(map(type, keys)) == {int} else keys
        outdatings = self.store.counter(OUTDATINGS)
        generation, cells = self.store.find(array)
        with ignoring_failure():
            if (rows := self._rows(keys, cells)) is not None and (gather.takes_large or len(rows.first()) < _LARGE):
                batch = gather(rows)
                if batch is not None and self.store.confirm(generation, len(keys) - 1):
                    self.trusts(outdatings)
                    return Gathered(batch, warm=True)
        return None

    def _in_chunks(
        self, keys: list[Key], rows: Sequence[Any], generation: int, outdatings: int, origin: Origin
    ) -> SampleChunks:
        def decoded(start: int, end: int) -> list[Any]:
            with ignoring_failure():  # reading them alone tells what is wrong
                values = list(map(codec.decode, rows[start:end]))
                if self.store.confirm(generation, len(values)):
                    self.trusts(outdatings)
                    return values
            return [value for key in keys[start:end] for value in self._alone(key, origin)]

        length = -(-_CHUNK // max(_LARGE, len(rows[0])))
        for start in range(0, len(keys), length):
            yield decoded(start, start + length)

    def _alone(self, key: Key, origin: Origin, must_check: bool = False) -> list[Any]:
        values: Any = self._in_turn([key], origin, None, must_check)
        return values  # type: ignore[no-any-return]

    def _in_turn(self, keys: list[Key], origin: Origin, gather: Gather | None, must_check: bool = False) -> Values:
        items: list[Any] = []

        def take(key: Key, item: Item) -> None:
            deliver = origin.deliver
            items.append(item if deliver is None else Finished(deliver(key, self._value_of(key, item, origin))))

        try:
            with origin.loading():
                rounds.read_in_turn(self, keys, origin, take, must_check)
        except Exception:
            for key, item in zip(keys, items, strict=False) if origin.deliver is None else ():
                origin.unfinished(key, self._value_of(key, item, origin))
            raise
        if origin.deliver is not None:
            return items
        rows: list[Any] = [item.data if isinstance(item, Loaded) else item for item in items]
        is_large = len(keys) > 1 and rows[0] is not None and len(rows[0]) >= _LARGE
        if not any(row is None for row in rows) and (not is_large or (gather and gather.takes_large)):
            with ignoring_failure():
                return _build(ScatteredRows(rows), gather)
        length = -(-_CHUNK // len(rows[0])) if is_large else len(keys)
        pairs = list(zip(keys, items, strict=True))
        parts = (pairs[start : start + length] for start in range(0, len(keys), length))
        chunks = ([self._value_of(key, item, origin) for key, item in part] for part in parts)
        return chunks if is_large else next(chunks)

    def _value_of(self, key: Key, item: Item, origin: Origin) -> Any:
        """A copy, wherever there is an entry."""
        data = (None if item.is_finished else item.data) if isinstance(item, Loaded) else item
        try:
            if data is not None:
                return codec.decode(data)
        except Exception as error:
            pass_on_interruption(error)
            self.warn_once(
                "undecodable",
                f"A value from {self.label} cannot be read back from the cache, so it is loaded every time: "
                f"{type(error).__name__}: {error}",
            )
        if not isinstance(item, Loaded):
            self.store.count({HITS: -1, MISSES: 1, counter_of(Reason.UNSTORABLE): 1})
            item = origin.load(key, ())
        return Finished(item.value) if item.is_finished else item.value

    def may_load_ahead(self, keys: Sequence[Key] | Offsets) -> bool:
        """Whether one of them is missing from memory, which has room."""
        return self.store.admitting and not self.store.full and min(self.store.find(keys)[1], default=1) <= 0

    def is_on_disk_only(self, keys: Sequence[Key] | Offsets) -> bool:
        """Whether memory lacks one of them, while others have been found somewhere."""
        return self.store.counter(HITS) > 0 and min(self.store.find(keys)[1], default=1) <= 0

    def trusts(self, outdatings: int) -> None:
        """The batch in hand holds an entry that was not checked, so it is made again if the entries turn out wrong.
        `outdatings` were counted before the entry was found."""
        if (basis := tracker.current.basis) is not None:
            basis.setdefault(self.segment.name, outdatings)

    def differed(self, what: str, invalidations: int) -> None:
        """A check has found an entry that the source would no longer give."""
        if self.refusal is not None or (count := self.store.note_a_difference(invalidations)) is None:
            return
        try:
            if count > 1:
                self.give_up(Refusal(Reason.CHANGED, f"its samples keep changing ({what})", True))
            else:
                self.invalidate(None)
        except OSError:  # so they would be read again
            self.give_up(Refusal(Reason.CHANGED, f"its samples have changed ({what})", True))
        self.store.settle()
        self.warn_once("differed", diagnostics.differed(self.label, what))

    def give_up(self, refusal: Refusal) -> None:
        """Drop the cut in all processes, with entries that may be wrong."""
        if self.store.stop_caching(1 + IN_ORDER.index(refusal.reason), refusal.detail, True):
            with contextlib.suppress(OSError):  # the next run's first check finds the same
                self.invalidate(None)

    def step_down(self, refusal: Refusal) -> None:
        """Drop a cut that is right, and of no use."""
        if self.store.stop_caching(1 + IN_ORDER.index(refusal.reason), refusal.detail, False):
            self.store.clear()

    @property
    def file_segment(self) -> Segment | None:
        """That of the decoded files, if it holds any for this cache."""
        return self.files.segment if self.files is not None and self.store.counter(BY_FILE) & IN_USE else None

    @property
    def serves_others(self) -> bool:
        """Whether another source reads these entries: that of another run, or a copy of this one."""
        return self.storage.portable or len(self.segment.users) > 1

    @property
    def serves_files(self) -> bool:
        return self.store.counter(BY_FILE) & (IN_USE | IS_OFF) == IN_USE

    @property
    def holds_only_files(self) -> bool:
        return self.serves_files and not self.store.counter(ENTRIES)

    def forget_files(self) -> None:
        if (segment := self.file_segment) is not None:
            MemoryStore(segment, 0, self.storage.budget).clear()

    @property
    def refusal(self) -> Refusal | None:
        """Why it has dropped to the plain level."""
        if self._refusal is None and (number := self.store.counter(PLAIN)):
            self._refusal = Refusal(IN_ORDER[number - 1], self.segment.remark, True)
        return self._refusal

    def note_full(self, origin: Origin) -> None:
        if self.segment.has_flag("warned full"):
            return
        (_, _, entries, size), count, advice = self.store.counters(), self.store.dense, ""
        held = f"{entries:,} of {count:,} samples ({entries / count:.0%})" if count else f"{entries:,} entries"
        with ignoring_failure():
            advice = origin.how_to_shrink(self.store.any_value())
        total = size * count // entries if count and entries else None
        self.warn_once(
            "full", diagnostics.full(self.label, held, size, total, self.store.refusal(), bool(self.far), advice)
        )

    def invalidate(self, keys: Sequence[Key] | None, origin: Origin | None = None) -> None:
        """Memory first, which stops loads under way from being saved, and again last, since a reader
        may have refilled it from the disk in between."""
        forget = self.store.clear if keys is None else lambda: self.store.discard(keys)
        forget()
        if self.far is not None:
            self.far.forget(keys, origin)
            forget()

    def stats(self) -> CacheStats:
        counts = {reason.value: count for reason in Reason if (count := self.store.counter(counter_of(reason)))}
        hits, misses, entries, size = self.store.counters()
        size += self.store.counter(DERIVED)
        if (files := self.file_segment) is not None:
            entries, size = entries + files.words[ENTRIES], size + files.words[BYTES]
        return CacheStats(hits, misses, entries, size, self.store.counter(CHECKS)).with_reasons(counts)

    def leave(self) -> None:
        self.segment.users.discard(self)
        if not self.segment.users:
            self.store.leave(self.storage.name is not None)


@dataclass(frozen=True)
class _Warner:
    """Warns once per cause, over all processes."""

    segment: Segment

    def __call__(self, cause: str, message: str) -> None:
        if self.segment.set_flag("warned " + cause):
            warn(message)


def attach_cache(
    segment: Segment | None,
    dense: int,
    storage: Storage,
    identity: bytes,
    label: str,
    earlier: Sequence[Earlier] | None = None,
    shared: Segment | None = None,
    files: Any = None,
) -> TieredCache | None:
    """What a pickle calls. None if no process holds the entries any more."""
    if segment is None:
        return None
    try:
        tiered = TieredCache(segment, dense, storage, identity, label, shared)
    except OSError as error:
        warn(f"A worker cannot open the cache of {label} ({ulimits.cause_of(error.errno)}), so it loads samples again.")
        return None
    tiered.files = files
    if tiered.far is not None:
        tiered.far.earlier = list(earlier or ())
    return tiered


def _listed(keys: Any) -> list[Any]:
    return keys.tolist() if isinstance(keys, np.ndarray) else list(keys)


def _build(rows: Rows, gather: Gather | None) -> list[Any] | Gathered:
    if gather is not None and (batch := gather(rows)) is not None:
        return Gathered(batch, warm=isinstance(rows, WindowRows))
    return columns.decode_all(rows)
