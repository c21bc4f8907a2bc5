"""Building a batch straight from encoded samples, one copy per field, without building the samples.

The result is what `default_collate` gives for the decoded samples, or None where that is not certain.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from epochless.codec import arrays, flat
from epochless.codec.flat import Field
from epochless.store.system import Buffer, Bytes

Allocate = Callable[[arrays.Shape, torch.dtype], torch.Tensor]

_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
}
_NARROW = 256  # bytes per row up to which NumPy's indexing, with its extra copy, beats a call into torch


class Rows(Protocol):
    """Encoded samples, wherever they lie."""

    def __len__(self) -> int: ...
    def first(self) -> memoryview: ...
    def each(self) -> Sequence[memoryview]: ...
    def shortest(self) -> int: ...
    def copy(self, offset: int, size: int, out: memoryview) -> None:
        """Put bytes `offset` to `offset + size` of each row end to end in `out`."""


class ScatteredRows:
    def __init__(self, rows: Sequence[Buffer]) -> None:
        self._rows = [memoryview(row) for row in rows]

    def __len__(self) -> int:
        return len(self._rows)

    def first(self) -> memoryview:
        return self._rows[0]

    def each(self) -> Sequence[memoryview]:
        return self._rows

    def shortest(self) -> int:
        return min(map(len, self._rows))

    def copy(self, offset: int, size: int, out: memoryview) -> None:
        span = slice(offset, offset + size)
        if size <= _NARROW:
            out[:] = b"".join([row[span] for row in self._rows])
            return
        for start, row in zip(range(0, len(out), size), self._rows, strict=True):
            out[start : start + size] = row[span]


class WindowRows:
    """Rows in one mapping, each with its length in the 8 aligned bytes before it."""

    def __init__(self, window: Bytes, offsets: NDArray[np.int64]) -> None:
        self._window, self._offsets = window, offsets
        self._lengths = window.view(np.int64)[(offsets >> 3) - 1]

    def __len__(self) -> int:
        return len(self._offsets)

    def first(self) -> memoryview:
        return self._window.data[self._offsets[0] : self._offsets[0] + self._lengths[0]]

    def each(self) -> Sequence[memoryview]:
        data = self._window.data
        starts, ends = self._offsets.tolist(), (self._offsets + self._lengths).tolist()
        return [data[start:end] for start, end in zip(starts, ends, strict=True)]

    def shortest(self) -> int:
        return int(self._lengths.min())

    def copy(self, offset: int, size: int, out: memoryview) -> None:
        # Seen as overlapping rows that start at every byte, the window makes a gather one indexing operation.
        starts = len(self._window) - offset - size + 1
        if size <= _NARROW:
            everywhere = np.ndarray(starts, f"V{size}", self._window, offset, 1)
            out[:] = everywhere[self._offsets].view(np.uint8).data
        elif starts * size < 2**63:
            source = torch.from_numpy(self._window).as_strided((starts, size), (1, 1), offset)
            target = torch.from_numpy(np.ndarray((len(self), size), np.uint8, out))
            torch.index_select(source, 0, torch.from_numpy(self._offsets), out=target)
        else:
            ScatteredRows(self.each()).copy(offset, size, out)


def gather(rows: Rows, allocate: Allocate) -> Any:
    layout = flat.layout_of(rows.first())
    if layout is None or rows.shortest() < layout.end or not _can_gather(layout.root):
        return None
    heads = bytearray(len(layout.head) * len(rows))
    rows.copy(0, len(layout.head), memoryview(heads))
    if heads != layout.head * len(rows):
        return None
    return _gather(layout.root, rows, allocate, list)


def _can_gather(field: Field) -> bool:
    if field.kind in (flat.TUPLE, flat.LIST, flat.DICT):
        return all(map(_can_gather, field.children))
    if field.order is not None and len(field.shape) > 3:  # stacking may keep these channels-last
        return False
    if field.kind in (flat.ARRAY, flat.SCALAR):
        return np.dtype(field.dtype) in _DTYPES
    return field.kind != flat.NONE


def _gather(field: Field, rows: Rows, allocate: Allocate, strings: type) -> Any:
    if field.kind == flat.DICT:
        return {
            key: _gather(child, rows, allocate, list) for key, child in zip(field.keys, field.children, strict=True)
        }
    if field.kind in (flat.TUPLE, flat.LIST):
        return [_gather(child, rows, allocate, tuple) for child in field.children]
    if field.kind in (flat.TEXT, flat.BYTES):
        return strings(map(field.read, rows.each()))
    dtype = getattr(torch, field.dtype) if field.kind == flat.TENSOR else _DTYPES[np.dtype(field.dtype)]
    shape = (len(rows), *field.shape)
    batch = target = allocate(shape, dtype)
    if field.order is not None:
        order = (0, *(dimension + 1 for dimension in field.order))
        target = torch.empty_strided(shape, arrays.strides_of(shape, order), dtype=dtype, device=arrays.CPU)
    if field.size:
        rows.copy(field.offset, field.size, arrays.borrow(target.data_ptr(), field.size * len(rows)))
    return batch if target is batch else batch.copy_(target)
