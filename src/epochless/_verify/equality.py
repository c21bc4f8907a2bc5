"""Whether two values of one sample are equal, however their parts were shared, packed or lazily loaded."""

import copyreg
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from epochless import _codec as codec
from epochless._codec import images
from epochless._fast import pixels
from epochless._watch import kinds
from epochless._watch.kinds import Kind


def are_equal(this: Any, that: Any) -> bool:
    return _equal(this, that, {})


def _equal(this: Any, that: Any, seen: dict[tuple[int, int], Any]) -> bool:
    this, that = (pixels.unpack(each).real() if pixels.kind_in(each) else each for each in (this, that))
    if this is that or (id(this), id(that)) in seen:
        return True
    seen[id(this), id(that)] = this, that
    cls = type(this)
    if cls is not type(that):
        return False
    if kinds.kind_of(cls) is Kind.ATOM or isinstance(this, numbers.Number):
        return kinds.same_atom(this, that)
    if isinstance(this, set | frozenset):
        return bool(this == that)
    ours, theirs = _parts(this), _parts(that)
    if ours is None or theirs is None:
        return codec.encode(this) == codec.encode(that)
    return len(ours) == len(theirs) and all(_equal(one, other, seen) for one, other in zip(ours, theirs, strict=True))


def _parts(value: Any) -> list[Any] | None:
    """None for a value that counts by its bytes."""
    if isinstance(value, torch.Tensor):  # a subclass's metadata may hold the addresses of objects
        plain = torch.Tensor.as_subclass(value, torch.Tensor)
        return [codec.encode(plain.contiguous() if plain.layout is torch.strided else plain)]
    if isinstance(value, np.ndarray):
        return (
            [value.shape, value.tolist()] if value.dtype.hasobject else [str(value.dtype), value.shape, value.tobytes()]
        )
    if images.is_image(value):
        return [value.mode, value.size, value.tobytes(), value.getpalette()]
    if isinstance(value, list | tuple | Mapping):
        return [*value.keys(), *value.values()] if isinstance(value, Mapping) else list(value)
    if kinds.kind_of(type(value)) is not Kind.OBJECT or type(value) in copyreg.dispatch_table:
        return None
    reduced = value.__reduce_ex__(4)
    return None if isinstance(reduced, str) else [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
