"""One read of a cached dataset: indices to keys, misses to the source, and what runs after the cache."""

import array
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from epochless._cache.batches import AsTheyAre, Transformed
from epochless._cache.far_tiers import Origin
from epochless._cache.guard import FLAGS, PLAIN, Guard, Redo
from epochless._cache.keys import key_of, normalised
from epochless._cache.owner import CacheOwner
from epochless._cache.threaded import ThreadedLoads
from epochless._cache.tiered import Gather, Gathered, SampleChunks, TieredCache, Unstored
from epochless._codec.batch.chunked_collate import collate_chunks
from epochless._codec.batch.gather import Allocate
from epochless._fast import catalogue
from epochless._files import recording as files
from epochless._plan import known
from epochless._plan.pipelines import Outdated
from epochless._plan.plan import Plan
from epochless._store.shm.cache_store import Key
from epochless._system import rng
from epochless._system.stopwatch import CACHE, COLLATING, LOADING, TRANSFORMS, count_cached, lapped, laps

_VECTORISED_FROM = 8  # indices; fewer are looked up faster one by one


@dataclass(slots=True)
class Read:
    """What one call of a cached dataset reads with, fixed at its start."""

    source: Any
    plan: Plan
    tiered: TieredCache | None  # None: the cache is closed, or out of this process's reach
    guard: Guard | None
    owner: CacheOwner | None  # None in a worker
    after: Callable[..., Any] | None
    with_index: bool
    batched: bool  # through __getitems__
    _vouch: Callable[[], None] | None = None
    _defer: bool = False
    _left_to_source: list[Any] | None = None  # the indices, if they are being collected
    _is_ahead: bool = False  # so nothing may be loaded alone, which could draw out of turn

    def samples(self, indices: Sequence[Any]) -> list[Any]:
        samples: Any = self._samples(indices, None)
        return _listed(samples)

    def batch(self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate) -> Gathered:
        """`collate` is torch's default."""
        samples = self._samples(indices, allocate)
        if isinstance(samples, Gathered):
            return samples
        with COLLATING:
            if isinstance(samples, list) and not (samples and self.plan.pipelines):
                return Gathered(collate(samples), warm=False)
            chunks = iter([samples]) if isinstance(samples, list) else samples
            return Gathered(collate_chunks(chunks, len(indices), collate, allocate), warm=False)

    def fill(self, indices: Sequence[int]) -> None:
        """Raises what the source raises. A load that fails in the cached part only says to ask the source."""
        if self.tiered is not None:
            left = self._left_to_source = []
            self._cached(self.tiered, *self._keys(indices), None)
            with rng.preserved(rng.GLOBAL if left else ()):
                for index in left:
                    self.source[index]

    def load_ahead(self, indices: Sequence[Any], later: Callable[[], list[Any]]) -> None:
        """If a batch has a miss, load the misses of later ones in the same wave. What fails is left to its turn."""
        tiered, guard = self.tiered, self.guard
        if tiered is None or guard is None or guard.threads is None or self.owner is not None:
            return
        keys = self._keys(indices)[1]
        if keys is None or not (tiered.may_load_ahead(keys) and guard.threads.are_ready and guard.start()):
            return
        indices, keys = self._keys([*indices, *later()])
        if keys is not None:
            index_of = dict(zip(keys.tolist() if isinstance(keys, np.ndarray) else keys, indices, strict=True))
            self._is_ahead = True
            with CACHE:
                tiered.load_ahead(list(index_of), self._origin(tiered, index_of))

    def invalidate(self, indices: Sequence[Any], keys: list[Key]) -> None:
        if self.tiered is not None:
            self.tiered.invalidate(keys, self._origin(self.tiered, dict(zip(keys, indices, strict=True))))

    def _samples(self, indices: Sequence[Any], allocate: Allocate | None) -> list[Any] | SampleChunks | Gathered:
        """With `allocate`, their default batch instead if it can be gathered directly."""
        indices, keys = self._keys(indices)
        if self.tiered is None or keys is None:
            return self._after(self._uncached(indices), indices)
        if self.plan.first_draw is not None and len(indices) > 1 and _must_keep_order(self.tiered, keys):
            return [sample for index in indices for sample in self.samples([index])]
        if not self.plan.is_plain:
            catalogue.refresh()
        gather = None if allocate is None or self.after is not None else self._gather(allocate)
        self._defer = allocate is not None and self.after is None and bool(self.plan.pipelines)
        values = self._cached(self.tiered, indices, keys, gather)
        if isinstance(values, Gathered):
            if not isinstance(gather, Transformed):
                return values
            with TRANSFORMS:
                return Gathered(values.batch(), warm=False)
        if self.batched and self.plan.reader.is_split and known.transforms_batches(self.source):
            rows = _listed(values)
            if any(row is PLAIN for row in rows):
                return self._after(self._together(indices), indices)
            with TRANSFORMS:
                return self._after(known.transform_batch(self.source, rows), indices)
        return self._finished(values, indices) if isinstance(values, list) else self._finished_chunks(values, indices)

    def _gather(self, allocate: Allocate) -> Gather | None:
        if self.plan.reader.is_idle(self.source):
            return AsTheyAre(allocate)
        return Transformed.of(self.plan.reader, self.source, allocate) if self.plan.pipelines else None

    def _finished_chunks(self, chunks: SampleChunks, indices: list[Any]) -> SampleChunks:
        """Each is changed in place, so that its reader can empty it."""
        start = 0
        for chunk in CACHE.each(chunks):
            end = start + len(chunk)
            chunk[:] = self._finished(chunk, indices[start:end])
            start = end
            yield chunk

    def _finished(self, values: list[Any], indices: list[Any]) -> list[Any]:
        if self.plan.is_plain:
            return self._after(values, indices)
        # Lazily: a sample's transform and its `after` draw in turn, whatever the batch.
        return self._after(map(self._finish, indices, values), indices)

    def _finish(self, index: Any, value: Any) -> Any:
        if value is not PLAIN:
            with contextlib.suppress(Outdated):
                return self.plan.reader.finish(self.source, index, value, self._defer)
        with LOADING:
            return self.source[index]

    def _after(self, samples: Iterable[Any], indices: list[Any]) -> list[Any]:
        after = self.after
        if after is None and isinstance(samples, list):
            return samples
        pairs = zip(laps(self.source, indices), samples, strict=True)
        with TRANSFORMS:
            if after is None:
                return [sample for _, sample in pairs]
            return [after(sample, index) if self.with_index else after(sample) for index, sample in pairs]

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
        together = self.batched and getattr(self.source, "__getitems__", None)
        with LOADING:
            return self._together(indices) if together else [self.source[index] for index in laps(self.source, indices)]

    def _cached(
        self, tiered: TieredCache, indices: list[Any], keys: Any, gather: Gather | None
    ) -> list[Any] | SampleChunks | Gathered:
        if not indices:
            return []
        origin = self._origin(tiered, None if isinstance(keys, np.ndarray) else dict(zip(keys, indices, strict=True)))
        source = None if self.owner is None else self.owner.source
        disturbances = source and source.disturbances
        count_cached(len(indices))
        with CACHE:
            try:
                found = tiered.read(keys, origin, gather)
            except Redo:
                found = tiered.read(keys, origin, gather)
        if source is not None and source.disturbances != disturbances:
            tiered.invalidate(keys.tolist() if isinstance(keys, np.ndarray) else keys, origin)
        return found

    def _origin(self, tiered: TieredCache, index_of: dict[Key, Any] | None) -> Origin:
        def load(keys: list[Key]) -> Iterator[Any]:
            if self.owner is not None and tiered.storage.portable:
                self.owner.unverified += keys
            indices = keys if index_of is None else [index_of[key] for key in keys]
            values = self._load(indices)
            return values if self._left_to_source is None else _noting_plain(values, indices, self._left_to_source)

        folders = self.plan.folders if tiered.storage.keeps_files else None
        if folders is None:
            return Origin(load, self._before_publishing, source=self.source, plan=self.plan)

        def file_of(key: Key) -> tuple[str, Any] | None:
            return folders.file_of(self.source, key if index_of is None else index_of[key])

        return Origin(load, self._before_publishing, file_of, not folders.reads_only_its_files, self.source, self.plan)

    def _before_publishing(self) -> None:
        if self._vouch is not None:
            self._vouch()

    def _load(self, indices: list[Any]) -> Iterator[Any]:
        source, plan, guard = self.source, self.plan, self.guard
        assert guard is not None
        together = self.batched and plan.is_plain and known.loads_batches(source)
        with self.owner.source.loading() if self.owner else contextlib.nullcontext():
            self._vouch = None if together else guard.start()
            if together:
                yield from guard.checked(plan, source, indices, functools.partial(self._together, indices))
            elif guard.threads is not None:
                yield from self._in_threads(guard, guard.threads, indices)
            else:
                for index in laps(source, indices):
                    yield self._alone(guard, index)

    def _alone(self, guard: Guard, index: Any) -> Any:
        if self._is_ahead:
            return Unstored(PLAIN)
        source, fetch = self.source, functools.partial(self._one, index)
        with LOADING:
            values = guard.unchecked(source, fetch) if self._vouch else guard.checked(self.plan, source, [index], fetch)
        return values[0]

    def _in_threads(self, guard: Guard, threads: ThreadedLoads, indices: list[Any]) -> Iterator[Any]:
        """The first loads of a process are made alone, and watched."""
        source, plan, done = self.source, self.plan, 0
        for index in laps(source, indices):
            if threads.are_ready and guard.start():
                break
            with threads.probing(source, plan):
                value = self._alone(guard, index)
            yield value
            done += 1

        def load(index: Any) -> Any:
            return guard.unchecked(source, functools.partial(self._one, index))[0]

        rest = indices[done:]
        with LOADING:
            loaded = threads.wave(source, plan, rest, lapped(source, load)) if len(rest) > 1 else {}
        for position, index in enumerate(laps(source, rest)):
            value, opened = loaded.pop(position) if position in loaded else (self._alone(guard, index), {})
            files.note_opened(opened)
            yield value

    def _one(self, index: Any) -> list[Any]:
        return [self.plan.reader.load(self.source, index)]

    def _together(self, indices: list[Any]) -> list[Any]:
        with LOADING:
            samples = self.source.__getitems__(indices)
        if not isinstance(samples, list | np.ndarray | torch.Tensor) or len(samples) != len(indices):
            raise TypeError(
                f"{type(self.source).__name__}.__getitems__ returned a {type(samples).__name__}, not a list with one "
                "sample for each index, so its samples cannot be cached one by one. Return such a list, and collate "
                "in collate_fn."
            )
        return list(samples)


def _must_keep_order(tiered: TieredCache, keys: Any) -> bool:
    """Loads that draw must come in the batch's order, once for each place in it, whoever else is loading them."""
    return len(set(keys)) < len(keys) or not tiered.stats().entries or any(map(tiered.segment.has_flag, FLAGS))


def _noting_plain(values: Iterator[Any], indices: list[Any], noted: list[Any]) -> Iterator[Any]:
    for value, index in zip(values, indices, strict=True):
        if isinstance(value, Unstored) and value.value is PLAIN:
            noted.append(index)
        yield value


def _listed(samples: list[Any] | SampleChunks) -> list[Any]:
    return samples if isinstance(samples, list) else list(itertools.chain.from_iterable(samples))
