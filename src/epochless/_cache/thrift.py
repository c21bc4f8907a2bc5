"""Holding an image as its file's bytes, where storage is slow and the pixels of all samples will not fit.

The bytes save the waiting for a tenth of the room. They take an array's place only if decoding them gives that array.
"""

import collections
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from epochless._cache.scope import Use
from epochless._cache.tiered import TieredCache
from epochless._codec import images
from epochless._codec.compressed import DECODERS, Compressed
from epochless._fast import pixels
from epochless._store.shm.segment import ENTRIES
from epochless._system.signals import ignoring_failure

_SLOW = 0.002  # seconds of waiting in a load
_LEAST = 2**12  # bytes of an image
_UNDER_WAY = 8  # loads that may not have been stored yet
_SPARE = 1.15  # times the room that the remaining files are expected to take


class Thrift:
    """For one cache in one process."""

    def __init__(self, tiered: TieredCache) -> None:
        self._tiered, self._decoders = tiered, list(DECODERS)
        self._waits, self._sizes = collections.deque[float](maxlen=5), collections.deque[int](maxlen=64)

    def is_wanted(self, uses: list[Use], waited: float, computed: float) -> bool:
        """The pixels are held for as long as that leaves room for the files of all other samples."""
        store, files, size = self._tiered.store, sum(use.source.size for use in uses), sum(use.size for use in uses)
        if not (files and store.dense and self._tiered.far is None and size > 2 * files):
            return False
        self._waits.append(waited)
        self._sizes.append(files)
        if (wait := statistics.median_low(self._waits)) < _SLOW or wait / files < (wait + computed) / size:
            return False
        rest = (store.dense - store.counter(ENTRIES)) * statistics.mean(self._sizes) * _SPARE
        return not store.has_room(_UNDER_WAY * size + int(rest))

    def shrunk(self, value: Any, uses: list[Use], depth: int = 5) -> Any:
        if images.is_image(value):
            packed = pixels.pack(value)
            smaller = value if packed is value else self.shrunk(packed, uses)
            is_compressed = type(smaller) is dict and type(smaller[pixels.PIL]) is Compressed
            return smaller[pixels.PIL].as_an_image(images.besides_pixels(value)) if is_compressed else value
        if type(value) in (tuple, list, dict) and depth and len(value) <= 16:
            items = [self.shrunk(item, uses, depth - 1) for item in (value.values() if type(value) is dict else value)]
            return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)
        is_an_image = type(value) is np.ndarray and value.dtype == np.uint8 and value.flags.c_contiguous
        return (is_an_image and value.size >= _LEAST and self._compressed(value, uses)) or value

    def _compressed(self, array: Any, uses: list[Use]) -> Compressed | None:
        for use in (use for use in uses if use.size in (array.size, array.size // 3)):
            for name in list(self._decoders):
                with ignoring_failure():
                    data = use.source.data or Path(str(use.source.name)).read_bytes()
                    if np.array_equal((found := Compressed(bytes(data), name, array.shape)).array(), array):
                        self._decoders.sort(key=name.__ne__)
                        return found
        return None
