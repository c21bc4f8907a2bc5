"""Noticing that cuts hold one file several times: for several indices, in several caches, or beside its own entry.

A cut whose loads do little but decode then gives way to the level *calls*, which holds each file once. The first files
to fall on each row of a fixed table stand for all. Rows are written without a lock, since a torn one costs no sample.
"""

import contextlib
from typing import Any

import numpy as np
import xxhash

from epochless._cache.decoded import FileStore
from epochless._cache.scope import Use
from epochless._cache.tiered import TieredCache
from epochless._plan.reasons import Reason, Refusal
from epochless._store.shm import segment as segments
from epochless._store.shm.cache_store import Key
from epochless._store.shm.segment import DECODING_LOADS, ENTRIES, LOADS, NOTED_BYTES, WASTED_BYTES
from epochless._system import posix as system

_ROWS = 2**14
_FILE, _HOLDER, _ENTRY, _BYTES = range(4)
_ALLOWED = 1.2  # times a file's decoded size
_WHOLE = 0.9  # likewise, from which an entry counts as holding the file itself
_LEAST_WASTE, _SHARE = 2**16, 0.1
_LITTLE = 0.001  # seconds, beside half of the time for decoding

HELD_BY_FILE = Refusal(Reason.BY_FILE, "several entries would hold the same file", True)


class Duplicates:
    """For one cache in one process."""

    def __init__(self, tiered: TieredCache, shared: FileStore) -> None:
        self._tiered, self._table = tiered, np.zeros((0, 4), np.int64)
        with contextlib.suppress(OSError):
            if shared.holders is not None:
                system.grow(shared.holders.data, _ROWS * 32)
                self._table = system.map_file(shared.holders.data, _ROWS * 32).view(np.int64).reshape(_ROWS, 4)

    def note(self, key: Key, size: int, seconds: float | None, uses: list[Use]) -> None:
        """Of a load that is stored. Bytes that it has fetched itself count for nothing: it would fetch them again.
        `seconds` is None for one that was slowed by the search for routes."""
        uses = list({use.key: use for use in uses if isinstance(use.source.name, str) and use.size}.values())
        if not uses or not len(self._table):
            return
        decoding, total, tiered = sum(use.seconds for use in uses), sum(use.size for use in uses), self._tiered
        counts = {} if seconds is None else {LOADS: 1, DECODING_LOADS: int(seconds - decoding < _LITTLE + decoding / 2)}
        found = [self._note(use, _number(repr(key)), size * use.size // total) for use in uses]
        counts |= {NOTED_BYTES: sum(each[0] for each in found), WASTED_BYTES: sum(each[1] for each in found)}
        tiered.store.count(counts)
        words = tiered.segment.words
        if _mostly_decodes(tiered) and words[WASTED_BYTES] > max(_LEAST_WASTE, _SHARE * words[NOTED_BYTES]):
            others = {each[2] for each in found if each[2] is not None and _mostly_decodes(each[2])}
            for each in tiered, *others:
                each.step_down(HELD_BY_FILE)

    def _note(self, use: Use, entry: int, size: int) -> tuple[int, int, TieredCache | None]:
        """The bytes that the table has noted, those of them that are wasted, and another cache that holds them."""
        file, mine = int.from_bytes(use.key[:8], "little") >> 1, _holder_of(self._tiered)
        row, is_whole = self._table[file % _ROWS], size >= _WHOLE * use.size
        if use.is_in_memory and is_whole:
            return size, size, None
        noted, holder, latest, held = row.tolist()
        other = None if holder in (0, mine) else _living(holder)
        if holder != mine and other is None:
            row[:] = file, mine, entry, size
            return size, 0, None
        if noted != file or (other is None and latest == entry):
            return 0, 0, None
        if other is None:
            row[_ENTRY], row[_BYTES] = entry, held + size
            return size, size * (held + size > _ALLOWED * use.size), None
        is_a_copy = is_whole and held >= _WHOLE * use.size and not self._tiered.storage.portable
        return size, size * is_a_copy, other if is_a_copy else None


def _mostly_decodes(tiered: TieredCache) -> bool:
    words = tiered.segment.words
    return 2 * words[DECODING_LOADS] > words[LOADS]


def _holder_of(tiered: TieredCache) -> int:
    return _number(f"{tiered.segment.name} {tiered.store.invalidations}")


def _living(holder: int) -> Any:
    users = (user for segment in segments.open_here() if segment.words[ENTRIES] for user in list(segment.users))
    return next((user for user in users if isinstance(user, TieredCache) and _holder_of(user) == holder), None)


def _number(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1
