"""Deciding, for each load, whether its result may be stored.

    it moved a random generator     no, unless it had seeded that itself; one warning
    it failed, or stood in for that no; the next read tries again
    it is one of the first two      only if the split gives what the user's own `__getitem__` gives

Reading the generators around each sample would cost as much as a small sample does. So after its first loads a
process reads them only before it publishes. If one has moved, it rewinds them and goes on sample by sample.
"""

import enum
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from epochless import _codec as codec
from epochless._cache import diagnostics
from epochless._cache.threaded import ThreadedLoads
from epochless._cache.tiered import TieredCache, Unstored
from epochless._codec import images
from epochless._plan.pipelines import Outdated
from epochless._plan.plan import Plan
from epochless._plan.readers import Failed, is_no_sample
from epochless._plan.runtime import CannotKeep
from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._verify import probes
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_WATCHED = 8  # loads in each process
_COMPARED = 2  # of those, with the user's own function
_REPEATS = 2  # of a load that another thread's draws may have been blamed on
_PROOFS = 4  # that a load seeds a generator itself, after which that is taken for granted
FLAGS = _DRAWS, _SPLIT_FAILED = "loads draw random numbers", "the split failed"

Fetch = Callable[[], list[Any]]


class Plain(enum.Enum):
    """In place of a cached value: read this sample from the source itself, when its turn comes."""

    PLAIN = 1


PLAIN = Plain.PLAIN


class Redo(Exception):
    """A generator has moved during loads that were not checked one by one. They are all rewound."""


