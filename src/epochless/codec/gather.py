"""Building a batch straight from encoded samples, one copy per field, without building the samples.

The result is what `default_collate` gives for the decoded samples, or None where that is not certain.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from epochless.codec import arrays, flat
from epochless.codec.flat import Field, Layout
from epochless.store.system import Buffer, Bytes

# Memory of that many bytes in which a batch's field is best built, or None if any will do.
Allocate = Callable[[int], Bytes | None]

_NARROW = 256  # bytes per row up to which joining slices beats copying them one by one


class Rows(Protocol):
    """Encoded samples, wherever they lie."""

    def __len__(self) -> int: ...
    def first(self) -> memoryview: ...
    def each(self) -> Sequence[memoryview]: ...

    def all_start_with(self, head: bytes) -> bool: ...

    def take(self, offset: int, size: int, out: Bytes | None) -> Bytes:
        """Bytes `offset` to `offset + size` of each row, end to end, in `out` if it is given."""


class ScatteredRows:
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

    def __len__(self) -> int:
        return len(self._offsets)

    def first(self) -> memoryview:
        data, start = self._window.data, self._offsets.item(0)
        return data[start : start + int.from_bytes(data[start - 8 : start], "little")]

    def each(self) -> Sequence[memoryview]:
        data, ends = self._window.data, self._offsets + self._window.view(np.int64)[(self._offsets >> 3) - 1]
        return [data[start:end] for start, end in zip(self._offsets.tolist(), ends.tolist(), strict=True)]

    def all_start_with(self, head: bytes) -> bool:
        return self.take(0, len(head), None).tobytes() == head * len(self._offsets)

    def take(self, offset: int, size: int, out: Bytes | None) -> Bytes:
        starts = len(self._window) - offset - size + 1
        if starts * size >= 2**63 or size >= 2**31:  # beyond what a shape or a dtype can express
            return ScatteredRows(self.each()).take(offset, size, out)
        if out is None:
            return np.ndarray(starts, _row_type(size), self._window, offset, 1)[self._offsets].view(np.uint8)
        # NumPy's take() would first copy the whole window.
        source = torch.from_numpy(self._window).as_strided((starts, size), (1, 1), offset)
        torch.index_select(source, 0, torch.from_numpy(self._offsets), out=torch.from_numpy(out.reshape(-1, size)))
        return out


@functools.lru_cache(256)
def _row_type(size: int) -> "np.dtype[np.void]":
    return np.dtype((np.void, size))


def gather(rows: Rows, allocate: Allocate) -> Any:
    layout = flat.layout_of(rows.first())
    build = None if layout is None else _builder_of(layout)
    return build(rows, allocate) if layout and build and rows.all_start_with(layout.head) else None


Builder = Callable[[Rows, Allocate], Any]


@functools.lru_cache(256)
def _builder_of(layout: Layout) -> Builder | None:
    return _builder(layout.root, list) if _can_gather(layout.root) else None


def _can_gather(field: Field) -> bool:
    if field.kind in flat.CONTAINERS:
        return all(map(_can_gather, field.children))
    if field.order is not None and len(field.shape) > 3:  # stacking may keep these channels-last
        return False
    if field.kind in (flat.ARRAY, flat.SCALAR):
        return np.dtype(field.dtype) in arrays.TORCH_DTYPES
    return field.kind != flat.NONE


def _builder(field: Field, strings: type) -> Builder:
    if field.kind == flat.DICT:
        named = [(key, _builder(child, list)) for key, child in zip(field.keys, field.children, strict=True)]
        return lambda rows, allocate: {key: build(rows, allocate) for key, build in named}
    if field.kind in flat.CONTAINERS:
        builders = [_builder(child, tuple) for child in field.children]
        return lambda rows, allocate: [build(rows, allocate) for build in builders]
    if field.kind in (flat.TEXT, flat.BYTES):
        return lambda rows, allocate: strings(map(field.read, rows.each()))
    dtype = getattr(torch, field.dtype) if field.kind == flat.TENSOR else arrays.TORCH_DTYPES[np.dtype(field.dtype)]

    def build(rows: Rows, allocate: Allocate) -> torch.Tensor:
        shape, size = (len(rows), *field.shape), len(rows) * field.size
        if field.order is None and size:
            return arrays.tensor_over(rows.take(field.offset, field.size, allocate(size)), dtype, shape)
        batch = empty(shape, dtype, allocate)
        if field.order is not None:
            order = (0, *(dimension + 1 for dimension in field.order))
            batch.copy_(arrays.tensor_over(rows.take(field.offset, field.size, None), dtype, shape, order))
        return batch

    return build


def empty(shape: arrays.Shape, dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    memory = allocate(torch.Size(shape).numel() * dtype.itemsize)
    return (
        torch.empty(shape, dtype=dtype, device=arrays.CPU)
        if memory is None
        else arrays.tensor_over(memory, dtype, shape)
    )
