"""The records, beside one identity's entries on disk and on a server, of the files that each was made from.

    entry -> its record: the files that its load opened
                `-> link -> link -> ...: the files that the source had kept by then, each listed once

An entry is outdated if any of those has other contents now, or if a link is missing.
"""

import json
import weakref
from collections.abc import Sequence

import xxhash

from epochless._files.stamps import Files, Link, Stamp, refreshed, with_contents
from epochless._store.disk.tier import Item
from epochless._store.tiers import Tiers

FILES, _LINK = b"f", b"k"  # end the keys of records, which are thus longer than any entry's


class Records:
    """Written to every tier, and compared with this machine's files. Newer times go to its disk alone."""

    def __init__(self, tiers: Tiers, has_server: bool, compares: bool) -> None:
        self._tiers, self._disk, self._has_server, self._compares = tiers, tiers.disk, has_server, compares
        self._names: weakref.WeakKeyDictionary[Link, str] = weakref.WeakKeyDictionary()  # of those that are stored
        self._links: dict[str, Link | None] = {}  # that were compared in this epoch; None for an outdated one

    def begin_epoch(self) -> None:
        self._links = {}

    def forget_links(self) -> None:
        self._names.clear()

    def on_disk(self, names: Sequence[bytes]) -> dict[bytes, bytes | None]:
        return {**self._disk.get([name + FILES for name in names])} if names and self._disk and self._compares else {}

    def fetch_with(
        self, served: dict[bytes, bytes], recorded: set[bytes], records: dict[bytes, bytes | None]
    ) -> dict[bytes, bytes]:
        """The records of entries that a server has just given, and behind them the entries that can be compared, or
        never had a record. The server's answers also go into `records`."""
        answers = self._tiers.ask_server([name + FILES for name in served if self._disk or name in recorded])
        records.update(answers if self._disk else {name + FILES: None for name in served} | answers)
        found = {key: value for key, value in answers.items() if value is not None}
        return found | {
            name: value for name, value in served.items() if name + FILES in (found if name in recorded else records)
        }

    def of_new(self, entries: Sequence[tuple[bytes, bytes, Files]]) -> list[Item]:
        """What to store in front of these entries."""
        links = {files.shared: None for _, _, files in entries if files.shared is not None}
        bases = (new[0].earlier if (new := link.chain(self._names)) else link for link in links)
        stored = list({_key_of(self._names[base]) for base in bases if base is not None})
        if self._disk and stored and len(self._disk.get(stored)) < len(stored):
            self.forget_links()  # the folder was cleared, or had no room
        records = []
        for link in links:
            if new := link.chain(self._names):
                earlier = new[0].earlier and self._names[new[0].earlier]
                data = json.dumps([earlier, *(stamp for each in new for stamp in each.stamps)]).encode()
                self._names[link] = xxhash.xxh3_128_hexdigest(data)
                records.append((_key_of(self._names[link]), data))
        for name, value, (own, shared) in entries:
            if own or shared or (self._has_server and self._disk):  # or each run would ask for the missing record
                records.append(
                    _record(name, value, None if shared is None else self._names[shared], list(map(with_contents, own)))
                )
        return records

    def files_of(self, entries: dict[bytes, bytes], records: dict[bytes, bytes | None]) -> dict[bytes, Files]:
        """Of those that are not outdated. `records` were read before the entries, which another job may replace."""
        if self._has_server and self._compares:
            records = records | self._fetch([name + FILES for name in entries if name + FILES not in records])
        found, updates = {}, []
        for name, value in entries.items():
            if not (self._compares and (record := records.get(name + FILES))):
                found[name] = Files()
                continue
            checksum, link, *listed = json.loads(record)
            before = [Stamp(*fields) for fields in listed]
            now, shared = _refreshed(before), link and self._link(link)
            if now is not None and checksum == xxhash.xxh3_64_hexdigest(value) and (shared or link is None):
                found[name] = Files(now, shared)
                updates += [_record(name, value, link, now)] * (now != before)
        if self._disk is not None:
            self._disk.discard([name + end for name in entries.keys() - found.keys() for end in (b"", FILES)])
            self._disk.put(updates)
        return found

    def _link(self, newest: str) -> Link | None:
        name, passed, updates = newest, [], []
        while name is not None and name not in self._links:
            data = self._fetch([key := _key_of(name)]).get(key)
            earlier, *listed = json.loads(data or "[null]")
            before = [Stamp(*fields) for fields in listed]
            if data is None or (now := _refreshed(before)) is None:
                self._links[name] = None
                break
            updates += [(key, json.dumps([earlier, *now]).encode())] * (now != before)
            passed.append((name, now))
            name = earlier
        link = None if name is None else self._links[name]
        holds = name is None or link is not None
        for name, stamps in reversed(passed):
            link = self._links[name] = Link(link, stamps) if holds else None
        if self._disk is not None:
            self._disk.put(updates)
        return link

    def _fetch(self, keys: list[bytes]) -> dict[bytes, bytes]:
        found = self._disk.get(keys) if keys and self._disk else {}
        answers = self._tiers.ask_server([key for key in keys if key not in found])
        served = {key: value for key, value in answers.items() if value is not None}
        if self._disk is not None:
            self._disk.put(list(served.items()))
        return found | served


def _refreshed(stamps: list[Stamp]) -> list[Stamp] | None:
    """None if a file has changed."""
    now = [stamp for stamp in map(refreshed, stamps) if stamp]
    return now if len(now) == len(stamps) else None


def _record(name: bytes, value: bytes, link: str | None, stamps: list[Stamp]) -> Item:
    return name + FILES, json.dumps([xxhash.xxh3_64_hexdigest(value), link, *stamps]).encode()


def _key_of(link: str) -> bytes:
    return bytes.fromhex(link) + _LINK
