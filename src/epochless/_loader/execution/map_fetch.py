"""Making one batch of a map-style dataset."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from epochless._codec.batch import in_memory
from epochless._codec.batch.gather import Allocate
from epochless._loader.cached import Access, access_to
from epochless._loader.errors import naming
from epochless._loader.execution.fetch import END, Fetcher
from epochless._loader.ipc.messages import BatchRequest
from epochless._system.signals import ignoring_failure, is_interruption, pass_on_interruption
from epochless._system.stopwatch import COLLATING, NO_SAMPLE, Stopwatch, laps
from epochless._system.torch_compat import default_collate_fn_map
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_GATHERED_TYPES = torch.Tensor, np.ndarray, np.float32, np.int64, int, float, bool, str, bytes, tuple, list, dict
_NEAR = 16  # objects among which a cache is looked for


class MapFetcher(Fetcher):
    """Loads from the dataset inside any Subsets, and speaks of samples by the loader's indices.

    `announce` is told each place of a watched batch before its sample is loaded, and None after the last.
    """

    def __init__(
        self,
        roots: Roots,
        batched: bool,
        allocate: Allocate,
        watch: Stopwatch,
        announce: Callable[[int | None], None] = lambda place: None,
    ) -> None:
        super().__init__(roots)
        self._batched, self._allocate, self._watch, self._announce = batched, allocate, watch, announce
        self._may_gather: bool | None = None
        self._failed: list[tuple[int, Exception]] = []

    def notice_edits(self) -> None:
        super().notice_edits()
        self._may_gather = None
        vars(self).pop("_inner", None)

    def expect(self, request: BatchRequest, later: Callable[[], list[Any]]) -> None:
        def located(batches: list[Any]) -> list[Any]:
            indices = list(itertools.chain.from_iterable(batches)) if self._batched else batches
            return list(_inside(self._roots.dataset, indices)[1])

        dataset = _inside(self._roots.dataset, [])[0]
        if (cache := access_to(dataset)) is not None and cache.looks_ahead and request.skipped is None:
            self._watch.follows = cache.source if dataset is self._roots.dataset else None
            with ignoring_failure():  # it is raised in its turn
                cache.load_ahead(located([request.indices]), lambda: located(later()))

    def fetch(self, load: BatchRequest) -> Any:
        self.copy_only, self._failed = False, []
        try:
            return self._tolerantly(load) if load.tolerant else self._seeded(load, self._whole)
        except StopIteration as error:  # it would end the pass early, without a word
            raise RuntimeError("StopIteration was raised while a batch was being loaded") from error

    def take_failed(self) -> tuple[tuple[int, Exception], ...]:
        failed, self._failed = self._failed, []
        return tuple(failed)

    def _seeded(self, load: BatchRequest, make: Callable[[BatchRequest], Any]) -> Any:
        return make(load) if load.seed is None else self.seeder.run(load.seed, lambda: make(load))

    def _tolerantly(self, load: BatchRequest) -> Any:
        """A dataset that loads a batch at once gets its chance to, and is asked sample by sample if that fails."""
        dataset = _inside(self._roots.dataset, [])[0]
        if self._batched and load.skipped is None and (type(dataset) in in_memory.KINDS or _loads_batches(dataset)):
            with ignoring_failure():
                return self._seeded(load, self._whole)
        if not (self._batched and _sees_the_batch(dataset)):
            return self._seeded(load, lambda load: self._collated(load, self._one_by_one(load)))
        # It may pad, collate or draw for the batch as a whole, so it gets the good samples again, together.
        if loaded := self._seeded(load, self._one_by_one):
            outer = list(load.indices)
            good = load if len(loaded) == len(outer) else load._replace(indices=[outer[place] for place in loaded])
            try:
                return self._seeded(good, self._whole)
            except Exception as error:  # of storage that fails now and then
                if is_interruption(error) or not all(type(part) is list and len(part) == 1 for part in loaded.values()):
                    raise
        return self._seeded(load, lambda load: self._collated(load, loaded))

    @functools.cached_property
    def _inner(self) -> Access | None:
        """To a cache somewhere inside the dataset."""
        caches = Graph(Roots(dataset=self._roots.dataset), follows_code=False, limit=_NEAR).caches
        return next(filter(None, map(access_to, caches)), None)

    def _whole(self, load: BatchRequest) -> Any:
        outer = load.indices if self._batched else [load.indices]
        dataset, indices = _inside(self._roots.dataset, outer) if self._batched else (self._roots.dataset, outer)
        watch, known = self._watch, len(self._watch.slow)
        watch.in_hand = NO_SAMPLE
        try:
            return self._make(dataset, indices)
        except Exception as error:
            pass_on_interruption(error)
            if (index := _translated(watch.in_hand, indices, outer)) is not NO_SAMPLE:
                naming.blame(error, self._roots.dataset, index)
            elif self._batched and hasattr(outer, "__len__"):
                naming.add_note(error, f"This happened in the batch of the samples {naming.shown(list(outer))}.")
            raise
        finally:
            if len(watch.slow) > known:
                self._translate_slow(known, indices, outer)

    def _make(self, dataset: Any, indices: Any) -> Any:
        collate, watch = self._roots.collate_fn, self._watch
        cache = access_to(dataset)
        watch.follows = cache.source if cache is not None and self._batched else None
        if self._batched and collate is default_collate and self._gathers():
            if cache is not None:
                batch, self.copy_only = cache.batch(indices, collate, self._allocate)
                return batch
            batch = in_memory.batch_of(dataset, indices, self._allocate) if type(dataset) in in_memory.KINDS else None
            if batch is not None:
                self.copy_only = True
                return batch
        if self._batched and _loads_batches(dataset):
            samples = dataset.__getitems__(indices)
        else:
            watch.follows = self
            if cache is None and self._inner is not None and hasattr(type(dataset), "__getitem__"):
                samples = self._inner.around(dataset, laps(self, indices))
            else:
                samples = [dataset[index] for index in laps(self, indices)]
            watch.laps += len(samples)
        watch.in_hand = NO_SAMPLE
        with COLLATING:
            return collate(samples if self._batched else samples[0])

    def _one_by_one(self, load: BatchRequest) -> dict[int, Any]:
        """By place, a batch of one for each sample that could be loaded."""
        outer = list(load.indices) if self._batched else [load.indices]
        dataset, indices = _inside(self._roots.dataset, outer) if self._batched else (self._roots.dataset, outer)
        at_once, watch, known = self._batched and _loads_batches(dataset), self._watch, len(self._watch.slow)
        loaded, self._failed, watch.follows = {}, [], self
        for place, _ in enumerate(laps(self, outer)):
            if load.skipped is not None:
                if place in load.skipped:
                    continue
                self._announce(place)
            try:
                loaded[place] = dataset.__getitems__([indices[place]]) if at_once else [dataset[indices[place]]]
            except Exception as error:
                pass_on_interruption(error)
                naming.blame(error, self._roots.dataset, outer[place])
                self._failed.append((place, error))
        watch.laps += len(outer)
        self._translate_slow(known, outer, outer)
        if load.skipped is not None:
            self._announce(None)
        return loaded

    def _collated(self, load: BatchRequest, loaded: dict[int, Any]) -> Any:
        if not loaded and (self._failed or load.skipped):
            return END
        samples = [sample for part in loaded.values() for sample in part]
        try:
            with COLLATING:
                return self._roots.collate_fn(samples if self._batched else samples[0])
        except Exception as error:
            pass_on_interruption(error)
            outer = list(load.indices) if self._batched else [load.indices]
            shown = naming.shown([outer[place] for place in loaded])
            naming.add_note(error, f"This happened in collating the samples {shown}, which max_errors= does not cover.")
            raise

    def _translate_slow(self, known: int, indices: Any, outer: Any) -> None:
        slow = self._watch.slow
        found = [(seconds, _translated(index, indices, outer), is_first) for seconds, index, is_first in slow[known:]]
        slow[known:] = [
            (seconds, naming.key_of(index), is_first) for seconds, index, is_first in found if index is not NO_SAMPLE
        ]

    def _gathers(self) -> bool:
        """Not if the program has registered a collate function of its own for a type that is gathered."""
        if self._may_gather is None:
            self._may_gather = not any(
                issubclass(cls, key)
                for key, function in default_collate_fn_map.items()
                if not str(getattr(function, "__module__", "")).startswith(("torch.", "epochless."))
                for cls in _GATHERED_TYPES
            )
        return self._may_gather


def _inside(dataset: Any, indices: Any) -> tuple[Any, Any]:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def _translated(index: Any, indices: Any, outer: Any) -> Any:
    """The loader's index for one of `indices`."""
    if index is NO_SAMPLE or indices is outer:
        return index
    key = naming.key_of(index)
    return next((theirs for ours, theirs in zip(indices, outer, strict=False) if naming.key_of(ours) == key), NO_SAMPLE)


def _sees_the_batch(dataset: Any) -> bool:
    """Whether the user's code is handed several samples at once."""
    return _loads_batches(dataset) if (cache := access_to(dataset)) is None else cache.sees_the_batch()


def _loads_batches(dataset: Any) -> bool:
    return bool(getattr(dataset, "__getitems__", None))
