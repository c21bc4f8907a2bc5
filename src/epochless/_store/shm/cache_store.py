"""A cache's store in shared memory: append-only, with each key loaded once.

    index file   | header | one cell for each index below `dense` | hash table for other keys |
    data file    | length | value | padding to 8 bytes, or after a large value to 64 | length | value | ...

The cells count against the budget. If they would take too much of it, there are none, and indices are hashed too.
A cell is 0, the offset of a value, or minus the ticket of whoever is loading it. A claim needs no
clean-up: it is void as soon as its ticket's lock is free, whether the holder finished, raised or died.

Values are copied outside the lock and published last, and no offset is ever used twice. Space that is
given back reads as zeros, so GENERATION rises first and a reader confirms it after copying. A writer
confirms INVALIDATIONS instead, which does not rise when an entry is only replaced.
"""

import contextlib
import errno
import os
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from epochless._store.shm.budget import Budget, Refusal
from epochless._store.shm.hash_table import CELL, Table
from epochless._store.shm.segment import (
    BYTES,
    CHECKS,
    CREDIT,
    DATA_END,
    DERIVED,
    DIFFERENCES,
    DIRTY,
    ENTRIES,
    FULL,
    GENERATION,
    HAS_FILES,
    HEADER,
    HITS,
    INDEXING,
    INVALIDATIONS,
    MAKERS,
    MISSES,
    NOT_STORED,
    OUTDATINGS,
    PASSED,
    PAUSED,
    PLAIN,
    RETIRED,
    SERIAL,
    SETTLED,
    TAIL,
    USED,
    VOUCHED,
    VOUCHED_END,
    Segment,
    locked,
)
from epochless._system import posix as system
from epochless._system import ulimits
from epochless._system.posix import ALIGNED_FROM, LINE, PAGE, Buffer, Bytes

Key = int | bytes  # an index below `dense`, or a 16-byte digest
Offsets = NDArray[np.int64]
Entry = tuple[Key, int, int]  # with its value's offset and its footprint

MOST_DENSE = 2**28  # beyond this, a sparsely used array of cells would cost more than hashing
_SMALLEST_WINDOW = 2**28
_FREE_TABLE = 2**17  # bytes outside the budget, so that even a store without room can hold claims
_FREE_CELLS = 2**20  # likewise: those of 131,072 samples
_BY_CELLS, _BY_HASH = 1, 2
_READ_AHEAD = 2**17  # bytes past the last value that a gather may read, so the file must reach that far
_GROWTH = 2**22
_MOST_WASTE = 2**24
_MOST_REASONS = 8
_MANY = 32  # keys from which NumPy is faster than a loop
_LENGTH = struct.Struct("<q")
_PADDING = bytes(LINE)


@dataclass
class Claim:
    """The outcome of asking for some keys. Release it in a `finally`."""

    ticket: int = 0
    generation: int = 0
    invalidations: int = 0
    found: dict[Key, int] = field(default_factory=dict)
    mine: list[Key] = field(default_factory=list)
    awaited: list[Key] = field(default_factory=list)


