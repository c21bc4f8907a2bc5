"""Many encoded samples, and the fastest ways to copy a part of each."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from epochless._codec import flat
from epochless._system.posix import LINE, Buffer, Bytes

_THREADED = 2**21  # bytes from which a copy gains from torch's threads
_LONGEST_PIECE = 2**15 - 1
_NARROW = 256  # bytes per row up to which joining slices beats copying them one by one


class Rows(Protocol):
    """Encoded samples, wherever they lie."""

    def __len__(self) -> int: ...
    def first(self) -> memoryview: ...
    def each(self) -> Sequence[memoryview]: ...

    def all_start_with(self, head: bytes) -> bool: ...

    def heads(self) -> list[bytes]:
        """Each row's `flat.head_of`."""

    def joined(self, offsets: list[int], sizes: list[int]) -> bytearray:
        """A part of each row, end to end."""

    def take(self, offset: int, size: int, out: Bytes | None) -> Bytes:
        """Bytes `offset` to `offset + size` of each row, end to end, in `out` if it is given."""


class ScatteredRows:
    """Rows that each lie in a buffer of their own."""

    def __init__(self, rows: Sequence[Buffer]) -> None:
        self._rows = [memoryview(row) for row in rows]

    def __len__(self) -> int:
        return len(self._rows)

    def first(self) -> memoryview:
        return self._rows[0]

    def each(self) -> Sequence[memoryview]:
        return self._rows

    def all_start_with(self, head: bytes) -> bool:
        return b"".join([row[: len(head)] for row in self._rows]) == head * len(self._rows)

    def heads(self) -> list[bytes]:
        return list(map(flat.head_of, self._rows))

    def joined(self, offsets: list[int], sizes: list[int]) -> bytearray:
        spans = zip(self._rows, offsets, sizes, strict=True)
        return bytearray().join([row[offset : offset + size] for row, offset, size in spans])

    def take(self, offset: int, size: int, out: Bytes | None) -> Bytes:
        out = np.empty(size * len(self._rows), np.uint8) if out is None else out
        span, target = slice(offset, offset + size), out.data
        if size <= _NARROW:
            target[:] = b"".join([row[span] for row in self._rows])
        else:
            for start, row in zip(range(0, len(out), size), self._rows, strict=True):
                target[start : start + size] = row[span]
        return out


class WindowRows:
    """Rows in one mapping, each with its length in the 8 aligned bytes before it. The mapping can be read for
    64 KiB past any row, which is the longest head.

    Seen as overlapping rows that start at every byte, the window makes a gather one indexing operation.
    """

    def __init__(self, window: Bytes, offsets: NDArray[np.int64]) -> None:
        self._window, self._offsets = window, offsets
        self._each: list[memoryview] | None = None

    def __len__(self) -> int:
        return len(self._offsets)

    def first(self) -> memoryview:
        data, start = self._window.data, self._offsets.item(0)
        return data[start : start + int.from_bytes(data[start - 8 : start], "little")]

    def each(self) -> Sequence[memoryview]:
        if self._each is None:
            self._each = self._spans(self._offsets, self._window.view(np.int64)[(self._offsets >> 3) - 1])
        return self._each

    def heads(self) -> list[bytes]:
        sizes = self.take(0, 2, None).view("<u2").astype(np.intp)[:, None] + 2
        width = int(sizes.max())
        heads = self.take(0, width, None).reshape(-1, width) * (np.arange(width) < sizes)
        listed: list[bytes] = heads.view(f"S{width}").ravel().tolist()  # without the zeros; no head ends in one
        return listed

    def joined(self, offsets: list[int], sizes: list[int]) -> bytearray:
        return bytearray().join(self._spans(self._offsets + offsets, sizes))

    def _spans(self, starts: NDArray[np.int64], sizes: NDArray[np.int64] | list[int]) -> list[memoryview]:
        data = self._window.data
        return [data[start:end] for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def all_start_with(self, head: bytes) -> bool:
        return self.take(0, len(head), None).tobytes() == head * len(self._offsets)

    def take(self, offset: int, size: int, out: Bytes | None) -> Bytes:
        starts = len(self._window) - offset - size + 1
        if starts * size >= 2**63 or size >= 2**31:  # beyond what a shape or a dtype can express
            return ScatteredRows(self.each()).take(offset, size, out)
        threaded = size * len(self._offsets) >= _THREADED and torch.get_num_threads() > 1
        if out is None and not threaded:
            return np.ndarray(starts, _row_type(size), self._window, offset, 1)[self._offsets].view(np.uint8)
        out = _aligned(size * len(self._offsets)) if out is None else out
        piece = _piece_of(size)
        offsets = self._offsets if piece == size else (self._offsets[:, None] + np.arange(0, size, piece)).ravel()
        # NumPy's take() would first copy the whole window.
        source = torch.from_numpy(self._window).as_strided((starts + size - piece, piece), (1, 1), offset)
        torch.index_select(source, 0, torch.from_numpy(offsets), out=torch.from_numpy(out.reshape(-1, piece)))
        return out


def _aligned(size: int) -> Bytes:
    memory = np.empty(size + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + size]


@functools.lru_cache(256)
def _piece_of(size: int) -> int:
    """torch shares short rows out among its threads and calls memcpy, but wakes them all for each long one."""
    fewest = -(-size // _LONGEST_PIECE)
    pieces = [size // count for count in range(fewest, 8 * fewest) if size % count == 0]
    return size if fewest == 1 else min(pieces, key=lambda piece: piece % LINE > 0, default=size)


@functools.lru_cache(256)
def _row_type(size: int) -> "np.dtype[np.void]":
    return np.dtype((np.void, size))
