"""One identity's entries, across the tiers: memory, then disk and the server, then the source."""

import errno
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from epochless import _codec as codec
from epochless._cache.far_tiers import FarTiers, Loaded, Origin
from epochless._cache.options import Storage
from epochless._cache.stats import CacheStats
from epochless._codec.batch import columns
from epochless._codec.batch.rows import Rows, ScatteredRows, WindowRows
from epochless._compat.inherited import EarlierEntries
from epochless._store.shm.cache_store import Claim, Key, MemoryStore, Offsets
from epochless._store.shm.segment import Segment
from epochless._system import ulimits
from epochless._system.posix import Buffer
from epochless._system.signals import ignoring_failure, pass_on_interruption
from epochless._system.sizes import format_size
from epochless._system.warnings import warn

SampleChunks = Iterator[list[Any]]  # values, a few at a time

PATIENCE = 120.0  # seconds without progress after which a waiter loads the keys too
_LONGEST_NAP = 0.02
_PUBLISH_EVERY = 0.05  # seconds: slow loads are published one by one, since others may be waiting
_LARGE = 2**16  # bytes from which values are decoded a few at a time, just before their use
_CHUNK = 2**21  # bytes of those that are decoded together
_TRIES = 3  # to read between two invalidations


@dataclass(frozen=True, slots=True)
class Unstored:
    """A value that is served as it came, since it cannot or must not be stored."""

    value: Any


@dataclass(frozen=True, slots=True)
class Gathered:
    """A batch that was built without making its samples."""

    batch: Any
    warm: bool  # all of it came from memory


class Gather(Protocol):
    """Makes a batch of encoded samples, or None. It copies what it needs, and may be called on torn ones."""

    @property
    def takes_large(self) -> bool: ...
    def __call__(self, rows: Rows) -> Any: ...


