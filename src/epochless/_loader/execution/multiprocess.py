"""The executor of `num_workers` above 0."""

import signal
import threading
import time
from collections.abc import Iterable
from typing import Any

from epochless import _codec as codec
from epochless._loader import diagnostics, traps
from epochless._loader.config import LoaderConfig
from epochless._loader.execution import pinning, updates
from epochless._loader.execution.executor import Job, WorkerExit
from epochless._loader.execution.listener import Listener
from epochless._loader.execution.pool import Pool, WorkerHandle
from epochless._loader.execution.startup import StartupPayload
from epochless._loader.execution.worker import WorkerConfig
from epochless._loader.ipc.messages import (
    Cancel,
    Done,
    DropSlot,
    Loading,
    NewSlot,
    OpenStream,
    Ready,
    Task,
    Update,
    UpdateRejected,
)
from epochless._loader.seeding import derive_seed
from epochless._loader.traps import Frozen, RepeatedStream, Yielded
from epochless._system import ulimits
from epochless._system.signals import is_interruption, pass_on_interruption
from epochless._watch.compare import Changes
from epochless._watch.kinds import BASIC
from epochless._watch.snapshot import Snapshot


class ProcessExecutor:
    """Hands jobs to worker processes, takes in their results, and passes edits on to them."""

    is_inline = False

    def __init__(self, config: LoaderConfig, seed: int) -> None:
        self.size, self.prefetch_per_worker, self.seed = config.workers, config.prefetch, seed
        self.snapshot: Snapshot | None = None
        self.copy_only = False
        self._config = config
        self._pool = Pool(config.context, config.prefetch)
        self.pins = config.pin_memory and pinning.can_pin()
        self._pinner: pinning.Pinner | None = None
        self._listener: Listener | None = None
        self._reading = threading.RLock()  # between the trainer and the listener
        self._heard = False  # the listener has taken something in since the last poll
        self._deafened: tuple[Pool, Exception] | None = None  # what it failed with, for the next poll to raise
        self._jobs: dict[int, Job] = {}
        self._submitted = 0
        self._warnings: list[str] = []
        self._repeated, self._frozen = RepeatedStream(), Frozen()

    def missing(self) -> set[int]:
        return set(range(self.size)) - self._pool.workers.keys()

    def apply(self, config: LoaderConfig, now: Snapshot | None, changes: Changes, keep_seed: bool) -> None:
        assert now is not None
        self._config, earlier = config, self.snapshot
        if earlier is not None and (changes or self.missing()) and not keep_seed:
            self.seed = derive_seed(self.seed, "again")
        if earlier is not None and changes:
            self.copy_only = False
            self.cancel(list(self._jobs.values()))
            self._update(changes, earlier, now)
        self.snapshot = now
        if self.missing():
            self._launch(now)
        if self.pins and self._listener is None:
            self._start_pinning()

    def _update(self, changes: Changes, earlier: Snapshot, now: Snapshot) -> None:
        forks = self._config.forks
        try:
            packed = updates.pack(changes, earlier, now, forks)
        except OSError as error:
            pass_on_interruption(error)
            packed = None
            self._warnings.append(diagnostics.edit_too_large(ulimits.cause_of(error.errno)))
        if packed is None:
            self._replace_pool(kill=False)
            if not forks and (stuck := updates.unsendable_variables(changes)):
                self._warnings.append(diagnostics.unsendable(stuck))
            return
        payload, spans = packed
        for handle in self._pool.workers.values():
            handle.channel.post(Update(spans, updates.edited_names(changes), self.seed), payload.fd, payload)
            handle.channel.flush(block=False)

    def _launch(self, snapshot: Snapshot) -> None:
        config = self._config
        shape = config.stream, config.batched, config.batch_size, config.drop_last, config.unwatched
        draws_again = config.seed is None and (self.size > 1 or not config.persistent)
        missing = [WorkerConfig(each, self.size, self.seed, *shape, draws_again) for each in sorted(self.missing())]
        try:
            self._pool.launch(missing, StartupPayload(snapshot))
        except BaseException:
            self._replace_pool(kill=True)
            raise
        if self._listener is not None:
            self._listener.wake()

    def _start_pinning(self) -> None:
        try:
            self._pinner = self._pinner or pinning.Pinner()
            self._listener = Listener(self._listen)
        except RuntimeError:
            if ulimits.can_start_threads(1):  # so it is the device's error
                raise
            self._warnings.append(diagnostics.pins_late(ulimits.cause_of_no_thread()))

    def open(self, worker: int, message: OpenStream) -> None:
        self._pool.workers[worker].channel.post(message)

    def submit(self, job: Job) -> None:
        handle = self._pool.workers[job.worker]
        job.id = self._submitted = self._submitted + 1
        freed = handle.slots.freed()
        try:
            indices, seed, epoch, tolerant, skipped = job.load
            encoded = not set(map(type, indices if type(indices) is list else [indices])) <= BASIC
            handle.channel.post(
                Task(
                    job.id,
                    codec.encode(indices) if encoded else indices,
                    seed,
                    epoch,
                    encoded,
                    freed,
                    tolerant,
                    skipped,
                )
            )
        except Exception as error:  # the indices cannot be pickled
            if is_interruption(error):
                raise
            handle.slots.free_again(freed)
            job.error, job.done = error, True
            return
        self._jobs[job.id] = job

    def flush(self) -> None:
        for handle in self._pool.workers.values():
            if handle.channel.outbox:
                handle.channel.flush(block=False)

    def cancel(self, jobs: list[Job]) -> None:
        pending = [job for job in jobs if self._jobs.pop(job.id, None)]
        for worker_id in {job.worker for job in pending} & self._pool.workers.keys():
            handle, its_own = self._pool.workers[worker_id], [job for job in pending if job.worker == worker_id]
            handle.given_up.update({job.id: job.load._replace(skipped=None) for job in its_own if job.load.tolerant})
            handle.channel.post(Cancel([job.id for job in its_own]))
            handle.channel.flush(block=False)

    def poll(self, timeout: float | None) -> list[WorkerExit] | None:
        if self._listener is None:
            return self._poll(timeout)
        with self._reading:
            (heard, self._heard), (deafened, self._deafened) = (self._heard, False), (self._deafened, None)
            if deafened is not None and deafened[0] is self._pool and not self._pool.closed():
                raise deafened[1]
            return (self._poll(0) or []) if heard else self._poll(timeout)

    def _listen(self) -> list[int]:
        """In the listener's thread: take in what has come, and return the sockets to wait for next."""
        with self._reading:
            pool = self._pool
            handles = [handle for handle in list(pool.workers.values()) if handle.process is not None]
            try:
                for handle in handles:
                    while (received := handle.channel.receive(block=False)) is not None:
                        self._heard = True
                        for message, fd in received:
                            self._take(handle, message, fd)
            except Exception as error:  # most often, the trainer has just closed the pool
                self._deafened = pool, error
                return []
            sockets = [handle.channel.socket.fileno() for handle in handles if not handle.channel.closed]
            return [number for number in sockets if number >= 0]

    def _poll(self, timeout: float | None) -> list[WorkerExit] | None:
        events = self._pool.wait(timeout)
        if self._pool.closed():
            return []
        gone = set()
        for worker_id, ended in events:
            handle = self._pool.workers[worker_id]
            while (received := handle.channel.receive(block=False)) is not None:
                for message, fd in received:
                    self._take(handle, message, fd)
                if received and isinstance(received[-1][0], Done) and not ended:
                    break
            if ended or handle.channel.closed:
                gone.add(worker_id)
        return [self._lose(worker_id) for worker_id in sorted(gone)] if events else None

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken

    def _take(self, handle: WorkerHandle, message: Any, fd: int | None) -> None:
        if isinstance(message, Done):
            _has_reached(handle, message.id + 1)
            self._finish(handle, message)
        elif isinstance(message, NewSlot) and fd is not None:
            handle.slots.add(message, fd)
        elif isinstance(message, DropSlot):
            handle.slots.drop(message)
        elif isinstance(message, Loading):
            _has_reached(handle, message.id)
            if (job := self._jobs.get(message.id)) is not None:
                job.place = message.place
        elif isinstance(message, Ready):
            handle.ready = True
        elif isinstance(message, UpdateRejected):
            handle.stale = True
        else:
            self._warnings.append(message.message)

    def _finish(self, handle: WorkerHandle, message: Done) -> None:
        job = self._jobs.pop(message.id, None)
        if job is None:
            if message.packed is not None:
                handle.slots.discard(message.packed)
            return
        started, job.basis = time.perf_counter(), message.basis
        try:
            if message.failed:
                job.failed = tuple((place, failure.rebuild()) for place, failure in message.failed)
            if message.failure is not None:
                job.error = message.failure.rebuild()
            elif message.packed is None:
                job.ended = True
            elif self._pinner is None:
                batch = handle.slots.unpack(message.packed)
                job.batch = pinning.pin(batch) if self.pins else batch
            else:
                job.pinned = self._pinner.submit(handle.slots.unpack(message.packed))
        except Exception as error:
            if is_interruption(error):
                raise
            job.error = error
        job.timing, job.unpacking = message.timing, time.perf_counter() - started
        if message.yielded is not None and message.shard is not None:
            found = self._repeated.message(
                job.worker, Yielded(*message.yielded), message.shard.ended, self._config.dataset
            )
            self._warnings += [found] if found else []
        job.shard, job.done, self.copy_only = message.shard, True, message.copy_only

    def _lose(self, worker_id: int) -> WorkerExit:
        handle = self._pool.workers[worker_id]
        jobs = [job for job in self._jobs.values() if job.worker == worker_id]
        pid = handle.process.pid
        code = self._pool.remove(worker_id)
        self.cancel(jobs)
        if handle.stale:
            return WorkerExit(worker_id, None, None)
        # A task that was given up may be in the way. Its samples are suspect too, and none is blamed yet.
        earlier = [load for number, load in sorted(handle.given_up.items()) if not jobs or number < jobs[0].id]
        loads = [*earlier, *(job.load for job in jobs)]
        loading, progress = next(iter(loads), None), (jobs[0].place if jobs and not earlier else None, tuple(loads[1:]))
        if code is not None and code < 0:
            headline = f"DataLoader worker (pid {pid}) is killed by signal: {_signal_text(-code)}."
            loading = loading if handle.ready else None
            return WorkerExit(worker_id, f"was killed by {_signal_name(-code)}", loading, headline, *progress)
        if not handle.ready and code != 255:  # 255 is all that is known once a fork server has gone
            raise RuntimeError(
                f"DataLoader worker {worker_id} exited with code {code} while it was starting; its error is "
                "printed above. Workers that are not forked import the main script, so it needs an "
                "`if __name__ == '__main__':` guard."
            )
        headline = f"DataLoader worker (pid {pid}) exited unexpectedly with exit code {code}."
        return WorkerExit(worker_id, f"exited with code {code}", loading, headline, *progress)

    def stacks(self, worker_ids: Iterable[int]) -> str:
        return "\n".join(
            f"Worker {worker_id} is here:\n{self._pool.workers[worker_id].stack()}"
            for worker_id in sorted(set(worker_ids))
        )

    def frozen(self, worker_ids: Iterable[int]) -> str | None:
        workers = self._pool.workers
        stuck = [each for each in set(worker_ids) & workers.keys() if self._frozen.is_frozen(workers[each].process.pid)]
        return traps.frozen_after_fork(self.stacks(stuck[:1])) if stuck else None

    def abort(self, worker_ids: Iterable[int], headline: str) -> list[WorkerExit]:
        exits = []
        with self._reading:
            for worker_id in sorted(set(worker_ids)):
                handle = self._pool.workers[worker_id]
                stack = f"Worker {worker_id} is here:\n{handle.stack()}"
                handle.signal(signal.SIGKILL)
                cause = f"was stuck for timeout={self._config.timeout} seconds"
                exits.append(self._lose(worker_id)._replace(cause=cause, headline=headline, stack=stack))
        return exits

    def grow(self, size: int) -> None:
        assert self.snapshot is not None
        before, self.size = self.size, size
        try:
            self._launch(self.snapshot)
        except BaseException:
            self.size = before
            raise

    def recover(self) -> bool:
        """Anywhere but in the wait, a message may have been half sent or half taken in."""
        if self._pool.waiting:
            self._pool.waiting = False
            return False
        self._replace_pool(kill=False)
        return True

    def close(self) -> None:
        self._jobs.clear()
        self._pool.close()
        for thread in self._listener, self._pinner:
            if thread is not None:
                thread.close()

    def _replace_pool(self, kill: bool) -> None:
        self._jobs.clear()
        old, self._pool = self._pool, Pool(self._config.context, self.prefetch_per_worker)
        old.kill() if kill else old.close()


def _has_reached(handle: WorkerHandle, task_id: int) -> None:
    for number in list(handle.given_up):
        if number < task_id:
            del handle.given_up[number]


def _signal_text(number: int) -> str:
    return signal.strsignal(number) or f"Unknown signal {number}"


def _signal_name(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return name + (" (which often means that memory ran out)" if number == signal.SIGKILL else "")
