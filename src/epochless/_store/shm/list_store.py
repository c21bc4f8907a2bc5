"""A sequence of values in shared memory that is written once.

    data file    | value | value | ...
    index file   | header | 0 | end of the first value | end of the second | ...

Reads go through pread, not a mapping, so reading everything adds no page to a process.
"""

import array
import itertools
import struct
from collections.abc import Iterable

from epochless._store.shm.budget import Refusal
from epochless._store.shm.segment import BYTES, ENTRIES, HEADER, Segment, locked
from epochless._system import posix as system
from epochless._system.posix import Buffer

_BOUNDS = struct.Struct("qq")
_VALUES_PER_WRITE = 512


class PackedStore:
    """A `SharedList`'s items, written once."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._length = 0

    def __len__(self) -> int:
        if not self._length:
            self._length = self.segment.with_lock(self.segment.words.__getitem__, ENTRIES)
        return self._length

    @locked
    def fill(self, values: Iterable[Buffer]) -> bool:
        """Write the values, unless there are some already. ENTRIES is set last, so a death leaves it empty."""
        if self.segment.words[ENTRIES]:
            return False
        values, count, end = iter(values), 0, 0
        while group := list(itertools.islice(values, _VALUES_PER_WRITE)):
            bounds = array.array("q", itertools.accumulate(map(len, group), initial=end))
            self._write(self.segment.data, group, end)
            self._write(self.segment.index, [bounds.tobytes()], HEADER + 8 * count)
            count, end = count + len(group), bounds[-1]
        self.segment.words[BYTES] = end
        self.segment.words[ENTRIES] = count
        return True

    def _write(self, fd: int, parts: list[Buffer], offset: int) -> None:
        code = self.segment.fault
        if code is None:
            try:
                return system.write_at(fd, parts, offset)
            except OSError as error:
                code = error.errno
        cause, remedy = Refusal.of(code)
        raise OSError(code, f"A SharedList has no room for its items ({cause}). {remedy}, or use a plain list.")

    def get(self, index: int) -> Buffer:
        start, end = _BOUNDS.unpack(system.read_at(self.segment.index, _BOUNDS.size, HEADER + 8 * index))
        return system.read_at(self.segment.data, end - start, start)
