"""A hash table from 16-byte digests to words, in a segment's index file. Use it under the segment's lock.

    row   | key, low half | key, high half | cell | more words, if the store asks for them |

Probing is linear. A low half of 0 marks a free row and is written last; a cell of 0 marks a deleted key.
A table of c rows starts at row 2c or 3c, so the one word TABLE tells both place and size, and a rebuilt
table takes over in one write. Death at any instant therefore leaves a valid table.
"""

import errno
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from epochless._store.shm.segment import ENTRIES, TABLE, TABLE_FILL, Segment
from epochless._system import posix as system
from epochless._system import ulimits

CELL = 2
_SMALLEST = 64
_FULLEST = 0.85
_halves = struct.Struct("<qq").unpack


class Table:
    """Maps 16-byte keys to cells, inside a segment's index file."""

    def __init__(self, segment: Segment, base: int, width: int) -> None:
        self._segment, self._base, self._width = segment, base, width
        self._start = 0
        self._capacity = 0
        self._counted = 0, -1, 0  # a place and a number of entries, and the capacity that they were found to need
        self.failure: int | None = None  # the error number, if that is why the table last failed to grow
        self._rows: NDArray[np.int64] = np.zeros((0, width), np.int64)
        self.words = self._rows.reshape(-1).data

    def rows(self) -> NDArray[np.int64]:
        self._follow()
        return self._rows

    def size(self) -> int:
        return self.rows().nbytes

    def find(self, key: bytes) -> int | None:
        """Where the key's row starts in `words`."""
        row = self._probe(key)
        return row if row is not None and self.words[row] else None

    def insert(self, key: bytes, afford: Callable[[int], bool]) -> int | None:
        """Like `find`, but adds the key. None if the table must grow and `afford(more bytes)` says no."""
        row = self._probe(key)
        if row is not None and self.words[row]:
            return row
        header = self._segment.words
        if row is None or header[TABLE_FILL] >= self._capacity * _FULLEST:
            return self.insert(key, afford) if self._rebuild(afford) else None
        low, high = _halves(key)
        header[TABLE_FILL] += 1
        self.words[row + 1] = high
        self.words[row] = low | 1
        return row

    def holding(self, cell: int, home: int) -> int | None:
        """The row with this cell, given `home_of` its key."""
        self._follow()
        words, width, mask = self.words, self._width, self._capacity - 1
        slot = home & mask
        while self._capacity and words[slot * width]:
            if words[slot * width + CELL] == cell:
                return slot * width
            slot = (slot + 1) & mask
        return None

    def clear(self) -> None:
        start = self._segment.words[TABLE]
        self._segment.words[TABLE] = 0
        system.punch(self._segment.index, *self._extent(start))

    def _probe(self, key: bytes) -> int | None:
        self._follow()
        if not self._capacity:
            return None
        low, high = _halves(key)
        low |= 1
        words, width, mask = self.words, self._width, self._capacity - 1
        slot: int = high & mask
        while (found := words[slot * width]) and (found != low or words[slot * width + 1] != high):
            slot = (slot + 1) & mask
        return slot * width

    def _extent(self, start: int) -> tuple[int, int]:
        first = self._base + start * self._width * 8
        return first, first + _capacity(start) * self._width * 8

    def _map(self, start: int) -> NDArray[np.int64]:
        first, end = self._extent(start)
        skipped = first - first % system.PAGE
        memory = system.map_file(self._segment.index, end - skipped, offset=skipped)
        return memory[first - skipped :].view(np.int64).reshape(-1, self._width)

    def _follow(self) -> None:
        start = self._segment.words[TABLE]
        if start != self._start:
            self._start = -1  # until all of the below is done
            self._rows = self._map(start) if start else np.zeros((0, self._width), np.int64)
            self.words = self._rows.reshape(-1).data
            self._capacity = len(self._rows)
            self._start = start

    def _rebuild(self, afford: Callable[[int], bool]) -> bool:
        old, self.failure = self._start, self._segment.fault
        state = old, self._segment.words[ENTRIES]
        if self._counted[:2] != state:  # a table that cannot grow is asked to for every key
            self._counted = *state, _capacity_for(int(np.count_nonzero(self._rows[:, CELL])))
        capacity = self._counted[2]
        if self.failure or not afford((capacity - self._capacity) * self._width * 8):
            return False
        start = 3 * capacity if old == 2 * capacity else 2 * capacity
        first, end = self._extent(start)
        try:
            if end - first > ulimits.largest_mapping():
                raise OSError(errno.ENOMEM, "no room to map the table")
            system.grow(self._segment.index, end, claim_from=first)
            rows = self._map(start)
        except OSError as error:
            self.failure = error.errno
            return False
        self._counted = 0, -1, 0
        kept = self._rows[:, CELL] != 0
        if _capacity_for(int(np.count_nonzero(kept))) > capacity:  # claims have come since they were counted
            return self._rebuild(afford)
        rows[:] = 0
        _place(self._rows[kept], rows)
        header = self._segment.words
        header[TABLE_FILL] = capacity  # if we die here, the next insert rebuilds again
        header[TABLE] = start
        header[TABLE_FILL] = int(np.count_nonzero(kept))
        system.punch(self._segment.index, *self._extent(old))
        return True


def home_of(key: bytes) -> int:
    """The 32 bits of a key that decide where probing starts, in any table that fits a machine's memory."""
    return int.from_bytes(key[8:12], "little")


def _capacity_for(keys: int) -> int:
    capacity = _SMALLEST
    while keys > capacity * _FULLEST * 0.6:
        capacity *= 2
    return capacity


def _capacity(start: int) -> int:
    return 1 << (start.bit_length() - 2) if start else 0


def _place(kept: NDArray[np.int64], rows: NDArray[np.int64]) -> None:
    """Put rows where probing finds them: in order of their home slots, each at home or right after the last."""
    homes = kept[:, 1] & (len(rows) - 1)
    order = np.argsort(homes)
    ranks = np.arange(len(kept))
    slots = np.maximum.accumulate(homes[order] - ranks) + ranks
    inside = slots < len(rows)
    rows[slots[inside]] = kept[order[inside]]
    wrapped = kept[order[~inside]]
    rows[np.flatnonzero(rows[:, 0] == 0)[: len(wrapped)]] = wrapped