class Guard:
    """Checks one process's loads for one store."""

    def __init__(self, tiered: TieredCache, allow_random: bool, threads: int = 0) -> None:
        self.threads = ThreadedLoads(tiered, threads) if threads > 1 else None
        self._tiered, self._allow_random, self._pid = tiered, allow_random, os.getpid()
        self._watched = self._compared = self._proofs = 0
        self._generators: list[Any] = []
        self._self_seeded: set[int] = set()
        self._seeds = False  # the loading code mentions seeding

    def serves(self, tiered: TieredCache) -> bool:
        return tiered is self._tiered and self._pid == os.getpid()

    def start(self) -> Callable[[], None] | None:
        """For a run of loads that need no check of their own: what to call before any of them is published."""
        if self._watched < _WATCHED or any(map(self._tiered.segment.has_flag, FLAGS)):
            return None
        generators = [each for each in self._generators if id(each) not in self._self_seeded]
        before = rng.mark(generators)

        def vouch() -> None:
            if rng.mark(generators) != before:
                _rewind(generators, before)
                self._tiered.segment.set_flag(_DRAWS)
                raise Redo

        return vouch

    def unchecked(self, source: Any, fetch: Fetch) -> list[Any]:
        try:
            values = fetch()
        except Failed:
            return [Unstored(PLAIN)]
        except CannotKeep as error:
            return self._give_up(source, str(error))
        return [value if _is_whole(value) else Unstored(value) for value in values]

    def checked(self, plan: Plan, source: Any, indices: list[Any], fetch: Fetch) -> list[Any]:
        """`fetch` loads those indices. Several of them come in one call only from `__getitems__`."""
        if plan.reader.is_split and self._tiered.segment.has_flag(_SPLIT_FAILED):
            return [Unstored(PLAIN)]
        graph = Graph(Roots(dataset=source)) if self._watched < _WATCHED else None
        if graph is not None:
            self._generators = [] if self._allow_random else [*rng.GLOBAL, *graph.generators().values()]
            self._seeds = any("seed" in name for name in graph.code.names)
            self._watched += 1
        generators = self._generators
        before = rng.mark(generators)
        if graph is None:
            values = self.unchecked(source, fetch)
        else:
            with probes.watching(graph, self._tiered.segment):
                values = self.unchecked(source, fetch)
        after = rng.mark(generators)
        if after != before and plan.first_draw is None and self._another_thread_drew(fetch):
            before = after
        is_new = (
            self._watched == 1
            and generators
            and len(Graph(Roots(dataset=source)).generators()) > len(generators) - len(rng.GLOBAL)
        )
        if values and isinstance(values[0], Unstored) and values[0].value is PLAIN:
            _rewind(generators, before)
        elif (
            plan.draws_unseen
            or is_new
            or (after != before and not self._is_self_seeded(plan, source, fetch, before, after))
        ):
            return self._random(plan, source, values, before)
        elif plan.reader.is_split and self._compared < _COMPARED and (plan.cuts_code or plan.steps):
            return self._compare(plan, source, indices[0], values)
        return values

    def _random(self, plan: Plan, source: Any, values: list[Any], before: list[Any]) -> list[Any]:
        self._tiered.segment.set_flag(_DRAWS)
        self._self_seeded.clear()
        self._tiered.warn_once("random", diagnostics.draws(plan, source))
        if plan.reader.is_split:  # the samples before it must draw first
            _rewind(self._generators, before)
            return [Unstored(PLAIN)]
        return [value if isinstance(value, Unstored) else Unstored(value) for value in values]

    def _another_thread_drew(self, fetch: Fetch) -> bool:
        """Whether a load in a background thread moves no generator when it is repeated."""
        for _ in range(_REPEATS if not _may_rewind() else 0):
            before = rng.mark(self._generators)
            with ignoring_failure():
                fetch()
                if rng.mark(self._generators) == before:
                    return True
        return False

    def _is_self_seeded(self, plan: Plan, source: Any, fetch: Fetch, before: list[Any], after: list[Any]) -> bool:
        """Whether the generators that moved end in the same states from another start. A miss then leaves them as a
        hit does."""
        generators = self._generators
        moved = [each for each, old, new in zip(generators, before, after, strict=True) if old != new]
        if not (self._seeds and _may_rewind()):
            return False
        if not self._self_seeded.issuperset(map(id, moved)):
            _rewind(generators, before)
            for generator in moved:
                rng.seed(generator, self._proofs)
            with ignoring_failure():
                fetch()
            if rng.mark(generators) != after:
                self._seeds = False
                _rewind(generators, after)
                return False
            self._proofs += 1
            if self._proofs >= _PROOFS and len({type(each) for _, each in plan.reader.leaves(source)}) == 1:
                self._self_seeded.update(map(id, moved))
        _rewind(generators, before)
        return True

    def _compare(self, plan: Plan, source: Any, index: Any, values: list[Any]) -> list[Any]:
        if not _may_rewind() or isinstance(values[0], Unstored):
            return values
        self._compared += 1
        graph = Graph(Roots(dataset=source))
        generators = [*rng.GLOBAL, *graph.generators().values()]
        before, counters = rng.mark(generators), probes.counters(graph)

        def outcome(read: Callable[[], Any]) -> Any:
            try:
                with ignoring_failure():
                    return _comparable(read()), rng.mark(generators)
                return None
            finally:
                rng.rewind(generators, before)
                for attributes, counted in counters:
                    attributes.update({name: counted[name] for name in counted.keys() & attributes.keys()})

        def from_the_cache() -> Any:
            try:
                return plan.reader.finish(source, index, codec.decode(data))
            except Outdated:
                return source[index]

        with ignoring_failure():  # of what cannot be encoded, a warning is given anyway
            data = codec.encode(values[0])
            values = [codec.decode(data)]  # the source may reuse the memory of the first
            expected = outcome(lambda: source[index])
            # A function that does not repeat itself, through a generator that it makes, gives nothing to compare with.
            if outcome(from_the_cache) != expected and outcome(lambda: source[index]) == expected:
                return self._give_up(source, "its two halves gave another sample than the whole")
        return values

    def _give_up(self, source: Any, why: str) -> list[Any]:
        if self._tiered.segment.set_flag(_SPLIT_FAILED):
            self._tiered.invalidate(None)
        self._tiered.warn_once("split", diagnostics.split_failed(source, why))
        return [Unstored(PLAIN)]


def _is_whole(value: Any) -> bool:
    return not is_no_sample(value) and all(map(images.can_be_loaded, images.unloaded_in(value)))


def _comparable(sample: Any) -> Any:
    """Equal for equal samples, whatever is shared or lazily loaded in them."""
    if isinstance(sample, dict | list | tuple):
        return type(sample), [_comparable(item) for item in (sample.items() if isinstance(sample, dict) else sample)]
    if hasattr(sample, "getbands"):
        return sample.mode, sample.size, sample.tobytes()
    if hasattr(sample, "to_dict") and not hasattr(sample, "__array__"):
        return type(sample), _comparable(sample.to_dict())
    if hasattr(sample, "as_subclass"):  # its metadata may hold the ids of objects
        return type(sample), codec.encode(sample.as_subclass(torch.Tensor).contiguous())
    return codec.encode(sample)


def _may_rewind() -> bool:
    """A thread must not rewind the generators that the main thread is drawing from."""
    return threading.current_thread() is threading.main_thread()


def _rewind(generators: list[Any], marks: list[Any]) -> None:
    if _may_rewind():
        rng.rewind(generators, marks)