class MemoryStore:
    """A cache's entries in shared memory: found, claimed, published and never overwritten."""

    def __init__(self, segment: Segment, dense: int, budget: Budget) -> None:
        self.segment, self.dense, self.budget = segment, dense, budget
        self._words = segment.words
        self._cells = self._open_cells()
        self._hashes_all = not len(self._cells)
        self._cells_end = _end_of_cells(len(self._cells))
        self._cell_words = self._cells.data
        self._table = Table(segment, self._cells_end, width=3)
        self._window: Bytes = np.zeros(0, np.uint8)
        self.unmapped = False  # the values do not fit in this process's address space, so each is read by a call
        self._room = 0, 0.0  # how much it may hold as memory was at the latest look, and when the next is due
        self._failure: int | None = None  # the error number behind the latest refusal, if it was not the budget's
        self.beside: Callable[[], int] = int  # the bytes of another store that count against the budget
        self._wanted = 0  # otherwise, what the store would have held

    @locked
    def _open_cells(self) -> Offsets:
        words, index, end = self._words, self.segment.index, _end_of_cells(self.dense)
        if not words[INDEXING]:
            indexing = _BY_HASH
            if self.dense and self.segment.fault is None and self._can_afford_cells(8 * self.dense):
                with contextlib.suppress(OSError):
                    system.grow(index, end, claim_from=0)
                    indexing = _BY_CELLS
            words[INDEXING] = indexing
        if words[INDEXING] == _BY_HASH:
            return np.zeros(0, np.int64)
        return system.map_file(index, end)[HEADER:].view(np.int64)[: self.dense]

    def _can_afford_cells(self, size: int) -> bool:
        """Even a read makes a page of them real, so they are counted in full from the start."""
        if size <= _FREE_CELLS:
            return True
        limit = self.budget.limit
        return (limit is None or size <= limit // 2) and size <= min(self.budget.room() // 4, ulimits.largest_mapping())

    @locked
    def find(self, keys: Sequence[Key] | Offsets) -> tuple[int, Any]:
        """The generation, and each key's cell: an array for an array of indices, otherwise a list."""
        if not isinstance(keys, np.ndarray):
            return self._words[GENERATION], [self._cell(key) for key in keys]
        cells = np.array(list(map(self._cell, keys.tolist())), np.int64) if self._hashes_all else self._cells[keys]
        return self._words[GENERATION], cells

    @locked
    def confirm(self, generation: int, hits: int) -> bool:
        """Whether what was read since `generation` is whole. If so, count the hits."""
        if self._words[GENERATION] != generation:
            return False
        self._words[HITS] += hits
        return True

    @locked
    def count(self, counts: Mapping[int, int]) -> None:
        for word, count in counts.items():
            self._words[word] += count

    def counter(self, word: int) -> int:
        return self._words[word]

    @locked
    def reset_counts(self) -> None:
        for word in HITS, MISSES, CHECKS, *range(NOT_STORED, NOT_STORED + _MOST_REASONS):
            self._words[word] = 0

    @property
    def invalidations(self) -> int:
        return self._words[INVALIDATIONS]

    @property
    def has_files(self) -> bool:
        return bool(self._words[HAS_FILES])

    def note_files(self) -> None:
        self._words[HAS_FILES] = 1

    def vouch(self, end: int) -> None:
        self._words[VOUCHED_END] = end

    def is_vouched_for(self, cells: Any) -> bool:
        return bool((cells[cells.argmax()] if isinstance(cells, np.ndarray) else max(cells)) < self._words[VOUCHED_END])

    @locked
    def note_a_difference(self, invalidations: int) -> int | None:
        """How many there have been, or None if this one has been dealt with. Several processes may find the same one.
        `invalidations` are those at which its entry was read."""
        words = self._words
        if invalidations < words[SETTLED]:
            return None
        words[DIFFERENCES] += words[SETTLED] >= 0
        words[SETTLED] = -1
        self.clear()
        return words[DIFFERENCES]

    @locked
    def settle(self) -> None:
        """Once no tier has the entries that differed."""
        self._words[SETTLED] = self._words[INVALIDATIONS]
        self._words[OUTDATINGS] += 1

    @locked
    def stop_caching(self, reason: int, remark: str, outdates: bool) -> bool:
        """True for the first to do so. `outdates`: what it has served may have been wrong."""
        if is_first := not self._words[PLAIN]:
            self.segment.remark, self._words[PLAIN] = remark, reason
            self._words[OUTDATINGS] += outdates
        return is_first

    def window(self) -> Bytes | None:
        """The data file, mapped far enough for every offset that this thread has been given. None if `unmapped`."""
        window, end = self._window, self._words[DATA_END] + _READ_AHEAD
        if len(window) >= end:
            return window
        window = self._window = np.zeros(0, np.uint8)  # first, so that the addresses are free again
        if not self.unmapped:
            size = min(max(_SMALLEST_WINDOW, 8 << end.bit_length()), ulimits.largest_mapping() // PAGE * PAGE)
            with contextlib.suppress(OSError):
                if size >= end:
                    window = self._window = system.map_file(self.segment.data, size)
                    return window
        self.unmapped = True
        return None

    def values(self, offsets: Sequence[int]) -> list[memoryview]:
        if (window := self.window()) is None:
            spans = zip(self._lengths(offsets), offsets, strict=True)
            return [memoryview(system.read_at(self.segment.data, *span)) for span in spans]
        data, length = window.data, _LENGTH.unpack_from
        return [data[offset : offset + length(data, offset - 8)[0]] for offset in offsets]

    def mean_size(self) -> int:
        return self._words[BYTES] // max(1, self._words[ENTRIES])

    def awaited(self) -> int:
        """The bytes that the missing samples are expected to take."""
        return self.mean_size() * max(0, self.dense - self._words[ENTRIES]) if self.admitting else 0

    def any_value(self) -> bytes:
        """Of an index. It may be torn, or empty."""
        return bytes(self.values([cell])[0]) if (cell := int(self._cells.max(initial=0))) else b""

    def _lengths(self, offsets: Sequence[int]) -> list[int]:
        if self.window() is None:
            return [_LENGTH.unpack(system.read_at(self.segment.data, 8, offset - 8))[0] for offset in offsets]
        return list(map(len, self.values(offsets)))

    @locked
    def claim(self, claim: Claim, keys: Sequence[Key], patient: bool) -> None:
        """Sort distinct keys into those that are here, those to load now and those that another is loading."""
        words = self._words
        claim.generation, claim.invalidations = words[GENERATION], words[INVALIDATIONS]
        claim.ticket = words[SERIAL] = words[SERIAL] + 1
        self.segment.hold_ticket(claim.ticket)
        if len(keys) >= _MANY and set(map(type, keys)) == {int} and not (words[RETIRED] or self._hashes_all):
            indices = np.array(keys)
            if not self._cells[indices].any():  # as in most of a first pass
                claim.mine += keys
                self._cells[indices] = -claim.ticket
                return
        alive: dict[int, bool] = {}
        for key in keys:
            cell = self._cell(key)
            if cell < 0 and cell not in alive:
                alive[cell] = patient and self.segment.worth_waiting_for(-cell)
            if cell > 0:
                claim.found[key] = cell
            elif cell and alive[cell]:
                claim.awaited.append(key)
            else:
                claim.mine.append(key)
                if not words[RETIRED]:
                    self._set_cell(key, -claim.ticket)

    def release(self, claim: Claim) -> None:
        if claim.ticket:
            self.segment.drop_ticket(claim.ticket)
            if hashed := claim.mine if self._hashes_all else [key for key in claim.mine if isinstance(key, bytes)]:
                self._unclaim(hashed, claim.ticket)

    @locked
    def _unclaim(self, keys: Sequence[Key], ticket: int) -> None:
        """Void claims harm nobody, but their rows would make the table grow."""
        for key in keys:
            if self._cell(key) == -ticket:
                self._set_cell(key, 0)

    @property
    def admitting(self) -> bool:
        return not (self._words[RETIRED] or self._words[PAUSED] or self._words[PLAIN] or self.budget.limit == 0)

    @property
    def full(self) -> bool:
        return bool(self._words[FULL])

    @property
    def paused(self) -> bool:
        return bool(self._words[PAUSED])

    @property
    def retired(self) -> bool:
        return bool(self._words[RETIRED])

    def publish(self, claim: Claim, items: Sequence[tuple[Key, Sequence[Buffer]]], makers: int = 0) -> int:
        """Store loaded values, each given in parts. Returns for how many there was room."""
        written = self._write([parts for _, parts in items])
        if written is None:
            return 0
        start, end, places = written
        entries = [(key, *place) for (key, _), place in zip(items, places, strict=True) if place is not None]
        if not self._commit(claim, entries, start, end, makers):
            self._failed(self._table.failure)
            return 0
        return len(entries)

    def add_note(self, data: Buffer) -> int | None:
        """A value without a key, which lasts until the store is cleared. Returns its offset, if there was room."""
        written = self._write([[data]])
        return written and written[2][0] and written[2][0][0]

    def has_note(self, offset: int) -> bool:
        return offset > self._words[TAIL]

    def add_derived(self, key: bytes, data: Buffer) -> None:
        """A note with a key. It is no entry, which its cell shows by being odd."""

        def index(offset: int) -> None:
            if self.has_note(offset) and not self._cell(key) and self._set_cell(key, offset + 1):
                self._words[DERIVED] += _footprint(len(data))

        if offset := self.add_note(data):
            self.segment.with_lock(index, offset)

    def derived(self, key: bytes) -> bytes | None:
        generation, (cell,) = self.find([key])
        data = bytes(self.values([cell - 1])[0]) if cell > 0 else None
        return data if data and self.confirm(generation, 0) else None

    def _write(self, values: list[Sequence[Buffer]]) -> tuple[int, int, list[tuple[int, int] | None]] | None:
        """Where they start and end, and the offset and footprint of each that had room."""
        lengths = [sum(map(len, parts)) for parts in values]
        sizes = list(map(_footprint, lengths))
        try:
            start, admitted = self._reserve(sizes)
        except OSError as error:
            return self._failed(error.errno)
        written: list[Buffer] = []
        places, end = list[tuple[int, int] | None](), start
        for parts, length, size, has_room in zip(values, lengths, sizes, admitted, strict=True):
            places.append((end + 8, size) if has_room else None)
            if has_room:
                written += _LENGTH.pack(length), *parts, _PADDING[: size - 8 - length]
                end += size
        try:
            system.write_at(self.segment.data, written, start)
        except OSError as error:  # a full disk under the temporary file
            self.segment.with_lock(self._free, start, end)
            return self._failed(error.errno)
        return start, end, places

    @locked
    def _failed(self, code: int | None) -> None:
        self._failure, self._words[FULL] = code, 1

    def refusal(self) -> Refusal:
        """Why `publish` has just refused a value."""
        return Refusal.of(self._failure) if self._failure else self.budget.refusal(self.segment, self._wanted)

    @locked
    def _reserve(self, sizes: list[int]) -> tuple[int, list[bool]]:
        """Where the values start, and which of them have room."""
        words, held = self._words, self._held()
        start = end = words[DATA_END] + (-words[DATA_END] % LINE if sizes[0] > ALIGNED_FROM else 0)
        total, largest = sum(sizes), ulimits.largest_file()
        last = largest - _READ_AHEAD
        self._failure, self._wanted = errno.EFBIG if start + total > last else None, held + total
        if self._failure is None and self.budget.has_credit(self.segment, held, total):
            admitted, end = [True] * len(sizes), start + total
        else:
            admitted = []
            for size in sizes:
                admitted.append(end + size <= last and self.budget.allows(self.segment, held + end - start, size))
                end += size * admitted[-1]
        if end > start and os.fstat(self.segment.data).st_size < end + _READ_AHEAD:
            system.grow(self.segment.data, min(largest, ((end + _READ_AHEAD) // _GROWTH + 1) * _GROWTH))
        words[DATA_END] = end
        words[USED] += end - start
        words[FULL] = not all(admitted)
        return start, admitted

    @locked
    def _commit(self, claim: Claim, entries: list[Entry], start: int, end: int, makers: int) -> bool:
        words = self._words
        if words[INVALIDATIONS] != claim.invalidations:  # invalidated meanwhile: the values may be out of date
            self._free(start, end)
            return True
        indexed = True
        words[MAKERS] |= makers
        words[DIRTY] += 1
        for key, offset, size in entries:
            if self._cell(key) <= 0 and self._set_cell(key, offset):
                words[ENTRIES] += 1
                words[BYTES] += size
            else:
                indexed = indexed and self._cell(key) > 0
                self._free(offset - 8, offset - 8 + size)
        words[DIRTY] -= 1
        return indexed

    @locked
    def discard(self, keys: Sequence[Key]) -> None:
        self._words[INVALIDATIONS] += 1
        self._remove(keys)
        if not self._words[ENTRIES]:
            self.clear()

    @locked
    def drop(self, cells: Mapping[Key, int]) -> None:
        """Entries whose files have changed, unless they have been replaced. Loads under way are still stored."""
        words = self._words
        self._remove([key for key, cell in cells.items() if self._cell(key) == cell])
        words[FULL] = 0
        if words[USED] - words[DERIVED] > 2 * words[BYTES] + _MOST_WASTE:  # small values share their pages, which stay
            self.clear()

    def _remove(self, keys: Sequence[Key]) -> None:
        words = self._words
        words[GENERATION] += 1
        words[DIRTY] += 1
        offsets = set()
        for key in keys:
            if cell := self._cell(key):
                self._set_cell(key, 0)
                offsets.add(cell)
        runs: list[list[int]] = []
        ordered = sorted(offset for offset in offsets if offset > 0)
        for offset, length in zip(ordered, self._lengths(ordered), strict=True):
            if not runs or runs[-1][1] != offset - 8:
                runs.append([offset - 8, offset - 8])
            runs[-1][1] += _footprint(length)
        words[ENTRIES] -= len(ordered)
        words[BYTES] -= sum(end - start for start, end in runs)
        words[DIRTY] -= 1
        for start, end in runs:
            self._free(start, end)

    @locked
    def clear(self) -> None:
        words = self._words
        words[GENERATION] += 1
        words[INVALIDATIONS] += 1
        words[DIRTY] += 1
        words[PASSED] = words[MAKERS] = words[VOUCHED] = words[VOUCHED_END] = 0
        self._table.clear()
        if system.FALLBACK or not system.punch(self.segment.index, HEADER, self._cells_end):
            self._cells[:] = 0
        words[TAIL] = words[DATA_END]
        words[ENTRIES] = words[BYTES] = words[DERIVED] = words[USED] = words[FULL] = words[DIRTY] = 0
        system.punch(self.segment.data, 0, -(-words[DATA_END] // PAGE) * PAGE)

    @locked
    def leave(self, shared: bool) -> None:
        """This process is done. The memory goes back at once, though forked children still hold the files,
        if this process was the last user or created the store for itself and its children."""
        if self.segment.leave() if shared else self.segment.creator == os.getpid():
            self._words[RETIRED] = 1
            self.clear()

    @locked
    def pause(self, paused: bool) -> None:
        self._words[PAUSED] = paused

    @locked
    def counters(self) -> tuple[int, int, int, int]:
        """Hits, misses, entries and bytes."""
        words = self._words
        if words[DIRTY]:
            cells = np.concatenate([self._cells, self._table.rows()[:, CELL]])
            lengths = self._lengths(cells[(cells > 0) & (cells % 2 == 0)].tolist())
            words[ENTRIES], words[BYTES] = len(lengths), sum(map(_footprint, lengths))
            words[DIRTY] = 0
        return words[HITS], words[MISSES], words[ENTRIES], words[BYTES]

    def _held(self) -> int:
        index = max(0, self._cells.nbytes - _FREE_CELLS) + max(0, self._table.size() - _FREE_TABLE)
        return self._words[USED] + index + self.beside()

    def has_room(self, size: int) -> bool:
        """As far as can be told without reserving it."""
        limit, words, self._wanted = self.budget.limit, self._words, self._held() + size
        if not self.admitting or (limit is not None and self._wanted > limit):
            return False
        if words[CREDIT] < size and time.monotonic() >= self._room[1]:
            self._room = self.budget.room() + words[USED], time.monotonic() + 0.1
        return words[CREDIT] >= size or words[USED] + size <= self._room[0]

    def _afford_table(self, more: int) -> bool:
        if self._table.size() + more <= _FREE_TABLE or self.budget.allows(self.segment, self._held(), more):
            return True
        self._wanted = self._held() + more
        return False

    def _free(self, start: int, end: int) -> None:
        """Only whole pages can go back, so only they stop counting against the budget."""
        counted = start >= self._words[TAIL]
        start, end = -(-start // PAGE) * PAGE, end // PAGE * PAGE
        if start < end and system.punch(self.segment.data, start, end) and counted:
            self._words[USED] -= end - start

    def _cell(self, key: Key) -> int:
        if isinstance(key, int):
            if not self._hashes_all:
                return self._cell_words[key]
            key = _digest_of(key)
        row = self._table.find(key)
        return 0 if row is None else self._table.words[row + CELL]

    def _set_cell(self, key: Key, cell: int) -> bool:
        if isinstance(key, int):
            if not self._hashes_all:
                self._cell_words[key] = cell
                return True
            key = _digest_of(key)
        row = self._table.insert(key, self._afford_table)
        if row is not None:
            self._table.words[row + CELL] = cell
        return row is not None


def _end_of_cells(count: int) -> int:
    return -(-(HEADER + 8 * count) // PAGE) * PAGE


def _digest_of(index: int) -> bytes:
    return xxhash.xxh3_128_digest(_LENGTH.pack(index), seed=1)  # no other key is made with that seed


def _footprint(length: int) -> int:
    return 8 + length + -(8 + length) % (LINE if length >= ALIGNED_FROM else 8)
