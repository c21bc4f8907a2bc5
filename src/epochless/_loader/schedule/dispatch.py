"""One pass over a map-style dataset or a stream: which jobs to hand out, and in which order to deliver them.

`cursor` moves only when a batch has been delivered, and `redo` makes all undelivered jobs again from it.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from epochless._loader.config import LoaderConfig
from epochless._loader.execution.executor import DEEP, Executor, Job
from epochless._loader.ipc.messages import BatchRequest, OpenStream
from epochless._loader.schedule.batching import IndexBatch
from epochless._loader.schedule.cursor import Cursor, ShardState
from epochless._loader.schedule.index_stream import IndexStream
from epochless._loader.seeding import derive_seed

_DEEPEST = 16  # copy-only jobs in all: many workers keep up anyway, and each job holds a slot

_epochs = itertools.count()


class Dispatcher:
    """Hands one pass's jobs to an executor, and says which is next to be delivered."""

    def __init__(self, config: LoaderConfig, cursor: Cursor) -> None:
        self.config, self.cursor, self._epoch = config, cursor, next(_epochs)

    @property
    def jobs(self) -> list[Job]:
        """Handed out and not yet delivered."""
        raise NotImplementedError

    @property
    def all_handed_out(self) -> bool:
        raise NotImplementedError

    @property
    def over(self) -> bool:
        raise NotImplementedError

    @property
    def replays(self) -> bool:
        """Whether redoing a job means reading again up to it, which needs workers seeded as before."""
        return False

    def fill(
        self, executor: Executor, prefetch_per_worker: int, elsewhere: int = 0, leaving: Job | None = None
    ) -> None:
        """Hand out jobs until each worker has `prefetch_per_worker`, counting `elsewhere` that belong to another pass,
        and not counting one that is about to be delivered."""
        raise NotImplementedError

    def ready(self) -> Job | None:
        raise NotImplementedError

    def after(self, job: Job) -> Cursor:
        """What the cursor will be once the job is delivered."""
        raise NotImplementedError

    def drop_delivered(self) -> None:
        """Forget the jobs that have been delivered."""
        raise NotImplementedError

    def redo(self, executor: Executor, workers: Collection[int]) -> None:
        raise NotImplementedError

    def notice_edits(self) -> None:
        """What has been delivered was made from the dataset as it was before."""

    def _seed(self, *place: int | str) -> int | None:
        config = self.config
        return None if config.seed is None else derive_seed(config.seed, config.rank, self.cursor.epoch, *place)


