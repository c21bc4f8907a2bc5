"""`num_workers="auto"`: starts from the cores, and follows what is measured.

Workers are added in the middle of an epoch, beside those that run. They are taken away only between epochs. A stream
always has one, since its batches and its checkpoints depend on the number.
"""

import dataclasses
import math
import time
from typing import Any

from torch.utils.data import IterableDataset, Subset, default_collate

from epochless._codec.batch import in_memory
from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.execution.executor import Executor
from epochless._loader.speed import worker_count
from epochless._loader.speed.account import Account
from epochless._loader.stats import Statistics
from epochless._store.shm.budget import memory_limits
from epochless._system.cores import local_ranks, usable_cores
from epochless._watch.compare import Verdict, worker_changes
from epochless._watch.paths import Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot
from epochless._watch.walk import Graph

_FIRST = 4  # workers at most, before anything is measured
_GROWTH = 4  # times as many in one move
_SHORTEST = 0.1  # seconds of measuring before a move within an epoch
_LONGEST = 5.0  # and between two looks, once they find nothing to change
_RETRY_AFTER = 300.0  # seconds until workers are added again, after more of them were no faster
_WORKER_BYTES = 2**28  # what a forked worker is taken to need; one that imports torch anew needs four times that


class Auto(int):
    """The number that "auto" stands for at the moment. Frameworks compare it, and hand it to the loaders that they
    rebuild, which are then automatic too. Assigning a plain number ends that."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def is_asked_for(num_workers: Any) -> bool:
    if isinstance(num_workers, str) and num_workers.strip().lower() != "auto":
        raise ValueError(f'num_workers must be a whole number or "auto", not {num_workers!r}.')
    return isinstance(num_workers, str | Auto)


def first_count(dataset: Any, collate_fn: Any, needs_workers: bool) -> Auto:
    if isinstance(dataset, IterableDataset):
        return Auto(1)
    if not needs_workers and collate_fn in (None, default_collate) and _is_in_memory(dataset):
        return Auto(0)
    return Auto(min(_FIRST, usable_cores()))


def _is_in_memory(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) in in_memory.KINDS


class Tuner:
    """Moves one loader's number. It outlives iterators and workers."""

    def __init__(self) -> None:
        self.due = 0.0  # when to look again, by `time.perf_counter`
        self._interval = _SHORTEST
        self._mark: Account | None = None  # the total when the measuring began
        self._settling = 0  # the batch from which it may begin
        self._before: tuple[int, float] | None = None  # the workers before some were added, and their seconds a batch
        self._ceiling = 0, 0.0  # the most workers that were of use, and until when that is believed
        self._slowdown = 1.0, 0.0  # of the latest epoch with workers, and until when that is believed
        self._start_seconds = 0.0  # of one worker
        self._needs_workers = False
        self._decided_at = 0  # batches

    def within_epoch(self, loader: Any, config: LoaderConfig, statistics: Statistics, executor: Executor) -> int:
        """Before a delivery, once `due`: the number of workers to go on with, which is never fewer."""
        workers, total = 0 if executor.is_inline else executor.size, statistics.total()
        if config.stream or not workers:
            self.due = time.perf_counter() + _LONGEST
            return workers
        if self._mark is None:
            if total.batches >= self._settling:  # every worker has delivered, so starting is over
                self._mark, self.due = total, time.perf_counter() + max(self._interval, statistics.latest().starting)
            return workers
        measured = total.since(self._mark)
        if measured.batches < 2 * workers:
            return workers
        self._judge_growth(measured)
        left = (length_of(config.sampler) or 2**62) - statistics.latest().batches
        limits = self._limits(config, statistics, least=1, keeps_workers=_keeps(loader, config))
        count = min(worker_count.choose(measured, workers, limits), _GROWTH * workers, left // 2)
        self._mark, self._interval = None, min(_LONGEST, 2 * self._interval)
        if count <= workers:
            return workers
        if not _is_unedited(config, executor.snapshot):  # new workers would bring the edit into this epoch
            self._settling = total.batches + left
            return workers
        self._before, self._interval = (workers, measured.seconds / measured.batches), _SHORTEST
        self._settling = total.batches + (config.prefetch + 1) * count
        _set(loader, count)
        return count

    def cannot_grow(self, loader: Any, workers: int) -> None:
        """The system allows no more."""
        self._ceiling = workers, math.inf
        _set(loader, workers)

    def between_epochs(self, loader: Any, statistics: Statistics) -> None:
        """Before an epoch is opened."""
        if isinstance(loader.num_workers, str):  # assigned
            _set(loader, first_count(loader.dataset, loader.collate_fn, needs_workers=True))
        config = LoaderConfig.of(loader)
        epoch, workers = statistics.latest(), statistics.workers
        self._mark, self._before, self.due = None, None, 0.0
        if not config.stream and epoch.batches > 1 and statistics.batches != self._decided_at:
            self._decided_at = statistics.batches
            limits = self._limits(config, statistics, int(self._needs_workers), _keeps(loader, config))
            without_start = dataclasses.replace(
                epoch, seconds=epoch.seconds - epoch.starting, waited=epoch.waited - epoch.starting
            )
            if workers:
                slowdown = worker_count.slowdown_of(without_start, workers, limits.cores)
                self._slowdown = slowdown, time.perf_counter() + _RETRY_AFTER
            if time.perf_counter() < self._slowdown[1]:
                limits = dataclasses.replace(limits, slowdown=self._slowdown[0])
            count = worker_count.choose(without_start, workers, limits)
            if not count and workers and not _may_load_here(config):
                self._needs_workers = True
                count = worker_count.choose(without_start, workers, dataclasses.replace(limits, least=1))
            _set(loader, min(count, _GROWTH * max(1, workers)))
        self._settling = statistics.batches + loader.num_workers

    def _judge_growth(self, measured: Account) -> None:
        """Storage that is at its limit looks like storage that is slow to answer, until more workers do not help."""
        before, self._before = self._before, None
        if before is not None and measured.seconds / measured.batches > 0.95 * before[1]:
            self._ceiling = before[0], time.perf_counter() + _RETRY_AFTER

    def _limits(
        self, config: LoaderConfig, statistics: Statistics, least: int, keeps_workers: bool
    ) -> worker_count.Limits:
        workers, epoch = statistics.workers, statistics.latest()
        if workers and not keeps_workers and not self._start_seconds:
            self._start_seconds = 0.01 if config.forks else epoch.starting / min(workers, usable_cores())
        batches = max(1, length_of(config.sampler) or epoch.batches)
        spare = min(memory.available for memory in memory_limits()) // 2 // local_ranks()
        most = min(batches, workers + max(0, spare) // (_WORKER_BYTES * (1 if config.forks else 4)))
        if time.perf_counter() < self._ceiling[1]:
            most = min(most, self._ceiling[0])
        start_cost = 0.0 if keeps_workers else (self._start_seconds or (0.01 if config.forks else 2.0)) / batches
        return worker_count.Limits(usable_cores(), least, most, start_cost)


def _keeps(loader: Any, config: LoaderConfig) -> bool:
    iterator = loader._runtime.latest()
    return config.persistent or (iterator is not None and iterator.runs_by_steps)


def _set(loader: Any, count: int) -> None:
    """Past `__setattr__`, whose calls Lightning would repeat on the loaders that it rebuilds."""
    if not count or loader.prefetch_factor is None:  # torch refuses a prefetch_factor without workers
        vars(loader)["prefetch_factor"] = 2 if count else None
    vars(loader)["num_workers"] = Auto(count)


def _roots(config: LoaderConfig) -> Roots:
    return Roots(dataset=config.dataset, collate_fn=config.collate_fn, worker_init_fn=config.worker_init_fn)


def _is_unedited(config: LoaderConfig, theirs: Snapshot | None) -> bool:
    """Unlike the scan that starts an epoch, this moves no cache."""
    if theirs is None:
        return False
    scan = Scan()
    now = Snapshot(Graph(_roots(config), config.unwatched, scan, theirs.graph), scan, theirs.viewer)
    return worker_changes(now, theirs).verdict is Verdict.SAME


def _may_load_here(config: LoaderConfig) -> bool:
    """Not if loading asks which worker it is in, or stores anything: later workers would inherit an open file.
    Nor, without `seed=`, beside other ranks: loading would move the generator that they all shuffle with.
    Nor with `max_errors=`, under which a sample may end the process that loads it."""
    if config.max_errors:
        return False
    if config.persistent or config.timeout or config.worker_init_fn or (config.seed is None and config.world > 1):
        return False
    code = Graph(_roots(config)).code
    names = code.names.union(*(function.__code__.co_names for function in code.functions))
    writes = code.writes
    return not (
        names & {"get_worker_info", "getpid", "current_process", "lru_cache", "cached_property"}
        or writes.assigned
        or writes.filled
        or writes.perhaps_assigned
        or writes.sets_any
    )