class TieredCache:
    """The one read path: finds values in the nearest tier that has them, and loads each missing one once."""

    def __init__(
        self,
        segment: Segment,
        dense: int,
        storage: Storage,
        identity: bytes,
        label: str,
        checked: Segment | None = None,
    ) -> None:
        self.segment, self.storage, self.identity, self.label = segment, storage, identity, label
        self.store = MemoryStore(segment, dense, storage.budget)
        self.warn_once = _Warner(segment)
        options = storage.tiers
        self._tiers = FarTiers(options, identity, storage.name or label, self.warn_once, checked) if options else None
        self._ahead: set[Key] = set()  # loaded here for a read that has yet to come, and is then no hit
        segment.users.add(self)

    def inherit(self, earlier: EarlierEntries | None) -> None:
        """Also read what format 1 stored there."""
        if self._tiers is not None:
            self._tiers.inherit(earlier)

    def __reduce__(self) -> tuple[Any, ...]:
        tiers = self._tiers
        earlier = tuple(tiers.inherited.earlier) if tiers and tiers.inherited else None
        checked = tiers.checked.segment if tiers and tiers.checked else None
        return attach_cache, (self.segment, self.store.dense, self.storage, self.identity, self.label, earlier, checked)

    def read(
        self, keys: Sequence[Key] | Offsets, origin: Origin, gather: Gather | None = None
    ) -> list[Any] | SampleChunks | Gathered:
        """The keys' values, in chunks if there are several large ones. With `gather`, what that makes of them instead,
        if it can."""
        store = self.store
        if not self.segment.joined:
            self.segment.join()
        fresh: dict[Key, Buffer | Unstored] = {}
        loaded = self._take_ahead(keys) if self._ahead else 0
        for _ in range(0 if self.segment.lock_held_here else _TRIES):  # a signal handler must not write under another
            generation, cells = store.find(keys)
            if isinstance(cells, np.ndarray) and cells[cells.argmin()] > 0 and (window := store.window()) is not None:
                rows: Any = WindowRows(window, cells)
            else:
                if isinstance(keys, np.ndarray):
                    keys, cells = keys.tolist(), cells.tolist()
                found = {key: cell for key, cell in zip(keys, cells, strict=True) if cell > 0}
                if len(found) < len(keys):
                    missing = [key for key in dict.fromkeys(keys) if key not in found and key not in fresh]
                    loaded += self._fill(missing, origin, found, fresh)
                values = {**dict(zip(found, store.values(list(found.values())), strict=True)), **fresh}
                rows = [values[key] for key in keys]
                if store.unmapped:
                    self.warn_once(
                        "unmapped",
                        f"The cache of {self.label} is too large to be mapped ({ulimits.cause_of(errno.ENOMEM)}), "
                        "so reading it is slower. Raise that limit: it counts addresses, not memory.",
                    )
            if not (gather and gather.takes_large) and len(keys) > 1 and _are_large(rows):
                return self._in_chunks(keys, rows, fresh, generation, len(keys) - loaded, origin)
            try:
                result, failure = _build(rows, gather), None
            except Exception as error:  # an invalidation may have zeroed the entry, which `confirm` tells
                pass_on_interruption(error)
                result, failure = [], error
            if store.confirm(generation, 0 if failure else max(0, len(keys) - loaded)):
                if failure is None:
                    return result
                self.warn_once(
                    "undecodable",
                    f"A value from {self.label} cannot be read back from the cache, so it is loaded every time: "
                    f"{type(failure).__name__}: {failure}",
                )
                break
        store.count_misses(len(keys))
        uncached = origin.load(keys.tolist() if isinstance(keys, np.ndarray) else list(keys))
        return [value.value if isinstance(value, Unstored) else value for value in uncached]

    def may_load_ahead(self, keys: Sequence[Key] | Offsets) -> bool:
        """Whether one of them is missing from memory, which has room. Entries of format 1 are checked in their turn."""
        if self._tiers is not None and self._tiers.inherited is not None:
            return False
        return self.store.admitting and not self.store.full and min(self.store.find(keys)[1], default=1) <= 0

    def load_ahead(self, keys: list[Key], origin: Origin) -> None:
        """Those that nobody else is loading. It waits for no one."""
        claim, fresh = Claim(), dict[Key, Buffer | Unstored]()
        try:
            self.store.claim(claim, keys, True)
            wanted, _, names = self._fetch(claim, fresh, True, origin)
            self._load(claim, wanted, names, origin, fresh)
        finally:
            self.store.release(claim)
        self._ahead.update(key for key, cell in zip(wanted, self.store.find(wanted)[1], strict=True) if cell > 0)

    def _take_ahead(self, keys: Sequence[Key] | Offsets) -> int:
        found = self._ahead.intersection(keys.tolist() if isinstance(keys, np.ndarray) else keys)
        self._ahead -= found
        return len(found)

    def _in_chunks(
        self, keys: Any, rows: Any, fresh: dict[Key, Any], generation: int, hits: int, origin: Origin
    ) -> SampleChunks:
        def decoded(start: int, end: int) -> list[Any]:
            with ignoring_failure():  # reading them alone tells what is wrong
                values = list(map(_decoded, rows[start:end]))
                if self.store.confirm(generation, max(0, min(end, hits) - start)):
                    return values
            return [alone(key) for key in keys[start:end]]

        def alone(key: Key) -> Any:
            if key in fresh:  # our own copy, which no invalidation touches
                with ignoring_failure():
                    return _decoded(fresh[key])
            return cast(list[Any], self.read([key], origin))[0]

        keys = keys.tolist() if isinstance(keys, np.ndarray) else keys
        rows = rows if isinstance(rows, list) else rows.each()
        length = -(-_CHUNK // max(_LARGE, len(rows[0])))
        for start in range(0, len(keys), length):
            yield decoded(start, start + length)

    def _fill(self, keys: list[Key], origin: Origin, found: dict[Key, int], fresh: dict[Key, Buffer | Unstored]) -> int:
        """Get each key into `found` or `fresh`, and return how many were loaded here. Our own claims are
        published and released before we wait for anyone else's, so no two readers wait for each other."""
        store, loaded = self.store, 0
        nap, since = 0.0001, time.monotonic()
        while keys:
            patient = time.monotonic() - since < PATIENCE
            if not patient:
                self.warn_once(
                    "stuck",
                    f"Another process or thread has been loading a value from {self.label} for {PATIENCE:.0f} s "
                    "and may be stuck. Loading it here too.",
                )
            will_be_kept = self._tiers is not None or (store.admitting and not store.full)
            claim = Claim()
            try:
                store.claim(claim, keys, patient and will_be_kept)
                found.update(claim.found)
                wanted, busy, names = self._fetch(claim, fresh, patient, origin)
                self._load(claim, wanted, names, origin, fresh)
                loaded += len(wanted)
            finally:
                store.release(claim)
            waiting = claim.awaited + busy
            if len(waiting) < len(keys):
                nap, since = 0.0001, time.monotonic()
            else:
                time.sleep(nap := min(nap * 1.5, _LONGEST_NAP))
            keys = waiting
        return loaded

    def _fetch(
        self, claim: Claim, fresh: dict[Key, Buffer | Unstored], patient: bool, origin: Origin
    ) -> tuple[list[Key], list[Key], dict[Key, bytes]]:
        """Ask the farther tiers. Returns the keys to load, those that another machine is loading, and their names."""
        if self._tiers is None or not claim.mine:
            return claim.mine, [], {}
        found, busy, names = self._tiers.fetch(claim.mine, origin, remember=self.store.full or not self.store.admitting)
        busy = busy if patient else []
        wanted = [key for key in claim.mine if key not in found and key not in busy]
        fresh.update(found)
        try:
            self._admit(claim, list(found.items()))
        except BaseException:
            self._tiers.abandon(names[key] for key in wanted)
            raise
        return wanted, busy, names

    def _load(
        self,
        claim: Claim,
        keys: list[Key],
        names: dict[Key, bytes],
        origin: Origin,
        fresh: dict[Key, Buffer | Unstored],
    ) -> None:
        if not keys:
            return
        ready: list[Loaded] = []
        count, published = 0, time.monotonic()
        values = self._tiers.load(keys, origin) if self._tiers else zip(origin.load(keys), itertools.repeat([]))
        try:
            for key, (value, stamps) in zip(keys, values, strict=True):
                count += 1
                data = fresh[key] = self._encode(value)  # at once: the source may reuse the value's memory
                if isinstance(data, bytes):
                    ready.append((key, data, stamps))
                if time.monotonic() - published > _PUBLISH_EVERY:
                    batch, ready, published = ready, [], time.monotonic()
                    self._save(claim, batch, names, origin)
        finally:
            self.store.count_misses(count)
            try:
                self._save(claim, ready, names, origin)
            finally:
                if self._tiers is not None:
                    self._tiers.abandon(names[key] for key in keys)

    def _encode(self, value: Any) -> bytes | Unstored:
        try:
            return value if isinstance(value, Unstored) else codec.encode(value)
        except Exception as error:
            pass_on_interruption(error)
            self.warn_once(
                "unstorable",
                f"A {type(value).__name__} from {self.label} cannot be stored and is served uncached: {error}",
            )
            return Unstored(value)

    def _save(self, claim: Claim, items: list[Loaded], names: dict[Key, bytes], origin: Origin) -> None:
        origin.vouch()
        if self._tiers is not None and items and self.store.confirm(claim.generation, 0) and not self.store.paused:
            self._tiers.save(items, names)
        self._admit(claim, [(key, data) for key, data, _ in items])

    def _admit(self, claim: Claim, items: Sequence[tuple[Key, Buffer]]) -> None:
        if not items or self.store.publish(claim, items) or self.segment.has_flag("warned full"):
            return
        stats, total = self.stats(), self.store.dense
        held = (
            f"{stats.entries:,} of {total:,} samples ({stats.entries / total:.0%})"
            if total
            else f"{stats.entries:,} entries"
        )
        why, remedy = self.store.refusal()
        remedy += "" if "ulimit -f" in why else ", or add directory="  # whose files have the same limit
        rest = "come from the other tiers" if self._tiers else f"are loaded each time. {remedy}"
        self.warn_once(
            "full",
            f"The cache of {self.label} is full ({why}): it holds {held} in {format_size(stats.bytes)}. "
            f"The rest {rest}.",
        )

    def invalidate(self, keys: Sequence[Key] | None, origin: Origin | None = None) -> None:
        """Memory first, which stops loads under way from being saved, and again last, since a reader
        may have refilled it from the disk in between."""
        forget = self.store.clear if keys is None else lambda: self.store.discard(keys)
        forget()
        if self._tiers is not None:
            self._tiers.forget(keys, origin)
            forget()

    def stats(self) -> CacheStats:
        return CacheStats(*self.store.counters())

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
    earlier: Any = None,
    checked: Segment | None = None,
) -> TieredCache | None:
    """What a pickle calls. None if no process holds the entries any more."""
    if segment is None:
        return None
    try:
        tiered = TieredCache(segment, dense, storage, identity, label, checked)
    except OSError as error:
        warn(f"A worker cannot open the cache of {label} ({ulimits.cause_of(error.errno)}), so it loads samples again.")
        return None
    tiered.inherit(earlier and EarlierEntries(*earlier))
    return tiered


def _are_large(rows: Rows | list[Buffer | Unstored]) -> bool:
    first = rows[0] if isinstance(rows, list) else rows.first()
    return not isinstance(first, Unstored) and len(first) >= _LARGE


def _decoded(row: Buffer | Unstored) -> Any:
    return row.value if isinstance(row, Unstored) else codec.decode(row)


def _build(rows: Rows | list[Buffer | Unstored], gather: Gather | None) -> list[Any] | Gathered:
    if isinstance(rows, list):
        if gather is None or Unstored in map(type, rows):
            return list(map(_decoded, rows))
        rows = ScatteredRows(rows)  # type: ignore[arg-type]
    if gather is not None and (batch := gather(rows)) is not None:
        return Gathered(batch, warm=isinstance(rows, WindowRows))
    return columns.decode_all(rows)
