"""The executor of `num_workers=0`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from epochless._loader.config import LoaderConfig
from epochless._loader.execution import pinning
from epochless._loader.execution.executor import Job, WorkerExit
from epochless._loader.execution.fetch import END, Fetcher, StreamFetcher
from epochless._loader.execution.map_fetch import MapFetcher
from epochless._loader.execution.recycled import RecycledMemory
from epochless._loader.ipc.messages import OpenStream
from epochless._loader.randomness.isolation import Isolation
from epochless._system import rng
from epochless._system.signals import is_interruption
from epochless._system.stopwatch import TRANSPORT, Stopwatch
from epochless._watch import tracker
from epochless._watch.compare import Changes
from epochless._watch.paths import Roots
from epochless._watch.snapshot import Snapshot


class InlineExecutor:
    """Makes each batch in the trainer's process, when it is asked for."""

    size = 1
    prefetch_per_worker = 0
    copy_only = pins = False
    is_inline = True
    snapshot: Snapshot | None = None

    def __init__(self, config: LoaderConfig, seed: int) -> None:
        self.seed = seed
        self._roots = Roots(dataset=config.dataset, collate_fn=config.collate_fn)
        self._seeded, self._stream = config.seed is not None, config.stream
        self._pins = config.pin_memory and pinning.can_pin()
        self._job: Job | None = None
        self._private: list[Any] | None = None  # a stream's own states of the global generators
        self._isolation = Isolation(config.dataset, is_sampler=False)
        self._memory, self._watch = RecycledMemory(), Stopwatch(owns_process=False)
        self._fetcher: Fetcher = (
            StreamFetcher(self._roots, config.batch_size, config.drop_last)
            if config.stream
            else MapFetcher(self._roots, config.batched, self._memory.allocate, self._watch)
        )

    def apply(self, config: LoaderConfig, now: Snapshot | None, changes: Changes, keep_seed: bool) -> None:
        vars(self._roots)["collate_fn"] = config.collate_fn
        self._fetcher.notice_edits()
        self._isolation.notice_edits()

    def take_warnings(self) -> list[str]:
        return []

    def stacks(self, worker_ids: Iterable[int]) -> str:
        return ""

    def abort(self, worker_ids: Iterable[int], headline: str) -> list[WorkerExit]:
        raise NotImplementedError

    def frozen(self, worker_ids: Iterable[int]) -> None:
        return None

    def grow(self, size: int) -> None:
        raise NotImplementedError

    def missing(self) -> set[int]:
        return set()

    def open(self, worker: int, message: OpenStream) -> None:
        self._private = [] if self._seeded or message.shard.random is not None else None
        with self._own_randomness():
            self._fetcher.open(message)

    def submit(self, job: Job) -> None:
        self._job = job

    def flush(self) -> None:
        pass

    def cancel(self, jobs: list[Job]) -> None:
        self._job = None

    def poll(self, timeout: float | None) -> list[WorkerExit]:
        job = self._job
        assert job is not None
        self._watch.start()
        try:
            with tracker.Batch(job.load.epoch):
                batch = self._fetch(job)
            job.batch, job.ended, job.failed = batch, batch is END, self._fetcher.take_failed()
            if self._pins and not job.ended:
                with TRANSPORT:
                    job.batch = pinning.pin(batch)
        except Exception as error:
            if is_interruption(error):
                raise
            job.error = error
        finally:
            job.timing = self._watch.stop()
        job.shard, job.done, self._job = self._fetcher.shard, True, None
        return []

    def _fetch(self, job: Job) -> Any:
        if not self._seeded and self._private is None:
            return self._fetcher.fetch(job.load)
        with self._own_randomness():
            batch = self._fetcher.fetch(job.load)
        if self._isolation.may_have_missed:
            with self._own_randomness():
                batch = self._fetcher.fetch(job.load)
        return batch

    def recover(self) -> bool:
        return True

    def close(self) -> None:
        self._job = None
        self._memory.clear()

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Leave the program's generators as they were."""
        if self._stream and self._private is None:
            yield
            return
        seeder = self._fetcher.seeder
        held, can_repeat = ([], False) if self._stream else (seeder.held(), not seeder.reads_states)
        with self._isolation.apart(can_repeat, seeder.holds_torchscript), rng.preserved(held):
            if self._private:
                rng.restore(self._generators()[: len(self._private)], self._private)
            try:
                yield
            finally:
                self._private = rng.states(self._generators()) if self._stream else None

    def _generators(self) -> list[Any]:
        return [*rng.GLOBAL, *rng.of_cuda()]
