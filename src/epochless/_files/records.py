"""The records, beside one identity's entries, of the files that each was made from.

    entry -> its record: the files that its load opened
                `-> link -> link -> ...: the files that the source had kept by then, each listed once

An entry is outdated if any of those has other contents now, or if a link is missing.
"""

import json
from collections.abc import Sequence

import xxhash

from epochless._files.stamps import Stamp, refreshed, with_contents
from epochless._store.disk.tier import Disk, Item
from epochless._store.tiers import Tiers

FILES, _LINK = b"f", b"k"  # end the keys of records, which are thus longer than any entry's


class Records:
    """Written to every tier, and checked against this machine's files. Newer times go to its disk alone."""

    def __init__(self, tiers: Tiers, disk: Disk, has_server: bool) -> None:
        self._tiers, self._disk, self._has_server = tiers, disk, has_server
        self._last: tuple[str | None, int] = None, 0  # the newest link, and how many kept files it covers
        self._holds: dict[str | None, bool] = {None: True}  # the links that this process has checked

    def on_disk(self, names: Sequence[bytes]) -> dict[bytes, bytes | None]:
        return {**self._disk.get([name + FILES for name in names])} if names else {}

    def fetch_with(
        self, served: dict[bytes, bytes], recorded: set[bytes], records: dict[bytes, bytes | None]
    ) -> dict[bytes, bytes]:
        """The records of entries that a server has just given, and behind them the entries that can be checked, or
        never had a record. The server's answers also go into `records`."""
        answers = self._tiers.ask_server([name + FILES for name in served])
        records.update(answers)
        found = {key: value for key, value in answers.items() if value is not None}
        return found | {
            name: value for name, value in served.items() if name + FILES in (found if name in recorded else answers)
        }

    def of_new(self, entries: Sequence[tuple[bytes, bytes, list[Stamp]]], kept: list[Stamp]) -> list[Item]:
        """What to store in front of these entries."""
        link, covered = self._last
        if link is not None and not self._disk.get([_key_of(link)]):  # the folder was cleared, or had no room
            link, covered = None, 0
        records = []
        if new := kept[covered:]:
            data = json.dumps([link, *new]).encode()
            link = xxhash.xxh3_128_hexdigest(data)
            records.append((_key_of(link), data))
        self._last = link, covered + len(new)
        for name, value, stamps in entries:
            if link or stamps or self._has_server:  # which would be asked for a missing record in every run
                records.append(_record(name, value, link, list(map(with_contents, stamps))))
        return records

    def outdated(self, entries: dict[bytes, bytes], records: dict[bytes, bytes | None]) -> set[bytes]:
        """Removes those from the disk. `records` were read before the entries: another job may remove an outdated
        entry and its record in between."""
        if self._has_server:
            records = records | self._fetch([name + FILES for name in entries if name + FILES not in records])
        outdated, updates = set(), []
        for name, value in entries.items() if records else ():
            if record := records.get(name + FILES):
                checksum, link, *listed = json.loads(record)
                before = [Stamp(*fields) for fields in listed]
                now = _refreshed(before)
                if now is None or checksum != xxhash.xxh3_64_hexdigest(value) or not self._chain_holds(link):
                    outdated.add(name)
                elif now != before:
                    updates.append(_record(name, value, link, now))
        if outdated:  # or a record would outlive its entry, if the next load reads no file
            self._disk.forget([name + end for name in outdated for end in (b"", FILES)])
        self._disk.put(updates)
        return outdated

    def _chain_holds(self, link: str | None) -> bool:
        passed, updates = [], []
        while link is not None and link not in self._holds:
            passed.append(link)
            key = _key_of(link)
            data = self._fetch([key]).get(key)
            earlier, *listed = json.loads(data or "[null]")
            before = [Stamp(*fields) for fields in listed]
            if data is None or (now := _refreshed(before)) is None:
                self._holds[link] = False
                break
            if now != before:
                updates.append((key, json.dumps([earlier, *now]).encode()))
            link = earlier
        self._disk.put(updates)
        self._holds.update(dict.fromkeys(passed, self._holds[link]))
        return self._holds[link]

    def _fetch(self, keys: list[bytes]) -> dict[bytes, bytes]:
        found = self._disk.get(keys) if keys else {}
        answers = self._tiers.ask_server([key for key in keys if key not in found])
        served = {key: value for key, value in answers.items() if value is not None}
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
