"""Building a batch straight from encoded samples, one copy per field, without building the samples.

The result is what `default_collate` gives for the decoded samples, or None where that is not certain.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from epochless._codec import arrays, flat
from epochless._codec.batch.rows import Rows
from epochless._codec.flat import Field, Layout
from epochless._system.posix import Bytes

# Memory of that many bytes in which a batch's field is best built, or None if any will do.
Allocate = Callable[[int], Bytes | None]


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
