"""One read of a cached dataset: indices to keys, misses to the source, and what runs after the cache."""

import array
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from epochless._cache import rounds
from epochless._cache.batches import AsTheyAre, Transformed
from epochless._cache.keys import key_of, normalised
from epochless._cache.loads import Loads, Session, samples_together
from epochless._cache.options import Options
from epochless._cache.origin import PLAIN, Loaded
from epochless._cache.owner import CacheOwner
from epochless._cache.tiered import Finished, Gather, Gathered, SampleChunks, TieredCache, Values
from epochless._calls import hook, observation
from epochless._codec.batch.chunked_collate import collate_chunks
from epochless._codec.batch.gather import Allocate
from epochless._fast import catalogue
from epochless._plan import known
from epochless._plan.pipelines import Outdated
from epochless._plan.plan import Plan
from epochless._plan.reasons import Reason, Refusal
from epochless._store.shm.cache_store import Key
from epochless._store.shm.segment import MISSES
from epochless._system import rng
from epochless._system.signals import pass_on_interruption
from epochless._system.stopwatch import CACHE, COLLATING, LOADING, TRANSFORMS, count_cached, laps
from epochless._watch import tracker

_FEW = 8  # loads that stand for an epoch of a source without a length
_VECTORISED_FROM = 8  # indices; fewer are looked up faster one by one


