"""A job is one batch to be made, and an executor is whoever makes them: worker processes, or the trainer itself."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from epochless._loader.config import LoaderConfig
from epochless._loader.ipc.messages import BatchRequest, OpenStream
from epochless._loader.schedule.cursor import ShardState
from epochless._store.shm import segment
from epochless._system.stopwatch import Timing
from epochless._watch.compare import Changes
from epochless._watch.snapshot import Snapshot

DEEP = 8  # jobs for each worker while batches are only copied from a cache, so that it sleeps and wakes less often


@dataclass(slots=True, eq=False)
class Job:
    """One batch, from its dispatch to its delivery. The executor fills in the result."""

    worker: int
    load: BatchRequest
    position: int = 0
    id: int = -1
    done: bool = False
    delivered: bool = False
    batch: Any = None
    pinned: "Future[Any] | None" = None
    error: BaseException | None = None
    ended: bool = False  # there is no batch: a stream had no more, or every sample was left out
    shard: ShardState | None = None
    timing: Timing | None = None
    unpacking: float = 0.0  # seconds, in the trainer
    failed: tuple[tuple[int, BaseException], ...] = ()  # the places that raised
    place: int | None = None  # that the worker has announced
    stand_ins: Iterator[Any] | None = None  # if it stands in for a batch without samples: those yet to be tried
    basis: dict[str, int] | None = None  # as in `Done`

    @property
    def is_outdated(self) -> bool:
        """Whether it holds entries of a cache in which a check has since found a wrong one."""
        return bool(self.basis) and any(
            (segment.counter(name, segment.OUTDATINGS) or 0) > count for name, count in (self.basis or {}).items()
        )


class WorkerExit(NamedTuple):
    """A worker that has gone. `cause` is None if it left because it could not apply an update."""

    worker: int
    cause: str | None
    loading: BatchRequest | None
    headline: str = ""  # the same in torch's words, which scripts search logs for
    place: int | None = None  # in the batch, if it was announcing its samples
    waiting: tuple[BatchRequest, ...] = ()  # behind `loading`
    stack: str = ""


class Executor(Protocol):
    """Makes the batches of the jobs that it is given. It detects no edit: it is told of them."""

    size: int
    seed: int
    prefetch_per_worker: int  # jobs to keep under way
    copy_only: bool  # the latest batch was small, and only copied from the cache
    is_inline: bool  # it reads the user's own objects
    pins: bool  # in a thread, so results are worth taking in before their turn
    snapshot: Snapshot | None  # of what the workers have

    def apply(self, config: LoaderConfig, now: Snapshot | None, changes: Changes, keep_seed: bool) -> None:
        """Bring every worker to `now`, starting those that are missing. Any change cancels all jobs."""

    def take_warnings(self) -> list[str]:
        """What the workers have warned of."""

    def stacks(self, worker_ids: Iterable[int]) -> str:
        """Where these workers are."""

    def frozen(self, worker_ids: Iterable[int]) -> str | None:
        """Ask again and again while they are silent. A warning, once one of them has long been at a lock."""

    def abort(self, worker_ids: Iterable[int], headline: str) -> list[WorkerExit]:
        """Kill workers that are stuck."""

    def grow(self, size: int) -> None:
        """Start more workers beside those that run, which the dataset must still be the same for."""

    def missing(self) -> set[int]:
        """The workers that are not running."""

    def open(self, worker: int, message: OpenStream) -> None: ...
    def submit(self, job: Job) -> None: ...
    def flush(self) -> None:
        """Send what has been submitted."""

    def cancel(self, jobs: list[Job]) -> None: ...

    def poll(self, timeout: float | None) -> list[WorkerExit] | None:
        """Wait until something happens, and mark the jobs that are done. None if the time ran out."""

    def recover(self) -> bool:
        """After an interruption. True if all jobs are void."""

    def close(self) -> None: ...
