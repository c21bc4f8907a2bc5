"""Reading the entries that format 1 stored under an identity which said less than today's does.

That identity left out the variables that loading reads, so nothing tells which values its entries were made with.
The first run that finds such entries loads a few again. If they are equal it says so, and records its own values
beside the entries, which from then on serve only runs with those values. New entries are never written there.
"""

import functools
from collections.abc import Sequence
from typing import Any

from epochless import _codec as codec
from epochless._cache import identity
from epochless._cache.far_tiers import Found, name_of
from epochless._cache.identity import Identity
from epochless._cache.options import Storage
from epochless._cache.origin import Differs, Origin
from epochless._cache.source_tracker import SourceTracker
from epochless._files.stamps import Files
from epochless._store.backoff import WarnOnce
from epochless._store.shm.cache_store import Key
from epochless._store.tiers import Tiers
from epochless._system.signals import ignoring_failure
from epochless._watch import kinds
from epochless._watch.digest import Digester, NotPortable, digest
from epochless._watch.readings import Scan

_CLAIM = b"variables"  # the key of that record; a sample's key has 8 or 16 bytes
_CHECKED = 4  # entries that are loaded again
_MOST_TRIES = 8  # reads that find nothing, after which a process takes it that there are no such entries


def identity_of(found: Identity, source: SourceTracker, scan: Scan) -> bytes | None:
    """Libraries' inner state counted then."""
    if not source.snapshot.graph.adapted:
        return found.base
    digester = Digester(lambda owner, path: source.attributes(owner, path, kinds.attributes(owner), True), scan)
    try:
        return digest(digester.digest(source.roots) + digest(found.settings))
    except NotPortable:
        return None


class EntriesOfFormat1:
    """One process's access to them."""

    def __init__(
        self, storage: Storage, name: bytes, label: str, read: list[tuple[str, bytes]], checks: bool, mask: int = 0
    ) -> None:
        """`checks`: loading an entry again gives the same value. `mask` turns a key of today into the earlier one."""
        self._arguments, self._label, self._mask = (storage, name, label, read, checks, mask), label, mask
        self._claim, self._names = digest(read), ", ".join(each.partition(" in ")[0] for each, _ in read[:3])
        self._fits, self._checks, self._to_check = not read, checks, _CHECKED * checks
        self._tries_left: float = _MOST_TRIES
        self._warn_once: WarnOnce = lambda cause, message: None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @functools.cached_property
    def _tiers(self) -> Tiers:
        storage, name, *_ = self._arguments
        assert storage.tiers is not None
        return Tiers(storage.tiers, name, self._label, self._warn_once)

    def fetch(self, keys: list[Key], origin: Origin, warn_once: WarnOnce) -> Found:
        if self._tries_left <= 0 or not keys:
            return {}
        self._warn_once, asked = warn_once, [*map(self._name_of, keys), *[_CLAIM] * (not self._fits)]
        values = self._tiers.fetch(asked)
        self._tiers.abandon(asked)
        stored = ((key, value) for key, value in zip(keys, values, strict=False) if isinstance(value, bytes))
        found = {key: entry for key, value in stored if (entry := _converted(key, value, origin)) is not None}
        claim = values[-1] if not self._fits and isinstance(values[-1], bytes) else None
        fits = self._fits or (claim == self._claim if claim is not None else self._check(found, origin))
        self._fits |= fits and claim is not None
        if found or claim is not None:
            self._tries_left = float("inf") if fits else 0
        self._tries_left -= 1
        return {key: (value, Files()) for key, value in found.items() if fits}

    def forget(self, keys: Sequence[Key] | None) -> None:
        self._tiers.forget(None if keys is None else list(map(self._name_of, keys)))

    def _name_of(self, key: Key) -> bytes:
        return identity.masked(name_of(key), self._mask)

    def _check(self, found: dict[Key, bytes], origin: Origin) -> bool:
        """Whether these may be served. Until enough have been checked, all of them are."""
        some = list(found)[:: max(1, len(found) // _CHECKED)][: self._to_check]
        if not found or not all(_is_equal(key, found[key], origin) for key in some):
            return False
        self._to_check -= len(some)
        if not self._to_check:
            self._fits = True
            self._tiers.save([(_CLAIM, self._claim)])
            why = f", since {_CHECKED} that were loaded again are equal" * self._checks
            self._warn_once(
                "inherited",
                f"An earlier epochless stored entries of {self._label} without recording {self._names}. "
                f"They are used{why}. If any of that has changed since they were stored, change version=.",
            )
        return True


def _converted(key: Key, data: bytes, origin: Origin) -> bytes | None:
    with ignoring_failure():
        entry = origin.as_an_entry(key, sample := codec.decode(data))
        return data if entry is sample else codec.encode(entry)
    return None


def _is_equal(key: Key, entry: bytes, origin: Origin) -> bool:
    try:
        fresh = origin.check(key, (), entry)
    except Differs:
        return False
    return fresh is not None and fresh.data is not None and origin.difference(key, entry, fresh.data) is None
