"""Decoding many samples field by field, which lets one call into torch make all the tensors of a ragged field."""

from collections.abc import Sequence
from typing import Any

import torch

from epochless import codec
from epochless.codec import flat
from epochless.codec.flat import Field

_FEW = 8  # samples; fewer are decoded faster one by one
_SMALL = 2**14  # bytes of a sample up to which one more copy costs less than a call into torch


def decode_all(rows: Sequence[memoryview]) -> list[Any]:
    """The same as decoding each."""
    if len(rows) >= _FEW and len(rows[0]) <= _SMALL:
        layouts: list[Any] = list(map(flat.layout_of, rows))
        if None not in layouts and len({layout.skeleton for layout in layouts}) == 1:
            return _column([layout.root for layout in layouts], rows)
    return list(map(codec.decode, rows))


def _column(fields: list[Field], rows: Sequence[memoryview]) -> list[Any]:
    first = fields[0]
    if first.children:
        columns = [_column([field.children[at] for field in fields], rows) for at in range(len(first.children))]
        values = zip(*columns, strict=True)
        if first.kind == flat.DICT:
            return [dict(zip(first.keys, items, strict=True)) for items in values]
        return list(values if first.kind == flat.TUPLE else map(list, values))
    pairs = zip(fields, rows, strict=True)
    if first.kind == flat.TENSOR and len(first.shape) == 1 and first.size:
        joined = bytearray().join([row[field.offset : field.offset + field.size] for field, row in pairs])
        whole = torch.frombuffer(joined, dtype=getattr(torch, first.dtype))
        split: Any = torch.split_with_sizes_copy  # its stub says that it returns None
        return list(split(whole, [field.shape[0] for field in fields]))
    return [field.read(row) for field, row in pairs]
