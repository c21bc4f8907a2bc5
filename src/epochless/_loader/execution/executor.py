"""A job is one batch to be made, and a crew is whoever makes them: worker processes, or the trainer itself."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from epochless._loader.config import LoaderConfig
from epochless._loader.ipc.messages import BatchRequest, OpenStream
from epochless._loader.schedule.cursor import ShardState

DEEP = 8  # jobs for each worker while batches are effortless, so that it sleeps and wakes less often


@dataclass(slots=True, eq=False)
class Job:
    worker: int
    load: BatchRequest
    position: int = 0
    id: int = -1
    done: bool = False
    delivered: bool = False
    batch: Any = None
    pinned: "Future[Any] | None" = None
    error: BaseException | None = None
    ended: bool = False  # a stream had no more
    shard: ShardState | None = None


class WorkerExit(NamedTuple):
    """A worker that has gone. `cause` is None if it left because it could not apply an update."""

    worker: int
    cause: str | None
    loading: BatchRequest | None


class Executor(Protocol):
    size: int
    seed: int
    prefetch_per_worker: int  # jobs to keep under way for each worker
    copy_only: bool  # the latest batch was small, and only copied from the cache

    def sync_workers(self, config: LoaderConfig, new_pass: bool, keep_seed: bool) -> bool:
        """Bring every worker to the dataset as it is now, starting those that are missing.
        True if there was an edit, in which case all jobs have been cancelled."""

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
