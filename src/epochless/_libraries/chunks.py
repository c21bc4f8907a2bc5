"""Slices of an array that is compressed in chunks, from blocks that are each decoded once."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from epochless._libraries.decoding import LARGEST_WHOLE, Decodes, Made, Recipe, Source, box_of

Place = tuple[int, ...]  # of a block, among the blocks
Span = tuple[int, slice, slice]  # along one dimension: a block, what is wanted of it, and where that goes


def read(
    files: Decodes, real: Any, key: Any, block: Place, recipe: Recipe, source_of: Callable[[Place], Source | None]
) -> Any:
    """`real` is the array's `__getitem__`."""
    shape, dtype = real.__self__.shape, real.__self__.dtype
    size = math.prod(block) * dtype.itemsize
    if (box := box_of(key, shape)) is None or dtype.kind not in "biufc" or dtype.metadata or size > LARGEST_WHOLE:
        return NotImplemented
    wanted = [each if isinstance(each, range) else range(each, each + 1) for each in box]
    result = np.empty(tuple(map(len, wanted)), dtype)

    def fill(place: Place, part: tuple[slice, ...], into: tuple[slice, ...]) -> None:
        starts = [number * length for number, length in zip(place, block, strict=True)]

        def take(meta: Any, array: Any) -> None:
            result[into] = array[part]

        def only_the_part() -> Made:
            pairs = zip(starts, part, strict=True)
            result[into] = real(tuple(slice(start + each.start, start + each.stop, each.step) for start, each in pairs))
            return Made(None)

        def decode() -> Made:
            if not files.has_room(size):
                return only_the_part()
            array = real(tuple(slice(start, start + length) for start, length in zip(starts, block, strict=True)))
            take(None, array)
            return Made(None, 0, lambda: (None, array))

        source = source_of(place)
        only_the_part() if source is None else files.read(source, (*recipe, block, place), take, decode)

    for spans in itertools.product(*map(_spans, wanted, block)):
        fill(*zip(*spans, strict=True))
    return result.reshape([len(each) for each in box if isinstance(each, range)])


def _spans(wanted: range, length: int) -> Iterator[Span]:
    done = 0
    while done < len(wanted):
        number, start = divmod(wanted[done], length)
        count = min(len(wanted) - done, len(range(start, length, wanted.step)))
        yield number, slice(start, start + (count - 1) * wanted.step + 1, wanted.step), slice(done, done + count)
        done += count
