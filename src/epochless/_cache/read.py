"""One read of a cached dataset: indices to keys, misses to the source, and what runs after the cache."""

import array
import contextlib
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from epochless._cache import gains, rounds
from epochless._cache.batches import AsTheyAre, Transformed
from epochless._cache.by_file import ByFile
from epochless._cache.keys import key_of, normalised
from epochless._cache.loads import Loads, Session, samples_together
from epochless._cache.options import Options
from epochless._cache.origin import PLAIN, Loaded
from epochless._cache.owner import CacheOwner
from epochless._cache.tiered import Finished, Gather, Gathered, SampleChunks, TieredCache, Values
from epochless._calls import hook, observation, serving
from epochless._codec import images
from epochless._codec.batch.chunked_collate import collate_chunks
from epochless._codec.batch.gather import Allocate
from epochless._fast import catalogue, loading, pixels
from epochless._plan import known
from epochless._plan.pipelines import Outdated
from epochless._plan.plan import Plan
from epochless._plan.reasons import Reason, Refusal
from epochless._store.shm.cache_store import Key
from epochless._store.shm.segment import CHECKS, ENTRIES, HITS, MISSES, QUICK_LOADS, REFUSED, SLOW_LOADS
from epochless._system import rng
from epochless._system.signals import pass_on_interruption
from epochless._system.stopwatch import CACHE, COLLATING, LOADING, TRANSFORMS, count_cached, laps
from epochless._watch import tracker

_T = TypeVar("_T")
_IN_A_ROW = 256  # refused loads, and none stored, after which a single dataset drops its cut
_FEW = 8  # loads that stand for an epoch of a source without a length
_VECTORISED_FROM = 8  # indices; fewer are looked up faster one by one


