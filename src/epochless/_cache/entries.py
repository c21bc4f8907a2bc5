"""An entry in memory: its value, and behind that the files that it was made from and who made it.

    | value | marshal of (offset of a link or 0, stamp, ...) | length of that, u32 | maker, u8 |

A link is a note in the same store, the marshal of (offset of the earlier link or 0, stamp, ...). Both of the codec's
forms know their own length, so a reader may take the whole row for the value.
"""

import marshal
import os
import struct
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from epochless._files import stamps
from epochless._files.stamps import Files, Link, Stamp
from epochless._store.shm.cache_store import MemoryStore
from epochless._system.posix import Buffer

_END = struct.Struct("<IB")
_REMEMBERED = 4096  # stamps that are not compared again in an epoch; a file that serves many samples stays among them


class Entry(NamedTuple):
    """Out of any tier, or on its way into them."""

    value: Buffer
    files: Files
    maker: int


def listed_in(row: Buffer) -> tuple[Any, ...]:
    """The offset of its link, and then its stamps as plain tuples. A row that was torn may raise."""
    end = len(row) - _END.size
    length = _END.unpack_from(row, end)[0]
    return marshal.loads(row[end - length : end]) if length else (0,)


class Entries:
    """One process's way to write a store's rows, and to tell whether their files have changed."""

    def __init__(self, store: MemoryStore, watches: bool) -> None:
        self._store, self._watches = store, watches
        self._offsets: weakref.WeakKeyDictionary[Link, int] = weakref.WeakKeyDictionary()
        self._links: dict[int, Link] = {}
        self._holding: dict[Any, bool] = {}  # stamps
        self._links_holding: dict[int, bool] = {}

    def begin_epoch(self) -> None:
        self._holding, self._links_holding = {}, {}

    def row_of(self, entry: Entry) -> list[Buffer] | None:
        """None if there is no room for its link."""
        own, shared = entry.files if self._watches else Files([each for each in entry.files.own if _is_a_gap(each)])
        if (offset := 0 if shared is None else self._stored(shared)) is None:
            return None
        listed = marshal.dumps((offset, *map(tuple, own))) if own or offset else b""
        if listed:
            self._store.note_files()
        return [entry.value, listed + _END.pack(len(listed), entry.maker)]

    def entry_in(self, row: bytes) -> Entry:
        offset, *own = listed_in(row)
        length, maker = _END.unpack_from(row, len(row) - _END.size)
        files = Files([Stamp(*each) for each in own], self._link_at(offset) if offset else None)
        return Entry(memoryview(row)[: len(row) - _END.size - length], files, maker)

    def is_current(self, row: Buffer) -> bool:
        """False also for a row that an invalidation has torn."""
        try:
            listed = listed_in(row)
            if listed[0] and not self.link_holds(listed[0]):
                return False
        except (ValueError, EOFError, TypeError, struct.error):
            return False
        return self._hold(listed[1:])

    def link_holds(self, offset: int) -> bool:
        passed, known = [], self._links_holding
        while offset and offset not in known:
            passed.append(offset)
            earlier, *listed = self._note_at(offset)
            if not self._hold(listed):
                known[offset] = False
                break
            offset = earlier
        known.update(dict.fromkeys(passed, known.get(offset, True)))
        return known.get(offset, True)

    def _hold(self, listed: Iterable[Any]) -> bool:
        known = self._holding
        for fields in listed:
            if (holds := known.get(fields)) is None:
                if len(known) >= _REMEMBERED:
                    known.clear()
                holds = known[fields] = _is_untouched(fields) or stamps.refreshed(Stamp(*fields)) is not None
            if not holds:
                return False
        return True

    def _stored(self, link: Link) -> int | None:
        new = link.chain(self._offsets)
        base = new[0].earlier if new else link
        if base is not None and not self._store.has_note(self._offsets[base]):
            self._offsets.clear()
            new, base = link.chain(), None
        if new:
            listed = (tuple(stamp) for each in new for stamp in each.stamps)
            offset = self._store.add_note(marshal.dumps((0 if base is None else self._offsets[base], *listed)))
            if offset is None:
                return None
            self._offsets[link] = offset
        return self._offsets[link]

    def _link_at(self, newest: int) -> Link:
        offset, passed = newest, []
        while offset and offset not in self._links:
            earlier, *listed = self._note_at(offset)
            passed.append((offset, earlier, listed))
            offset = earlier
        for offset, earlier, listed in reversed(passed):
            self._links[offset] = Link(self._links.get(earlier), [Stamp(*each) for each in listed])
        return self._links[newest]

    def _note_at(self, offset: int) -> Any:
        return marshal.loads(self._store.values([offset])[0])


def version_in(fields: tuple[Any, ...]) -> tuple[int, ...]:
    return fields[1], fields[2], fields[4], fields[5]


def _is_untouched(fields: tuple[Any, ...]) -> bool:
    """The usual case, without making a `Stamp`."""
    try:
        status = os.stat(fields[0])
    except OSError:
        return False
    return stamps.version_of(status) == version_in(fields)


def _is_a_gap(stamp: Stamp) -> bool:
    """A missing file may have been stood in for, and no failure is ever kept."""
    return stamp.use == stamps.PROBED and stamp.contents is None
