"""One identity's entries beyond memory: on disk and on a server, with the files that each was made from.

Beside an entry lies a record of those files. An entry whose file has other contents now is not found.
A folder dataset's entries are stored under their files' contents instead of their indices, so adding or deleting a
file moves no other.
"""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from epochless._compat.inherited import EarlierEntries, Inheritance
from epochless._files import stamps
from epochless._files.attribution import Attribution
from epochless._files.records import FILES, Records
from epochless._files.shared import SharedFiles
from epochless._files.stamps import Stamp
from epochless._plan.plan import Plan
from epochless._store.backoff import WarnOnce
from epochless._store.shm.budget import Budget
from epochless._store.shm.cache_store import Key
from epochless._store.shm.dict_store import FullError, MutableStore
from epochless._store.shm.segment import Segment
from epochless._store.tiers import BUSY, TierOptions, Tiers

_PATH = b"p"  # ends the key of the record of a folder dataset's file
_ERA = xxhash.xxh3_128_digest(b"the era")  # a key among the checked entries; an invalidation starts a new era


@dataclass(frozen=True, slots=True)
class Origin:
    """Where the values of one read come from if no tier has them."""

    load: Callable[[list[Key]], Iterable[Any]]  # yields each key's value in turn
    vouch: Callable[[], None] = lambda: None  # raises unless those that were loaded so far may be stored
    file_of: Callable[[Key], tuple[str, Any] | None] | None = None  # a folder's file, and what else decides its sample
    records_files: bool = True
    source: Any = None  # what `load` reads, which may keep files from one load to the next
    plan: Plan | None = None


Loaded = tuple[Key, bytes, list[Stamp]]  # with the files that were read for it


class FarTiers:
    """Finds and stores values by the keys that memory has them under."""

    def __init__(
        self, options: TierOptions, identity: bytes, label: str, warn_once: WarnOnce, checked: Segment | None
    ) -> None:
        """`checked` holds the entries whose files this run has looked at, for those that memory has no room for,
        and the files behind stores that processes share."""
        self._options, self._label, self._warn_once = options, label, warn_once
        self._tiers = Tiers(options, identity, label, warn_once)
        disk = self._disk = self._tiers.disk
        self._records = None if disk is None else Records(self._tiers, disk, options.remote is not None)
        self.inherited: Inheritance | None = None
        self.checked = None if self._records is None else MutableStore(checked or Segment.create(), Budget(None))
        self._attribution = None if self.checked is None else Attribution(label, warn_once, SharedFiles(self.checked))

    def inherit(self, earlier: EarlierEntries | None) -> None:
        """Also read what format 1 stored there."""
        self.inherited = Inheritance(earlier, self._options, self._label, self._warn_once) if earlier else None

    def fetch(
        self, keys: list[Key], origin: Origin, remember: bool
    ) -> tuple[dict[Key, bytes], list[Key], dict[Key, bytes]]:
        """The values found, the keys that another machine is loading, and each key's name here, which `save` or
        `abandon` must be given for all the others."""
        era = bytes(self.checked.get(_ERA) or bytes(8)) if remember and self.checked else None
        known = {key: name for key in keys if era and (name := self._recall(key, era)) is not None}
        names, replaced = self._names([key for key in keys if key not in known], origin)
        names = {key: known.get(key) or names[key] for key in keys}
        unchecked = [name for key, name in names.items() if key not in known]
        records = {} if self._records is None else self._records.on_disk(unchecked)
        vet = None if self._records is None else functools.partial(self._records.fetch_with, records=records)
        answers = dict(zip(keys, self._tiers.fetch(list(names.values()), vet), strict=True))
        try:
            found = {key: value for key, value in answers.items() if isinstance(value, bytes | memoryview)}
            if self._records is not None:
                entries = {names[key]: value for key, value in found.items() if key not in known}
                outdated = self._records.outdated(entries, records)
                found = {key: value for key, value in found.items() if names[key] not in outdated}
            if self.inherited is not None:
                older = {_plain(key): key for key, value in answers.items() if value is None and key not in replaced}
                values = self.inherited.fetch(list(older), lambda some: origin.load([older[name] for name in some]))
                found.update({older[name]: value for name, value in values.items()})
                self.abandon(names[older[name]] for name in values)
            if era:
                for key in found.keys() - known.keys():
                    self._remember(key, era + names[key])
        except BaseException:
            self.abandon(names.values())
            raise
        return found, [key for key, value in answers.items() if value is BUSY], names

    def load(self, keys: list[Key], origin: Origin) -> Iterator[tuple[Any, list[Stamp]]]:
        """Each key's value from its origin, with the files that were opened for it."""
        if self._attribution is None or not origin.records_files:
            return zip(origin.load(keys), itertools.repeat([]))
        return self._attribution.follow(origin.load(keys), origin.source, origin.plan)

    def save(self, items: Sequence[Loaded], names: dict[Key, bytes]) -> None:
        entries = [(names[key], value, opened) for key, value, opened in items]
        records = self._records.of_new(entries, self._attribution.kept) if self._records and self._attribution else []
        self._tiers.save([*records, *((name, value) for name, value, _ in entries)])

    def abandon(self, names: Iterable[bytes]) -> None:
        self._tiers.abandon(list(names))

    def forget(self, keys: Sequence[Key] | None, origin: Origin | None) -> None:
        if self.checked is not None:
            try:
                self.checked.put(_ERA, b"", os.urandom(8), True)
            except FullError:
                self.checked.clear()
        if self.inherited is not None:
            self.inherited.forget(None if keys is None else list(map(_plain, keys)))
        names = None if keys is None else list(self._names(list(keys), origin)[0].values())
        self._tiers.forget(names)
        if names and self._records is not None:
            self._tiers.forget([name + FILES for name in names])

    def _names(self, keys: list[Key], origin: Origin | None) -> tuple[dict[Key, bytes], set[Key]]:
        """Also the keys whose file has been replaced since it was first seen here."""
        names, replaced = {key: _plain(key) for key in keys}, set[Key]()
        if origin is None or origin.file_of is None or self._disk is None or not keys:
            return names, replaced
        located = {key: found for key in keys if (found := origin.file_of(key)) is not None}
        places = {key: xxhash.xxh3_128_digest(ascii(path).encode()) + _PATH for key, (path, _) in located.items()}
        records, updates = self._disk.get(list(set(places.values()))), []
        for key, (path, rest) in located.items():
            *fields, first = json.loads(records.get(places[key], "[null]"))
            before = Stamp(*fields) if fields else None
            stamp = before and stamps.refreshed(before)
            if not stamp and (stamp := stamps.of_file(path)):
                stamp = stamps.with_contents(stamp, whole=True)
            contents = stamp and stamp.contents
            if stamp and stamp != before:
                updates.append((places[key], json.dumps([*stamp, first or contents]).encode()))
            if first not in (None, contents):
                replaced.add(key)
            names[key] = xxhash.xxh3_128_digest(ascii((contents or path, rest)).encode())
        self._disk.put(updates)
        return names, replaced

    def _recall(self, key: Key, era: bytes) -> bytes | None:
        name = None if self.checked is None else self.checked.get(xxhash.xxh3_128_digest(_plain(key)))
        return bytes(name[len(era) :]) if name is not None and bytes(name).startswith(era) else None

    def _remember(self, key: Key, name: bytes) -> None:
        with contextlib.suppress(FullError):
            if self.checked is not None:
                self.checked.put(xxhash.xxh3_128_digest(_plain(key)), b"", name, True)


def _plain(key: Key) -> bytes:
    return key if isinstance(key, bytes) else key.to_bytes(8, "little")
