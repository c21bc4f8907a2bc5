"""Decoding many samples field by field, which lets one call into torch make all the tensors of a ragged field."""

from operator import attrgetter
from typing import Any

import torch

from epochless import _codec as codec
from epochless._codec import flat
from epochless._codec.batch.rows import Rows
from epochless._codec.flat import Field

_FEW = 8  # samples; fewer are decoded faster one by one
_SMALL = 2**14  # bytes of a sample up to which one more copy costs less than a call into torch
_ROOT, _SKELETON, _OFFSET, _SIZE = map(attrgetter, ("root", "skeleton", "offset", "size"))


def decode_all(rows: Rows) -> list[Any]:
    """The same as decoding each."""
    if len(rows) >= _FEW and len(rows.first()) <= _SMALL and all(heads := rows.heads()):
        layouts = list(map(flat.layout_with, heads))
        if len(set(map(_SKELETON, layouts))) == 1:
            return _column(list(map(_ROOT, layouts)), rows)
    return list(map(codec.decode, rows.each()))


def _column(fields: list[Field], rows: Rows) -> list[Any]:
    first = fields[0]
    if first.children:
        columns = [_column([field.children[at] for field in fields], rows) for at in range(len(first.children))]
        values = zip(*columns, strict=True)
        if first.kind == flat.DICT:
            return [dict(zip(first.keys, items, strict=True)) for items in values]
        return list(values if first.kind == flat.TUPLE else map(list, values))
    if first.kind == flat.TENSOR and len(first.shape) == 1 and first.size:
        dtype, sizes = getattr(torch, first.dtype), list(map(_SIZE, fields))
        whole = torch.frombuffer(rows.joined(list(map(_OFFSET, fields)), sizes), dtype=dtype)
        split: Any = torch.split_with_sizes_copy  # its stub says that it returns None
        return list(split(whole, [field.shape[0] for field in fields]))
    return [field.read(row) for field, row in zip(fields, rows.each(), strict=True)]
