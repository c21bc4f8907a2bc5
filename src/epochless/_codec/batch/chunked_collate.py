"""The default batch of samples that are made a few at a time.

Each run's large tensors are copied into the batch before the next run is made. That one then reuses their memory,
which is still in the processor's cache, and a crop does not keep its whole image alive.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch

from epochless._codec import arrays
from epochless._codec.batch import gather
from epochless._codec.batch.gather import Allocate
from epochless._system.stopwatch import TRANSFORMS

_LARGE = 2**15  # bytes
_CONTAINERS = tuple, list, dict
_FORM = attrgetter("dtype", "shape")


class Deferred:
    """In a sample, a tensor that has not been made yet, so that it can be made in its place in the batch."""

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def shape(self) -> arrays.Shape:
        raise NotImplementedError

    @property
    def may_defer(self) -> bool:
        """Whether the default batch of such values is a plain tensor."""
        raise NotImplementedError

    def write(self, out: Any) -> None:
        """Into a contiguous array, as `arrays.elements_of` gives it."""
        raise NotImplementedError

    def real(self) -> Any:
        raise NotImplementedError


def collate_chunks(chunks: Iterator[list[Any]], count: int, collate: Callable[[Any], Any], allocate: Allocate) -> Any:
    """What `collate`, which is torch's default, gives for all `count` samples. Empties the runs."""
    chunk = next(chunks)
    stacks = _Stacks(chunk[0], count, allocate)
    while stacks.take(chunk):
        if len(stacks.rests) == count:
            return stacks.batch(collate)
        chunk = next(chunks)
    return collate([*stacks.samples(), *map(_made, itertools.chain(chunk, itertools.chain.from_iterable(chunks)))])


class _Stacks:
    """The batch's large fields, filled as the samples come."""

    def __init__(self, first: Any, count: int, allocate: Allocate) -> None:
        self.rests: list[dict[Any, Any]] = []  # each sample's parts, with 0 in the place of those that are stacked
        self._kind = type(first)
        self._held: list[tuple[int, Any, torch.Tensor]] = []  # something else has these too, and may yet change them
        self._stacks = {
            place: gather.empty((count, *part.shape), part.dtype, allocate)
            for place, part in _parts(first).items()
            if isinstance(part, Deferred) or (_are_plain([part]) and part.nbytes >= _LARGE)
        }

    def take(self, chunk: list[Any]) -> bool:
        """False, with nothing changed, if a sample is unlike the first."""
        if not self._stacks or set(map(type, chunk)) != {self._kind}:
            return False
        start, rests = len(self.rests), list(map(_parts, chunk))
        if not all(_fit([parts.get(place) for parts in rests], stack) for place, stack in self._stacks.items()):
            return False
        originals = []
        for place, stack in self._stacks.items():
            _copy([parts[place] for parts in rests], stack[start : start + len(rests)])
            for row, parts in enumerate(rests, start):
                if not isinstance(parts[place], Deferred):
                    originals.append((row, place, weakref.ref(parts[place])))
                parts[place] = 0
        chunk.clear()
        self.rests += rests
        self._held += [(row, place, tensor) for row, place, ref in originals if (tensor := ref()) is not None]
        return True

    def batch(self, collate: Callable[[Any], Any]) -> Any:
        if self._held:
            return collate(self.samples())
        if self._kind not in _CONTAINERS:
            return self._stacks[0]
        batch = collate(list(map(self._whole, self.rests)))
        for place, stack in self._stacks.items():
            batch[place] = stack
        return batch

    def samples(self) -> list[Any]:
        for row, parts in enumerate(self.rests):
            parts.update({place: stack[row] for place, stack in self._stacks.items()})
        for row, place, tensor in self._held:
            self.rests[row][place] = tensor
        return list(map(self._whole, self.rests))

    def _whole(self, parts: dict[Any, Any]) -> Any:
        return _made(_joined(self._kind, parts))


def _parts(sample: Any) -> dict[Any, Any]:
    kind = type(sample)
    if kind is tuple or kind is list:
        return dict(enumerate(sample))
    return dict(sample) if kind is dict else {0: sample} if kind is torch.Tensor or isinstance(sample, Deferred) else {}


def _joined(kind: type, parts: dict[Any, Any]) -> Any:
    return parts if kind is dict else kind(parts.values()) if kind in _CONTAINERS else parts[0]


def _made(sample: Any) -> Any:
    parts = _parts(sample)
    made = {place: part.real() for place, part in parts.items() if isinstance(part, Deferred)}
    return _joined(type(sample), parts | made) if made else sample


def _fit(parts: list[Any], stack: torch.Tensor) -> bool:
    tensors = [part for part in parts if not isinstance(part, Deferred)]
    return (not tensors or _are_plain(tensors)) and set(map(_FORM, parts)) == {(stack.dtype, stack.shape[1:])}


def _are_plain(parts: list[Any]) -> bool:
    """Stacking may keep more than three dimensions channels-last."""
    if set(map(type, parts)) != {torch.Tensor} or set(map(arrays.traits_of, parts)) != {arrays.PLAIN}:
        return False
    return parts[0].ndim <= 3 or all(map(torch.Tensor.is_contiguous, parts))


def _copy(tensors: list[Any], out: torch.Tensor) -> None:
    """torch's threads would draw the memory that is about to be reused into other cores' caches."""
    if any(isinstance(tensor, Deferred) for tensor in tensors):
        with TRANSFORMS:
            for at, (row, tensor) in enumerate(zip(arrays.elements_of(out), tensors, strict=True)):
                tensor.write(row) if isinstance(tensor, Deferred) else out[at].copy_(tensor)
    elif torch.get_num_threads() == 1 or any(
        tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr() for tensor in tensors
    ):
        torch.stack(tensors, out=out)
    else:
        for row, tensor in zip(arrays.elements_of(out), tensors, strict=True):
            row[...] = arrays.elements_of(tensor)
