"""Fingerprints of what a pass has delivered. Checkpoints hold them, so their definition is part of that format.

They are running CRCs, which go on from their own value, and do not depend on where one batch ends.
"""

import array
import dataclasses
import numbers
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_WIDEST = 32  # items that are looked at in each container of a stream's sample
_DEEPEST = 6


def of_indices(indices: Any, before: int) -> int:
    if isinstance(indices, torch.Tensor | np.ndarray):
        indices = indices.tolist()
    try:
        return zlib.crc32(array.array("q", indices), before)
    except (TypeError, OverflowError):  # a dataset's keys may be anything
        for key in indices if isinstance(indices, Iterable) else ():
            before = _of_key(key, before)
        return before


def _of_key(key: Any, before: int) -> int:
    if isinstance(key, torch.Tensor | np.ndarray | np.generic):
        key = key.tolist()
    if isinstance(key, int) and -(2**63) <= key < 2**63:
        return of_indices([key], before)
    if isinstance(key, list | tuple | range):
        return of_indices(key, before)
    return _of_value(key, before, _DEEPEST)[0]


def of_samples(samples: list[Any], before: int) -> int | None:
    """Of a stream's batch, by its first and last sample. None if nothing in them can be read."""
    before, readable = _of_value(samples[:1] + samples[1:][-1:], before, _DEEPEST)
    return before if readable else None


def _of_value(value: Any, before: int, depth: int) -> tuple[int, bool]:
    """Only what is the same in every process, so no address and no set."""
    if isinstance(value, str | numbers.Number | slice):
        data: Any = str(value).encode(errors="replace")
    elif isinstance(value, bytes):
        data = value
    elif isinstance(value, torch.Tensor) and _is_plain(value):
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = value.tobytes()
    else:
        readable = False
        for item in _inside(value) if depth else ():
            before, found = _of_value(item, before, depth - 1)
            readable |= found
        return before, readable
    return zlib.crc32(xxhash.xxh3_64_digest(data), before), True


def _is_plain(tensor: torch.Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not odd and tensor.numel() > 0


def _inside(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(value[:: len(value) // _WIDEST + 1]) if isinstance(value, list | tuple) else []
