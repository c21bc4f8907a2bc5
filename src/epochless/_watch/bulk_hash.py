"""Hashing thousands of small arrays at once: each question is put to all of them in one call."""

import itertools
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from epochless._codec import arrays
from epochless._watch.buffers import Locator, Place


class Hashed(NamedTuple):
    digest: bytes
    size: int


def hash_plain(found: list[Any], locator: Locator, allowed: set[Place]) -> Hashed | None:
    """Of plain tensors and NumPy arrays. None unless each is one block of numbers, in an allowed place."""
    tensors = [array for array in found if type(array) is torch.Tensor]
    others = [array for array in found if type(array) is not torch.Tensor]
    if not (_plain_tensors(tensors) and _plain_arrays(others, locator, allowed)):
        return None
    addresses, sizes = list(map(torch.Tensor.data_ptr, tensors)), list(map(attrgetter("nbytes"), tensors))
    places = locator.places(addresses) if tensors else set()
    if places is None or not places <= allowed:
        return None
    forms = map(attrgetter("dtype", "shape"), found)
    state = xxhash.xxh3_128(repr([(form, len(list(run))) for form, run in itertools.groupby(forms)]).encode())
    blocks = itertools.chain(map(arrays.borrow, addresses, sizes), others)
    state.update(b"".join(map(xxhash.xxh3_128_digest, blocks)))
    return Hashed(state.digest(), sum(sizes) + sum(map(attrgetter("nbytes"), others)))


def _plain_tensors(tensors: list[torch.Tensor]) -> bool:
    return (
        set(map(arrays.traits_of, tensors)) <= {arrays.PLAIN}
        and not any(map(vars, tensors))
        and all(map(torch.Tensor.is_contiguous, tensors))
        and not any(map(torch.Tensor.is_conj, tensors))
        and not any(map(torch.Tensor.is_neg, tensors))
    )


def _plain_arrays(found: "list[np.ndarray[Any, Any]]", locator: Locator, allowed: set[Place]) -> bool:
    one_for_each_base = {id(array.base): array for array in found if array.size}
    return (
        set(map(attrgetter("dtype.kind"), found)) <= set("biufc")
        and all(map(attrgetter("flags.c_contiguous"), found))
        and all(locator.locate(array).place in allowed for array in one_for_each_base.values())
    )
