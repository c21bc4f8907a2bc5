"""Where the time of one batch goes.

Whoever makes a batch runs a `Stopwatch` around it. Code on the way marks its stage with `with LOADING:`, and its loops
over samples with `laps`, which also tells an error which sample was in hand. Each moment counts for the innermost
stage. Under any other loader no stopwatch runs, and the marks do nothing.
"""

import contextlib
import itertools
import os
import resource
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from epochless._system.signals import pass_on_interruption

_T = TypeVar("_T")

SlowSample = tuple[float, Any, bool]  # its seconds, its index, and whether it was the first that a process made
# Seconds in each of the five stages; then seconds that were examined, and how many of those were spent computing and
# asleep; then the slow samples. It crosses to the trainer with every batch, so it is a plain tuple.
Timing = tuple[Any, ...]

NO_SAMPLE: Any = object()
SLOWEST_KEPT = 3
_SLOW = 0.001  # seconds from which a sample is worth naming
_EXAMINE_EVERY = 0.05  # seconds of work; asking the kernel before and after a batch takes some 100 µs


class _Running(threading.local):
    """The stopwatch of the batch that this thread is making."""

    watch: "Stopwatch | None" = None


_running = _Running()


class Stage:
    """A part of making a batch, and a context manager that counts its block for that part."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __enter__(self) -> None:
        if (watch := _running.watch) is not None:
            now, stages = perf_counter(), watch.stages
            watch.seconds[stages[-1]] += now - watch.since
            watch.since = now
            stages.append(self.number)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if (watch := _running.watch) is not None and len(watch.stages) > 1:
            now = perf_counter()
            watch.seconds[watch.stages.pop()] += now - watch.since
            watch.since = now

    def each(self, items: Iterator[_T]) -> Iterator[_T]:
        """Counts the making of the items, and not their use."""
        while True:
            with self:
                made = list(itertools.islice(items, 1))
            if not made:
                return
            yield made.pop()


LOADING, CACHE, TRANSFORMS, COLLATING, TRANSPORT = STAGES = tuple(map(Stage, range(5)))
_UNMARKED = len(STAGES)  # the dataset's own code


class Stopwatch:
    """Times the batches of one worker, or of a loader without workers, one after another."""

    def __init__(self, owns_process: bool) -> None:
        self.seconds, self.stages, self.since = [0.0], [_UNMARKED], 0.0
        self.slow: list[SlowSample] = []
        self.follows: Any = None  # the dataset whose indices are timed; those of one inside it mean other samples
        self.in_hand: Any = NO_SAMPLE
        self.is_new = True
        self.laps = self.cached = 0  # samples that were asked of the dataset one by one, and of a cache
        self._owns_process = owns_process
        self._outer: Stopwatch | None = None
        self._started, self._unexamined = 0.0, _EXAMINE_EVERY
        self.usage: tuple[float, float] | None = None

    def start(self) -> None:
        if _running.watch is not self:  # it is after an interruption
            self._outer = _running.watch
        self.usage = usage(self._owns_process) if self._unexamined >= _EXAMINE_EVERY else None
        self.seconds, self.stages = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0], [_UNMARKED]
        self.laps = self.cached = 0
        self._started = self.since = perf_counter()
        _running.watch = self

    def stop(self) -> Timing:
        now, _running.watch, cached = perf_counter(), self._outer, self.cached
        loading, cache, transforms, collating, transport, own = self.seconds
        own += now - self.since
        if not cached or cached < self.laps:
            loading += own
        elif self.laps:  # a dataset that takes each sample from a cache only transforms it
            transforms += own
        else:
            cache += own
        if self.usage is None and not self.slow:
            self._unexamined += now - self._started
            return loading, cache, transforms, collating, transport, 0.0, 0.0, 0.0, ()
        slow, self.slow = self.slow, []
        return loading, cache, transforms, collating, transport, *self._examine(now - self._started), _slowest(slow)

    def _examine(self, took: float) -> tuple[float, float, float]:
        if self.usage is None:
            self._unexamined += took
            return 0.0, 0.0, 0.0
        (computed, queued), (computed_before, queued_before) = usage(self._owns_process), self.usage
        computing, self._unexamined = computed - computed_before, took
        return took, computing, max(0.0, took - computing - (queued - queued_before))

    def note(self, index: Any, seconds: float, is_first: bool) -> None:
        self.slow.append((seconds, index, is_first))


def laps(dataset: Any, indices: Iterable[_T]) -> Iterable[_T]:
    """The indices, for a loop that spends each turn on one of that dataset's samples."""
    watch = _running.watch
    return indices if watch is None or watch.follows is not dataset else _laps(watch, indices)


def _laps(watch: Stopwatch, indices: Iterable[_T]) -> Iterator[_T]:
    last = perf_counter()
    for index in indices:
        watch.in_hand = index
        yield index
        now = perf_counter()
        if now - last > _SLOW:
            watch.note(index, now - last, watch.is_new)
        last, watch.is_new = now, False
    watch.in_hand = NO_SAMPLE


@contextlib.contextmanager
def keeping_the_blame() -> Iterator[None]:
    """For other samples' work, between an error and its report."""
    watch = _running.watch
    in_hand = watch and watch.in_hand
    yield
    if watch is not None:
        watch.in_hand = in_hand


def lapped(dataset: Any, load: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Times a function of the index, which may then be called in any thread."""
    watch = _running.watch
    if watch is None or watch.follows is not dataset:
        return load

    def timed(index: Any) -> _T:
        started = perf_counter()
        value = load(index)
        if (seconds := perf_counter() - started) > _SLOW:
            watch.note(index, seconds, False)
        return value

    return timed


def count_cached(samples: int) -> None:
    if (watch := _running.watch) is not None:
        watch.cached += samples


def _slowest(samples: list[SlowSample]) -> list[SlowSample]:
    return sorted(samples, key=lambda sample: -sample[0])[:SLOWEST_KEPT]


def usage(whole_process: bool) -> tuple[float, float]:
    """Seconds on a core, and seconds in the queue for one. Without the second, a busy machine would pass for slow
    storage. Programs that the dataset has run, such as ffmpeg, count too."""
    who = resource.RUSAGE_SELF if whole_process else getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    own, children = resource.getrusage(who), resource.getrusage(resource.RUSAGE_CHILDREN)
    computed = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    try:
        fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError as error:
        pass_on_interruption(error)
        return computed, 0.0
    try:
        return computed, int(os.read(fd, 128).split()[1]) / 1e9
    finally:
        os.close(fd)
