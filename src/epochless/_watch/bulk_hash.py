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
    """One digest of many arrays."""

    digest: bytes
    size: int  # in bytes
    shared: bool  # some are in shared memory


def hash_plain(found: list[Any], locator: Locator, shared_too: bool) -> Hashed | None:
    """Of plain tensors and NumPy arrays. None unless each is one block of numbers in memory."""
    tensors = [array for array in found if type(array) is torch.Tensor]
    others = [array for array in found if type(array) is not torch.Tensor]
    if not (_plain_tensors(tensors) and _plain_arrays(others)):
        return None
    addresses, sizes = list(map(torch.Tensor.data_ptr, tensors)), list(map(attrgetter("nbytes"), tensors))
    places = locator.places(addresses) if tensors else set()
    if places is None:
        return None
    places |= {
        locator.locate(array).place for array in {id(array.base): array for array in others if array.size}.values()
    }
    if places - {Place.PRIVATE, Place.SHARED if shared_too else Place.PRIVATE}:
        return None
    forms = map(attrgetter("dtype", "shape"), found)
    state = xxhash.xxh3_128(repr([(form, len(list(run))) for form, run in itertools.groupby(forms)]).encode())
    blocks = itertools.chain(map(arrays.borrow, addresses, sizes), others)
    state.update(b"".join(map(xxhash.xxh3_128_digest, blocks)))
    return Hashed(state.digest(), sum(sizes) + sum(map(attrgetter("nbytes"), others)), Place.SHARED in places)


def _plain_tensors(tensors: list[torch.Tensor]) -> bool:
    return (
        set(map(arrays.traits_of, tensors)) <= {arrays.PLAIN}
        and not any(map(vars, tensors))
        and all(map(torch.Tensor.is_contiguous, tensors))
        and not any(map(torch.Tensor.is_conj, tensors))
        and not any(map(torch.Tensor.is_neg, tensors))
    )


def _plain_arrays(found: "list[np.ndarray[Any, Any]]") -> bool:
    return set(map(attrgetter("dtype.kind"), found)) <= set("biufc") and all(
        map(attrgetter("flags.c_contiguous"), found)
    )