class MapDispatcher(Dispatcher):
    """One job for each batch of indices, to the workers in turn."""

    def __init__(self, config: LoaderConfig, cursor: Cursor, order: IndexStream) -> None:
        super().__init__(config, cursor)
        self.order = order
        self.drawing = False  # stays true if a draw was interrupted, which may have killed the sampler's generator
        self._draws: dict[int, IndexBatch] = {}
        self._jobs: dict[int, Job] = {}
        self._exhausted = False
        self._handed_over: Job | None = None
        self._held_back: list[int] = []

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    @property
    def all_handed_out(self) -> bool:
        return self._exhausted and not self._held_back

    @property
    def over(self) -> bool:
        return self.all_handed_out and not self._jobs

    def draw(self, count: int) -> None:
        """Draw indices now, as torch would, though the jobs are handed out later."""
        while len(self._jobs) + len(self._held_back) < count and not self._exhausted:
            self.drawing = True
            draw = next(self.order, None)
            if draw is None:
                self._exhausted = True
            else:
                position = self.order.drawn - 1
                self._draws[position] = draw
                if position not in self.cursor.early:
                    self._held_back.append(position)
            self.drawing = False

    def fill(
        self, executor: Executor, prefetch_per_worker: int, elsewhere: int = 0, leaving: Job | None = None
    ) -> None:
        deep = min(DEEP * executor.size, _DEEPEST)
        if not (
            executor.copy_only
            and self.order.unobservable
            and not elsewhere
            and deep > (prefetch_per_worker + 1) * executor.size
        ):
            self.draw(prefetch_per_worker * executor.size - elsewhere + (leaving is not None))
        elif len(self._jobs) <= max((prefetch_per_worker + 1) * executor.size, deep // 2):
            self.draw(deep)
        while self._held_back and not (executor.is_inline and self._jobs):
            position = self._held_back[0]
            worker = position % executor.size if self.config.in_order else self._least_busy(executor.size, position)
            job = self._jobs[position] = Job(worker, self._request(position, self._draws[position].indices), position)
            del self._held_back[0]
            executor.submit(job)
        executor.flush()

    def later(self, job: Job) -> Iterator[Any]:
        """The indices of the batches that follow it, drawn as they are asked for."""
        for position in range(job.position + 1, job.position + 1 + _DEEPEST):
            while self.order.drawn <= position and not self._exhausted:
                self.draw(len(self._jobs) + len(self._held_back) + 1)
            if position in self._draws:
                yield self._draws[position].indices

    def substitute(self, executor: Executor, job: Job, indices: Any, others: Iterator[Any]) -> None:
        """Make a batch of other indices in its place."""
        new = Job(job.worker, self._request(job.position, indices), job.position, stand_ins=others)
        self._jobs[job.position] = new
        executor.submit(new)
        executor.flush()

    def _request(self, position: int, indices: Any) -> BatchRequest:
        config = self.config
        if not config.max_errors:
            return BatchRequest(indices, self._seed(position), self._epoch)
        return BatchRequest(indices, self._seed(position), self._epoch, True, config.suspects.skipped(config, indices))

    def _least_busy(self, size: int, position: int) -> int:
        busy = collections.Counter(job.worker for job in self._jobs.values() if not job.done)
        return min(range(size), key=lambda worker: (busy[worker], (worker - position) % size))

    def ready(self) -> Job | None:
        if self.config.in_order:
            job = self._jobs[min(self._jobs)] if self._jobs else None
            return (
                job if job is not None and job.done and job.position < min(self._held_back, default=math.inf) else None
            )
        return next((job for job in self._jobs.values() if job.done), None)

    def after(self, job: Job) -> Cursor:
        cursor, self._handed_over = self.cursor, job
        position, state, tally = cursor.position, cursor.sampler_state, cursor.tally
        taken = {*cursor.early, job.position}
        while position in taken and position in self._draws:
            taken.remove(position)
            (_, state, tally), position = self._draws[position], position + 1
        upcoming = self._draws[position].tally if position in self._draws else None
        return Cursor(cursor.epoch, cursor.opening, position, tuple(taken), state, (), 0, False, tally, upcoming)

    def drop_delivered(self) -> None:
        if self._handed_over is not None and self._handed_over.delivered:
            self._jobs.pop(self._handed_over.position, None)
        while self._draws and (position := next(iter(self._draws))) < self.cursor.position:
            del self._draws[position]

    def redo(self, executor: Executor, workers: Collection[int]) -> None:
        # Workers that "auto" added within the pass are not started again after `close()`.
        void = [job for job in self._jobs.values() if job.worker in workers or job.worker >= executor.size]
        executor.cancel(void)
        for job in void:
            del self._jobs[job.position]
        self._held_back = sorted(self._draws.keys() - self._jobs.keys() - set(self.cursor.early))


class StreamDispatcher(Dispatcher):
    """A queue of jobs for each worker's shard of a stream, delivered in turn."""

    def __init__(self, config: LoaderConfig, cursor: Cursor, serial: int) -> None:
        self._serial = serial
        shards = cursor.shards or (ShardState(),) * max(1, config.workers)
        super().__init__(config, cursor._replace(shards=shards))
        self._queues: list[collections.deque[Job]] = [collections.deque() for _ in shards]
        self._unopened = set(range(len(shards)))

    @property
    def jobs(self) -> list[Job]:
        return [job for worker in self._live() for job in self._queues[worker]]

    @property
    def all_handed_out(self) -> bool:
        return not self._unopened and all(self._end_in_sight(worker) for worker in self._live())

    @property
    def over(self) -> bool:
        return not self._unopened and not self._live()

    @property
    def replays(self) -> bool:
        return any(shard.taken and shard.state is None for shard in self.cursor.shards)

    def notice_edits(self) -> None:
        shards = (
            shard._replace(fingerprint=0, restarted_at=shard.taken)
            if shard.memoryless
            else shard._replace(fingerprint=None)
            for shard in self.cursor.shards
        )
        self.cursor = self.cursor._replace(shards=tuple(shards))

    def _live(self) -> list[int]:
        """The workers that have more, starting with the one whose turn it is."""
        shards, turn = self.cursor.shards, self.cursor.turn
        return [worker for worker in (*range(turn, len(shards)), *range(turn)) if not shards[worker].ended]

    def _end_in_sight(self, worker: int) -> bool:
        return any(job.shard is not None and job.shard.ended for job in self._queues[worker])

    def fill(
        self, executor: Executor, prefetch_per_worker: int, elsewhere: int = 0, leaving: Job | None = None
    ) -> None:
        for worker in sorted(self._unopened):
            seeds = self.cursor.opening.base_seed, self._seed("stream", worker)
            executor.open(worker, OpenStream(*seeds, self.cursor.shards[worker], self._serial))
            self._unopened.remove(worker)
        for worker in self._live():
            queue = self._queues[worker]
            while len(queue) < prefetch_per_worker + (
                leaving is not None and leaving.worker == worker
            ) and not self._end_in_sight(worker):
                queue.append(Job(worker, BatchRequest(None, None, self._epoch)))
                executor.submit(queue[-1])
        executor.flush()

    def ready(self) -> Job | None:
        for worker in self._live()[: 1 if self.config.in_order else None]:
            if self._queues[worker] and self._queues[worker][0].done:
                return self._queues[worker][0]
        return None

    def drop_delivered(self) -> None:
        for queue in self._queues:
            if queue and queue[0].delivered:
                queue.popleft()

    def after(self, job: Job) -> Cursor:
        cursor = self.cursor
        shards = list(cursor.shards)
        assert job.shard is not None
        shards[job.worker] = job.shard._replace(random=job.shard.random or shards[job.worker].random)
        turn = (job.worker + 1) % len(shards)
        return cursor._replace(position=cursor.position + (not job.ended), shards=tuple(shards), turn=turn)

    def redo(self, executor: Executor, workers: Collection[int]) -> None:
        for worker in workers:
            executor.cancel(list(self._queues[worker]))
            self._queues[worker].clear()
            self._unopened.add(worker)
