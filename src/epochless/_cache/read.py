"""One read of a cached dataset: indices to keys, misses to the source, and what runs after the cache."""

import array
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from epochless._cache.keys import key_of, normalised
from epochless._cache.owner import CacheOwner
from epochless._cache.probes import Probes, RandomSourceError
from epochless._cache.tiered import Gathered, SampleChunks, TieredCache
from epochless._cache.transform_split import TransformSplitter
from epochless._codec.batch.chunked_collate import collate_chunks
from epochless._codec.batch.gather import Allocate
from epochless._store.shm.cache_store import Key

_VECTORISED_FROM = 8  # indices; fewer are looked up faster one by one


@dataclass(slots=True)
class Read:
    """What one call of a cached dataset reads with, fixed at its start."""

    source: Any
    tiered: TieredCache | None  # None: the cache is closed, or out of this process's reach
    owner: CacheOwner | None  # None in a worker
    probes: Probes
    splitter: TransformSplitter | None
    after: Callable[..., Any] | None
    with_index: bool
    batched: bool  # through __getitems__

    def samples(self, indices: Sequence[Any]) -> list[Any]:
        samples: Any = self._samples(indices, None)
        return _listed(samples)

    def batch(self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate) -> Gathered:
        """`collate` is torch's default."""
        samples = self._samples(indices, allocate)
        if isinstance(samples, Gathered):
            return samples
        batch = (
            collate(samples) if isinstance(samples, list) else collate_chunks(samples, len(indices), collate, allocate)
        )
        return Gathered(batch, warm=False)

    def _samples(self, indices: Sequence[Any], allocate: Allocate | None) -> list[Any] | SampleChunks | Gathered:
        """With `allocate`, their default batch instead if it can be gathered directly."""
        indices, keys = self._keys(indices)
        splitter = self.splitter
        if self.tiered is None or keys is None:
            return self._finished(self._uncached(indices), indices, None)
        untouched = (
            allocate is not None and self.after is None and (splitter is None or splitter.has_no_transforms(indices))
        )
        samples = self._cached(self.tiered, indices, keys, allocate if untouched else None)
        if isinstance(samples, Gathered):
            return samples
        if splitter is not None and self.batched and splitter.finishes_batches():
            return self._finished(splitter.finish_batch(_listed(samples)), indices, None)
        if isinstance(samples, list):
            return self._finished(samples, indices, splitter)
        return self._finished_chunks(samples, indices)

    def _finished_chunks(self, chunks: SampleChunks, indices: list[Any]) -> SampleChunks:
        start = 0
        for chunk in chunks:
            end = start + len(chunk)
            chunk[:] = self._finished(
                chunk, indices[start:end], self.splitter
            )  # in place, so that its reader can empty it
            start = end
            yield chunk

    def _finished(self, samples: list[Any], indices: list[Any], splitter: TransformSplitter | None) -> list[Any]:
        after = self.after
        finished: Iterable[Any] = samples
        if splitter is not None:  # lazily: a sample's transform and its `after` draw in turn, whatever the batch
            finished = (splitter.finish(index, sample) for index, sample in zip(indices, samples, strict=True))
        if after is not None and self.with_index:
            return [after(sample, index) for sample, index in zip(finished, indices, strict=True)]
        return list(finished) if after is None else [after(sample) for sample in finished]

    def fill(self, indices: Sequence[int]) -> None:
        if self.tiered is not None:
            self._cached(self.tiered, *self._keys(indices), None)

    def _keys(self, indices: Sequence[Any]) -> tuple[list[Any], Any]:
        """The indices in their one spelling, and their keys, or None if one of them has none."""
        dense = 0 if self.tiered is None else self.tiered.store.dense
        listed = (
            indices.tolist() if isinstance(indices, np.ndarray | torch.Tensor) and indices.ndim == 1 else list(indices)
        )
        if len(listed) >= _VECTORISED_FROM and set(map(type, listed)) == {int}:
            with contextlib.suppress(OverflowError):
                unsigned = np.frombuffer(array.array("q", listed), np.uint64)  # so that a negative index is too large
                if unsigned.item(unsigned.argmax()) < dense:
                    return listed, unsigned.view(np.int64)
        listed = [index if type(index) is int and index >= 0 else normalised(index, self.source) for index in listed]
        keys = [key_of(index, dense) for index in listed]
        return listed, None if None in keys else keys

    def _uncached(self, indices: list[Any]) -> list[Any]:
        if self.tiered is not None:
            self.tiered.warn_once(
                "selection",
                f"{self.tiered.label} was indexed with something that is not one key, such as a slice or a list. "
                "Such reads are not cached.",
            )
        return self._together(indices) if self._takes_batches() else [self.source[index] for index in indices]

    def _cached(
        self, tiered: TieredCache, indices: list[Any], keys: Any, allocate: Allocate | None
    ) -> list[Any] | SampleChunks | Gathered:
        index_of = None if isinstance(keys, np.ndarray) else dict(zip(keys, indices, strict=True))
        source = None if self.owner is None else self.owner.source
        disturbances = source and source.disturbances
        found = tiered.read(keys, lambda missing: self._load(tiered, missing, index_of), allocate) if indices else []
        if source is not None and source.disturbances != disturbances:
            tiered.invalidate(keys.tolist() if isinstance(keys, np.ndarray) else keys)
        return found

    def _load(self, tiered: TieredCache, keys: list[Key], index_of: dict[Key, Any] | None) -> Iterator[Any]:
        indices = keys if index_of is None else [index_of[key] for key in keys]
        together = self.splitter is None and self._takes_batches()
        load_one = self.splitter.load if self.splitter else self.source.__getitem__
        fetch = self._together if together else lambda some: [load_one(index) for index in some]
        owner, probes, segment = self.owner, self.probes, tiered.segment
        if owner is not None and tiered.storage.portable:
            owner.unverified += keys
        try:
            with owner.source.loading() if owner else contextlib.nullcontext():
                done = 0
                while done < len(indices) and probes.active(segment):
                    some = indices if together else [indices[done]]
                    yield from probes.fetch(self.source, fetch, some, segment)
                    done += len(some)
                if together and not done:
                    yield from fetch(indices)
                elif not together:
                    for index in indices[done:]:
                        yield load_one(index)
        except RandomSourceError:
            tiered.invalidate(None)  # samples that passed by luck are frozen too
            raise

    def _takes_batches(self) -> bool:
        return self.batched and bool(getattr(self.source, "__getitems__", None))

    def _together(self, indices: list[Any]) -> list[Any]:
        samples = self.source.__getitems__(indices)
        if not isinstance(samples, list | np.ndarray | torch.Tensor) or len(samples) != len(indices):
            raise TypeError(
                f"{type(self.source).__name__}.__getitems__ returned a {type(samples).__name__}, not a list with one "
                "sample for each index, so its samples cannot be cached one by one. Return such a list, and collate "
                "in collate_fn."
            )
        return list(samples)


def _listed(samples: list[Any] | SampleChunks) -> list[Any]:
    return samples if isinstance(samples, list) else list(itertools.chain.from_iterable(samples))
