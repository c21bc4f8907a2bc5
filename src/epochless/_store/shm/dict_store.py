"""A store in shared memory whose values can be overwritten and deleted. All access is under the lock.

The data file is a log between TAIL and CURSOR:

    record   | size | home of the row | length of the key | key | value |
    row      | digest | offset of the record + 1 | insertion number |

A write appends a record and then points the key's row at it, in one word, so death at any instant leaves
the old value or the new one. Writes that make garbage also move living records from the tail to the end
and give the pages behind the tail back, which keeps the log near 1.25 times its contents.
"""

import struct

import numpy as np

from epochless._store.shm.budget import Budget, Refusal
from epochless._store.shm.hash_table import CELL, Table, home_of
from epochless._store.shm.segment import BYTES, CREDIT, DATA_END, DIRTY, ENTRIES, HEADER, SERIAL, TAIL, Segment, locked
from epochless._system import posix as system
from epochless._system.posix import PAGE, Buffer

_RECORD = struct.Struct("<qII")
_ORDER = CELL + 1
_SLACK = 2**18  # garbage that is not worth moving anything for
_EFFORT = 8  # bytes of log to go through for each byte of garbage made; a fifth of them are garbage


class FullError(Exception):
    """There is no room for a value."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class MutableStore:
    """A `SharedDict`'s entries, which are replaced and deleted."""

    def __init__(self, segment: Segment, budget: Budget) -> None:
        self.segment, self.budget = segment, budget
        self._words = segment.words
        self._table = Table(segment, HEADER, width=4)
        self._wanted = 0  # what the store would have held, had its last request been granted

    @property
    def changes(self) -> int:
        """A number that every write raises."""
        return self._words[SERIAL]

    @locked
    def counters(self) -> tuple[int, int]:
        """Entries and bytes."""
        self._repair()
        return self._words[ENTRIES], self._words[BYTES]

    @locked
    def contains(self, digest: bytes) -> bool:
        return self._offset(digest) is not None

    @locked
    def get(self, digest: bytes) -> Buffer | None:
        offset = self._offset(digest)
        return None if offset is None else self._value(offset)

    @locked
    def keys(self) -> list[Buffer]:
        """In order of insertion."""
        rows = self._living_rows()
        return [self._key(cell - 1) for cell in rows[np.argsort(rows[:, _ORDER]), CELL].tolist()]

    @locked
    def put(self, digest: bytes, key: Buffer, value: Buffer, overwrite: bool) -> Buffer | None:
        """Store the value. If the key is there and `overwrite` is false, return its value instead."""
        self._repair()
        words, old, old_size = self._words, self._offset(digest), 0
        if old is not None:
            if not overwrite:
                return self._value(old)
            key, old_size = self._key(old), self._head(old)[0]  # like dict, keep the key as first given
        size = _RECORD.size + len(key) + len(value)
        if not self._afford(size - old_size):
            raise FullError(self.budget.refusal(self.segment, self._wanted))
        if (row := self._table.insert(digest, self._afford)) is None:
            failure = self._table.failure
            raise FullError(Refusal.of(failure) if failure else self.budget.refusal(self.segment, self._wanted))
        try:
            offset = self._append([_RECORD.pack(size, home_of(digest), len(key)), key, value])
        except OSError as error:
            raise FullError(Refusal.of(error.errno)) from error
        except struct.error as error:
            raise FullError(Refusal("a key may take 4 GB", "Use a shorter key")) from error
        words[SERIAL] += 1
        if old is None:
            self._table.words[row + _ORDER] = words[SERIAL]
        self._point(row, offset + 1, old is None, size - old_size)
        self._clean(old_size)
        return None

    @locked
    def pop(self, digest: bytes, with_value: bool) -> tuple[Buffer, Buffer] | None:
        """Remove the key, and return it with its value. None if it is not there."""
        self._repair()
        row, offset = self._table.find(digest), self._offset(digest)
        if row is None or offset is None:
            return None
        result = self._key(offset), self._value(offset) if with_value else b""
        size = self._head(offset)[0]
        self._words[SERIAL] += 1
        self._point(row, 0, -1, -size)
        self._clean(size)
        return result

    @locked
    def pop_last(self) -> tuple[Buffer, Buffer] | None:
        rows = self._living_rows()
        if not len(rows):
            return None
        return self.pop(struct.pack("<qq", *rows[rows[:, _ORDER].argmax(), :CELL].tolist()), True)

    @locked
    def clear(self) -> None:
        words = self._words
        words[SERIAL] += 1
        words[DIRTY] = 1
        self._table.clear()
        words[TAIL] = words[DATA_END]
        words[ENTRIES] = words[BYTES] = words[DIRTY] = 0
        system.punch(self.segment.data, 0, words[DATA_END])

    def _afford(self, more: int) -> bool:
        self._words[CREDIT] = max(0, self._words[CREDIT])  # a refusal raises here, so it must be current
        self._wanted = self._words[BYTES] + self._table.size() + more
        return self.budget.allows(self.segment, self._wanted - more, more)

    def _point(self, row: int, cell: int, more_entries: int, more_bytes: int) -> None:
        words = self._words
        words[DIRTY] = 1
        self._table.words[row + CELL] = cell
        words[ENTRIES] += more_entries
        words[BYTES] += more_bytes
        words[DIRTY] = 0

    def _repair(self) -> None:
        if self._words[DIRTY]:
            cells = self._living_rows()[:, CELL].tolist()
            self._words[ENTRIES] = len(cells)
            self._words[BYTES] = sum(self._head(cell - 1)[0] for cell in cells)
            self._words[DIRTY] = 0

    def _clean(self, garbage_made: int) -> None:
        words = self._words
        start = words[TAIL]
        stop = min(words[DATA_END], start + _EFFORT * garbage_made)
        while words[TAIL] < stop and words[DATA_END] - words[TAIL] > words[BYTES] * 1.25 + _SLACK:
            tail = words[TAIL]
            size, home, _ = self._head(tail)
            if (row := self._table.holding(tail + 1, home)) is not None:
                try:
                    self._table.words[row + CELL] = self._append([system.read_at(self.segment.data, size, tail)]) + 1
                except OSError:
                    break
            words[TAIL] = tail + size
        system.punch(self.segment.data, start // PAGE * PAGE, words[TAIL] // PAGE * PAGE)

    def _append(self, parts: list[Buffer]) -> int:
        offset = self._words[DATA_END]
        system.write_at(self.segment.data, parts, offset)
        self._words[DATA_END] = offset + sum(map(len, parts))
        return offset

    def _living_rows(self) -> "np.typing.NDArray[np.int64]":
        rows = self._table.rows()
        return rows[np.flatnonzero(rows[:, CELL])]

    def _offset(self, digest: bytes) -> int | None:
        row = self._table.find(digest)
        cell = 0 if row is None else self._table.words[row + CELL]
        return cell - 1 if cell else None

    def _head(self, offset: int) -> tuple[int, int, int]:
        return _RECORD.unpack(system.read_at(self.segment.data, _RECORD.size, offset))

    def _key(self, offset: int) -> Buffer:
        return system.read_at(self.segment.data, self._head(offset)[2], offset + _RECORD.size)

    def _value(self, offset: int) -> Buffer:
        size, _, key_size = self._head(offset)
        skipped = _RECORD.size + key_size
        return system.read_at(self.segment.data, size - skipped, offset + skipped)
