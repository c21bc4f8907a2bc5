"""One identity's entries beyond memory: on disk and on a server, with the files that each was made from.

Beside an entry lies a record of those files. An entry whose file has other contents now is not found.
A folder dataset's entries are stored under their files' contents instead of their indices, so adding or deleting a
file moves no other.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Protocol

import xxhash

from epochless._cache.options import Storage
from epochless._cache.origin import Origin
from epochless._files import stamps
from epochless._files.records import FILES, Records
from epochless._files.stamps import Files, Stamp
from epochless._store.backoff import WarnOnce
from epochless._store.shm.cache_store import Key
from epochless._store.tiers import BUSY, Tiers

_PATH = b"p"  # ends the key of the record of a folder dataset's file

Found = dict[Key, tuple[bytes, Files]]


class Earlier(Protocol):
    """A tier that is only read: what an earlier release stored for the same source. It can be pickled."""

    def fetch(self, keys: list[Key], origin: Origin, warn_once: WarnOnce) -> Found: ...
    def forget(self, keys: Sequence[Key] | None) -> None: ...


class FarTiers:
    """Finds and stores values by the keys that memory has them under."""

    def __init__(self, storage: Storage, identity: bytes, label: str, warn_once: WarnOnce) -> None:
        assert storage.tiers is not None
        self._tiers, self._warn_once = Tiers(storage.tiers, identity, label, warn_once), warn_once
        self._records = Records(self._tiers, storage.tiers.remote is not None, storage.watches_files)
        self.earlier: list[Earlier] = []
        self.disk = self._tiers.disk

    def name_of(self, key: Key, origin: Origin) -> bytes:
        return self._names([key], origin)[0][key]

    def read_ahead(self, keys: list[Key], origin: Origin) -> None:
        if self.disk is not None:
            self.disk.read_ahead(list(self._names(keys, origin)[0].values()))

    def begin_epoch(self) -> None:
        self._records.begin_epoch()

    def fetch(self, keys: list[Key], origin: Origin) -> tuple[Found, list[Key], dict[Key, bytes]]:
        """The values found, the keys that another machine is loading, and each key's name here, which `save` or
        `abandon` must be given for all the others."""
        names, own, replaced = self._names(keys, origin)
        records = self._records.on_disk(list(names.values()))
        vet = functools.partial(self._records.fetch_with, records=records)
        answers = dict(zip(keys, self._tiers.fetch(list(names.values()), vet), strict=True))
        try:
            values = {key: value for key, value in answers.items() if isinstance(value, bytes | memoryview)}
            files = self._records.files_of({names[key]: value for key, value in values.items()}, records)
            found: Found = {key: (value, files[names[key]]) for key, value in values.items() if names[key] in files}
            for tier in self.earlier:
                missing = [key for key, value in answers.items() if value is None and key not in found]
                found |= tier.fetch([key for key in missing if key not in replaced], origin, self._warn_once)
        except BaseException:
            self.abandon(names.values())
            raise
        for key in found.keys() & own.keys():
            found[key] = found[key][0], found[key][1]._replace(own=[own[key], *found[key][1].own])
        return found, [key for key, value in answers.items() if value is BUSY], names

    def save(self, entries: Sequence[tuple[bytes, bytes, Files]], with_records: bool) -> None:
        if entries:
            records = self._records.of_new([(*each[:2], each[2] if with_records else Files()) for each in entries])
            self._tiers.save([*records, *((name, value) for name, value, _ in entries)])

    def abandon(self, names: Iterable[bytes]) -> None:
        self._tiers.abandon(list(names))

    def forget(self, keys: Sequence[Key] | None, origin: Origin | None) -> None:
        for tier in self.earlier:
            tier.forget(keys)
        self.forget_names(None if keys is None else list(self._names(list(keys), origin)[0].values()))

    def forget_names(self, names: list[bytes] | None) -> None:
        self._tiers.forget(names and [name + end for end in (b"", FILES) for name in names])
        self._records.forget_links()

    def _names(self, keys: list[Key], origin: Origin | None) -> tuple[dict[Key, bytes], dict[Key, Stamp], set[Key]]:
        """Of a folder dataset also the files, and the keys whose file has been replaced since it was first seen."""
        names, own, replaced, disk = (
            {key: name_of(key) for key in keys},
            dict[Key, Stamp](),
            set[Key](),
            self._tiers.disk,
        )
        if origin is None or origin.file_of is None or disk is None or not keys:
            return names, own, replaced
        located = {key: found for key in keys if (found := origin.file_of(key)) is not None}
        places = {key: place_of(path) for key, (path, _) in located.items()}
        records, updates = disk.get(list(set(places.values()))), []
        for key, (path, rest) in located.items():
            *fields, first = json.loads(records.get(places[key], "[null]"))
            before = Stamp(*fields) if fields else None
            stamp = before and stamps.refreshed(before)
            if not stamp and (stamp := stamps.of_file(path)):
                stamp = stamps.with_contents(stamp, whole=True)
            contents = stamp and stamp.contents
            if stamp:
                own[key] = stamp
            if stamp and stamp != before:
                updates.append((places[key], json.dumps([*stamp, first or contents]).encode()))
            if first not in (None, contents):
                replaced.add(key)
            names[key] = xxhash.xxh3_128_digest(ascii((contents or path, rest)).encode())
        disk.put(updates)
        return names, own, replaced


def name_of(key: Key) -> bytes:
    return key if isinstance(key, bytes) else key.to_bytes(8, "little")


def place_of(path: str) -> bytes:
    return xxhash.xxh3_128_digest(ascii(path).encode()) + _PATH