@dataclass(slots=True)
class Read:
    """What one call of a cached dataset reads with, fixed at its start."""

    source: Any
    plan: Plan
    tiered: TieredCache | None  # None: the cache is closed, or out of this process's reach
    session: Session | None
    owner: CacheOwner | None  # None in a worker
    after: Callable[..., Any] | None
    options: Options
    batched: bool  # through __getitems__
    epoch: tuple[Hashable | None, bool]  # the loader's, and whether the owner has scanned for it
    _defer: bool = False
    _loads: Loads | None = None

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
        indices, keys = self._keys(indices)
        if self.tiered is None or self.tiered.refusal is not None:
            return
        origin, done = self._origin(indices, keys), list[Key]()
        origin.is_checked = False
        self._begin(self.tiered, len(indices))
        with rng.preserved(rng.GLOBAL), origin.loading():
            while rest := _as_a_list(keys)[len(done) :]:
                try:
                    rounds.read_in_turn(self.tiered, rest, origin, lambda key, item: done.append(key))
                except Exception as error:
                    pass_on_interruption(error)
                    if not self.plan.cuts_code:
                        raise
                    self.source[indices[len(done)]]  # with the handlers that the head lacks
                    done.append(rest[0])

    def load_ahead(self, indices: Sequence[Any], later: Callable[[], list[Any]]) -> None:
        """If a batch has a miss, load the misses of later ones in the same wave. What fails is left to its turn."""
        tiered, session = self.tiered, self.session
        if tiered is None or session is None or session.threads is None or self.owner is not None:
            return
        keys = self._keys(indices)[1]
        if keys is None or not (tiered.may_load_ahead(keys) and session.threads.are_ready) or self._loads_batches():
            return
        indices, keys = self._keys([*indices, *later()])
        if keys is not None:
            origin = self._origin(indices, keys)
            origin.is_ahead = True
            self._begin(tiered, 0)
            with CACHE:
                rounds.load_ahead(tiered, _as_a_list(keys), origin)

    def invalidate(self, indices: list[Any], keys: list[Key]) -> None:
        if self.tiered is not None:
            self.tiered.invalidate(keys, self._origin(indices, keys))

    def first_entry(self) -> Loaded:
        """It is not stored, and the generators stay as they were."""
        indices, keys = self._keys([0])
        origin = self._origin(indices, keys)
        with rng.preserved(rng.GLOBAL), origin.loading():
            return origin.load(keys[0], ())

    def _samples(self, indices: Sequence[Any], allocate: Allocate | None) -> Values:
        """With `allocate`, their default batch instead if it can be gathered directly."""
        tiered = self.tiered
        if tiered is None or not self._begin(tiered, len(indices)) or self._is_left_to_an_outer_cache():
            return self._uncached(list(indices), False)
        indices, keys = self._keys(indices)
        if keys is None or not indices:
            return self._uncached(indices, keys is None)
        if self.plan.reader.is_split:
            catalogue.refresh()
        gather = None if allocate is None or self.after is not None else self._gather(allocate)
        self._defer = allocate is not None and self.after is None and bool(self.plan.pipelines)
        for_the_batch = known.batch_transform(self.source) if self.batched and self.plan.reader.is_split else None
        values = self._cached(tiered, indices, keys, gather, for_the_batch is not None)
        if isinstance(values, Gathered):
            if not isinstance(gather, Transformed):
                return values
            with TRANSFORMS:
                return Gathered(values.batch(), warm=False)
        if for_the_batch is not None:
            rows = _listed(values)
            if any(row is PLAIN for row in rows):
                return self._uncached(indices, False)
            with TRANSFORMS:
                return self._after(for_the_batch(rows), indices)
        return self._finished(values, indices) if isinstance(values, list) else self._finished_chunks(values, indices)

    def _is_left_to_an_outer_cache(self) -> bool:
        """One that is loading must see all that runs, and what runs behind this cache it would not."""
        return observation.current() is not None and not (self.after is None and self.plan.reader.is_idle(self.source))

    def _begin(self, tiered: TieredCache, reads: int) -> bool:
        """False at the plain level, to which a source drops whose every load has drawn for an epoch."""
        assert self.session is not None
        if tiered.begin(self.epoch[0], reads, self.epoch[1]):
            with tracker.lock:
                self.session.observer.kept.renew()
            stats, refusals = tiered.stats(), [reader.refusal for reader in self.plan.leaves]
            if refusals[0] is not None and all(refusals):
                tiered.give_up(refusals[0])
                self._origin([], []).refused(refusals[0])
            elif (
                stats.not_stored.get(Reason.RANDOM.value)
                == stats.misses
                >= (tiered.store.dense or _FEW)
                > stats.hits
                == 0
            ):
                tiered.give_up(Refusal(Reason.RANDOM, "every load has drawn random numbers"))
        if (refusal := tiered.refusal) is not None:
            tiered.store.count({MISSES: reads, rounds.counter_of(refusal.reason): reads})
        return refusal is None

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
        """In turn: a sample's transform and its `after` draw before the next one's, whatever the batch."""
        if self.after is None and not self.plan.reader.is_split and _NO_VALUES.isdisjoint(map(type, values)):
            return values
        with TRANSFORMS:
            pairs = zip(laps(self.source, indices), values, strict=True)
            return [value.sample if type(value) is Finished else self._sample(index, value) for index, value in pairs]

    def _sample(self, index: Any, value: Any) -> Any:
        sample = value.sample if type(value) is Finished else self._finish(index, value)
        if self.after is None:
            return sample
        after = self.after if observation.current() is None else functools.partial(hook.call, self.after)
        return after(sample, index) if self.options.with_index else after(sample)

    def _finish(self, index: Any, value: Any) -> Any:
        if value is not PLAIN:
            assert self._loads is not None
            with contextlib.suppress(Outdated):
                return self.plan.reader.finish(self.source, index, self._loads.unpacked(value), self._defer)
        with self._loading(), LOADING:
            return _item(self.source, index)

    def _loading(self) -> contextlib.AbstractContextManager[None]:
        return self.owner.source.loading() if self.owner else contextlib.nullcontext()

    def _deliver(self, key: Key, value: Any) -> Any:
        assert self._loads is not None
        with TRANSFORMS:
            return [self._sample(index, value) for index in laps(self.source, [self._loads.index(key)])][0]  # noqa: RUF015

    def _after(self, samples: list[Any], indices: list[Any]) -> list[Any]:
        if self.after is None:
            return samples
        with TRANSFORMS:
            pairs = zip(laps(self.source, indices), samples, strict=True)
            return [self._sample(index, Finished(sample)) for index, sample in pairs]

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

    def _uncached(self, indices: list[Any], is_a_selection: bool) -> list[Any]:
        if self.tiered is not None and is_a_selection:
            self.tiered.warn_once(
                "selection",
                f"{self.tiered.label} was indexed with something that is not one key, such as a slice or a list. "
                "Such reads are not cached.",
            )
        with self._loading(), LOADING:
            if self.batched and indices and getattr(self.source, "__getitems__", None):
                return self._after(samples_together(self.source, indices), indices)
            if self.after is None:
                return [_item(self.source, index) for index in laps(self.source, indices)]
            return [self._deliver_plain(index) for index in laps(self.source, indices)]

    def _deliver_plain(self, index: Any) -> Any:
        sample = _item(self.source, index)
        with TRANSFORMS:
            return self._sample(index, Finished(sample))

    def _cached(
        self, tiered: TieredCache, indices: list[Any], keys: Any, gather: Gather | None, by_batch: bool
    ) -> Values:
        origin = self._loads = self._origin(indices, keys)
        origin.has_no_tail = self.after is None and not self.plan.cuts_code and self.plan.reader.is_idle(self.source)
        # Loads may come before all the tails only if it is known that none of them draws.
        if not (
            by_batch or origin.checks_batches or self.plan.is_stock or (origin.has_no_tail and self.plan.caches_all)
        ):
            origin.deliver = self._deliver
        elif not (by_batch or origin.checks_batches or origin.has_no_tail):
            origin.finish = lambda key, value: self._sample(origin.index(key), value)
        source = None if self.owner is None else self.owner.source
        disturbances = source and source.disturbances
        count_cached(len(indices))
        with CACHE:
            found = tiered.read(keys, origin, gather)
        if source is not None and source.disturbances != disturbances:
            tiered.invalidate(_as_a_list(keys), origin)
        return found

    def _origin(self, indices: list[Any], keys: Any) -> Loads:
        assert self.session is not None
        index_of = None if isinstance(keys, np.ndarray) else dict(zip(keys, indices, strict=True))
        return Loads(self.session, self.plan, self.owner, index_of, self._loads_batches(), self.options.allow_random)

    def _loads_batches(self) -> bool:
        return (
            self.batched and not self.plan.reader.is_split and self.plan.caches_all and known.loads_batches(self.source)
        )


_NO_VALUES = frozenset({Finished, type(PLAIN)})


def _item(source: Any, index: Any) -> Any:
    """Through the hook, if another cache is loading."""
    return source[index] if observation.current() is None else hook.item(source, index)


def _as_a_list(keys: Any) -> list[Key]:
    return keys.tolist() if isinstance(keys, np.ndarray) else list(keys)


def _listed(samples: list[Any] | SampleChunks) -> list[Any]:
    return samples if isinstance(samples, list) else list(itertools.chain.from_iterable(samples))