@dataclass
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
    _is_plain: bool = False  # to be timed
    _loads: Loads | None = None
    _tails: ByFile | None = None  # if what follows the cache may call a reader

    def samples(self, indices: Sequence[Any]) -> list[Any]:
        return self._timed(indices, lambda: _listed(self._samples(indices, None)))  # type: ignore[arg-type]

    def batch(self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate) -> Gathered:
        """`collate` is torch's default."""
        return self._timed(indices, lambda: self._batch(indices, collate, allocate))

    @contextlib.contextmanager
    def following_images(self) -> Iterator[None]:
        """Around code that the hook runs. Images wait for their pixels, and the trainer hears what had to be made."""
        session, waits = None if self.tiered is None else self.session, images.may_wait.set(loading.is_ready())
        keeps = pixels.keeper.set(None if session is None else session.resized)
        try:
            yield
        finally:
            images.may_wait.reset(waits)
            pixels.keeper.reset(keeps)
        if self.owner is None and session is not None and session.lessons is not None:
            session.lessons.tell()

    def _timed(self, indices: Sequence[Any], read: Callable[[], _T]) -> _T:
        is_by_file = self.tiered is not None and self.tiered.refusal is not None and self.tiered.serves_files
        if not (self.plan.reader.is_split or self.after is not None or is_by_file):
            return self._with_a_timer(indices, read)
        with self.following_images():
            return self._with_a_timer(indices, read)

    def _with_a_timer(self, indices: Sequence[Any], read: Callable[[], _T]) -> _T:
        tiered = self.tiered
        if tiered is None or (is_plain := gains.wants_a_plain_read(tiered)) is None or self.options.allow_random:
            return read()
        self._is_plain, misses, started = is_plain, tiered.store.counter(MISSES), time.perf_counter()
        result = read()
        if len(indices) and misses == tiered.store.counter(MISSES):
            gains.note_a_read(tiered, is_plain, started, len(indices))
        return result

    def _batch(self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate) -> Gathered:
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
            if self.tiered is not None and self.tiered.serves_files and self.owner is None:  # on a worker's own copy
                self._uncached(indices, False)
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
        if tiered is None or session is None or self.owner is not None or tiered.refusal is not None:
            return
        keys = self._keys(indices)[1]
        if keys is not None and tiered.far is not None and tiered.is_on_disk_only(keys):
            self._read_ahead(tiered, session, later())
        if session.threads is None:
            return
        if keys is None or not (tiered.may_load_ahead(keys) and session.threads.are_ready) or self._loads_batches():
            return
        indices, keys = self._keys([*indices, *later()])
        if keys is not None:
            origin = self._origin(indices, keys)
            origin.is_ahead = True
            self._begin(tiered, 0)
            with CACHE:
                rounds.load_ahead(tiered, _as_a_list(keys), origin)

    def _read_ahead(self, tiered: TieredCache, session: Session, later: list[Any]) -> None:
        indices, keys = self._keys(later)
        if keys is not None and tiered.far is not None:
            new = [key for key in _as_a_list(keys) if key not in session.asked_for]
            session.asked_for = set(_as_a_list(keys))
            tiered.far.read_ahead(new, self._origin(indices, keys))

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
        if self._is_plain:
            tiered.store.count({HITS: len(indices), CHECKS: len(indices)})
            return self._uncached(list(indices), False)
        indices, keys = self._keys(indices)
        if keys is None or not indices:
            return self._uncached(indices, keys is None)
        self._tails = self._level(False)
        if self.after is not None or not self.plan.reader.is_idle(self.source):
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
            with TRANSFORMS, self._tails.scope() if self._tails else contextlib.nullcontext():
                rows = serving.call(for_the_batch, rows)
            return self._after(rows, indices)
        return self._finished(values, indices) if isinstance(values, list) else self._finished_chunks(values, indices)

    def _is_left_to_an_outer_cache(self) -> bool:
        """One that is loading must see all that runs, and what runs behind this cache it would not."""
        return observation.current() is not None and not (self.after is None and self.plan.reader.is_idle(self.source))

    def _begin(self, tiered: TieredCache, reads: int) -> bool:
        """False once the cut has been dropped, as it is where no load can be stored."""
        assert self.session is not None
        words = tiered.segment.words
        if tiered.begin(self.epoch[0], reads, self.epoch[1]):
            with tracker.lock:
                self.session.observer.kept.renew()
            if all(refusals := [reader.refusal for reader in self.plan.leaves]) and refusals[0] is not None:
                tiered.give_up(refusals[0])
        if words[REFUSED] and not (words[QUICK_LOADS] or words[SLOW_LOADS] or words[ENTRIES]):
            enough = min(tiered.store.dense or _FEW, _IN_A_ROW if len(self.plan.leaves) == 1 else math.inf)
            if words[REFUSED] >= enough and tiered.refusal is None:
                self.session.has_warned = True
                tiered.step_down(rounds.usual_refusal(tiered.store))
        return tiered.refusal is None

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
        if value is PLAIN:
            value = Finished(self._plain(index))
        if self._tails is None or (type(value) is Finished and self.after is None):
            return self._rest(index, value)
        with self._tails.scope():
            return serving.call(self._rest, index, value)

    def _rest(self, index: Any, value: Any) -> Any:
        sample = value.sample if type(value) is Finished else self._finish(index, value)
        if self.after is None:
            return sample
        call: Any = serving.enter if observation.current() is None else hook.call
        return call(self.after, sample, index) if self.options.with_index else call(self.after, sample)

    def _finish(self, index: Any, value: Any) -> Any:
        assert self._loads is not None
        with contextlib.suppress(Outdated):
            return self.plan.reader.finish(self.source, index, self._loads.unpacked(value), self._defer)
        with self._loading(), LOADING:
            return _item(self.source, index)

    def _plain(self, index: Any) -> Any:
        """One that the cache has handed back."""
        assert self.tiered is not None
        refusal = self.tiered.refusal or self.plan.reader.locate(self.source, index)[0].refusal
        with self._loading(), LOADING:
            if (level := self._level(True)) is not None and refusal is not None:
                return self._served(level, refusal, 1, serving.item, self.source, index)
            sample = _item(self.source, index)
        self._count(refusal, 1)
        return sample

    def _level(self, whole: bool) -> ByFile | None:
        """None where the hook has nothing to serve. An outer cache that is loading has its own."""
        level = None if self.session is None or self.tiered is None else self.session.by_file
        return level if level is not None and level.wants(whole) and observation.current() is None else None

    def _served(self, level: ByFile, refusal: Refusal | None, count: int, read: Any, *args: Any) -> Any:
        """Samples count as hits if no file had to be decoded for them."""
        assert self.tiered is not None
        with level.scope() as scope:
            result = read(*args)
        if scope.served or scope.stored or scope.has_found_a_route:
            count_cached(count)
            self.tiered.store.count({HITS if scope.is_a_hit else MISSES: count})
        else:
            self._count(Refusal(Reason.FULL) if scope.decoded and level.is_in_use else refusal, count)
        return result

    def _count(self, refusal: Refusal | None, count: int) -> None:
        if self.tiered is not None and refusal is not None and self.session is not None:
            self.tiered.store.count({MISSES: count, rounds.counter_of(refusal.reason): count})
            if not (self.session.has_warned or self.tiered.serves_files):
                self.session.has_warned = True
                self._origin([], []).refused(refusal)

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
        refusal = None if self.tiered is None else self.tiered.refusal
        level = self._level(True) if refusal is not None or is_a_selection else None
        self._tails = None if self.after is None else self._level(False)
        with self._loading(), LOADING:
            if self.batched and indices and getattr(self.source, "__getitems__", None):
                if level is not None:
                    return self._after(
                        self._served(level, refusal, len(indices), samples_together, self.source, indices), indices
                    )
                samples = self._after(samples_together(self.source, indices), indices)
            elif level is not None:
                catalogue.refresh()
                read = functools.partial(self._served, level, refusal, 1, serving.item, self.source)
                return [self._followed_up(index, read(index)) for index in laps(self.source, indices)]
            elif self.after is None and observation.current() is None:
                samples = [self.source[index] for index in laps(self.source, indices)]
            else:
                samples = [self._followed_up(index, _item(self.source, index)) for index in laps(self.source, indices)]
        self._count(refusal, len(indices))
        return samples

    def _followed_up(self, index: Any, sample: Any) -> Any:
        if self.after is None:
            return sample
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
            origin.deliver = functools.partial(Read._deliver, weakref.proxy(self))  # a cycle would hold the memory
        elif not (by_batch or origin.checks_batches or origin.has_no_tail):
            origin.finish = functools.partial(Read._deliver, weakref.proxy(self))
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
