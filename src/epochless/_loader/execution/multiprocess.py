"""The crew of worker processes: hands out jobs, takes in their results, and keeps the workers up to date."""

import signal
from collections.abc import Iterable
from typing import Any

from epochless import _codec as codec
from epochless._loader.config import Settings
from epochless._loader.execution import pinning, updates
from epochless._loader.execution.executor import Job, Loss
from epochless._loader.execution.pool import Member, Pool
from epochless._loader.execution.startup import Cargo
from epochless._loader.execution.worker import Setup
from epochless._loader.ipc.messages import Cancel, Done, DropSlot, NewSlot, OpenStream, Ready, Stale, Task, Update
from epochless._loader.schedule.state import Progress
from epochless._loader.seeding import mix
from epochless._signals import is_interruption
from epochless._warnings import warn
from epochless._watch.kinds import BASIC
from epochless._watch.snapshot import Snapshot
from epochless._watch.walk import Roots


class ProcessCrew:
    def __init__(self, settings: Settings, seed: int, progress: Progress) -> None:
        self.size, self.depth, self.seed = settings.workers, settings.prefetch, seed
        self._settings, self._progress = settings, progress
        self._pool = Pool(settings.context, settings.prefetch)
        self._pinner = pinning.Pinner() if settings.pin_memory and pinning.can_pin() else None
        self._roots = Roots()
        self._snapshot: Snapshot | None = None  # of what the workers have
        self._jobs: dict[int, Job] = {}
        self._submitted = 0
        self.effortless = False
        self._warnings: list[str] = []

    def missing(self) -> set[int]:
        return set(range(self.size)) - self._pool.members.keys()

    @property
    def pins(self) -> bool:
        return self._pinner is not None

    def catch_up(self, settings: Settings, new_pass: bool, keep_seed: bool) -> bool:
        self._settings = settings
        vars(self._roots).update(dataset=settings.dataset, collate_fn=settings.collate_fn)
        earlier, now = self._snapshot, self._progress.looks.take(self._roots, settings.unwatched, new_pass)
        changes = [] if earlier is None else now.changes(earlier)
        if earlier is not None and (changes or self.missing()) and not keep_seed:
            self.seed = mix(self.seed, "again")
        if earlier is not None and changes:
            self._progress.updates += 1
            self.effortless = False
            self.cancel(list(self._jobs.values()))
            if packed := updates.pack(changes, earlier, now, self._roots, settings):
                parcel, label, whole = packed
                for member in self._pool.members.values():
                    member.channel.post(Update(label, whole, self.seed), parcel.fd, parcel)
                    member.channel.flush(block=False)
            else:
                self._replace_pool(kill=False)
        self._snapshot = now
        if self.missing():
            now.loading_writes(settings.worker_init_fn)  # read once here, not in each forked worker
            self._launch()
        return bool(changes)

    def _launch(self) -> None:
        settings = self._settings
        shape = settings.stream, settings.batched, settings.batch_size, settings.drop_last, settings.unwatched
        missing = [Setup(lane, self.size, self.seed, *shape) for lane in sorted(self.missing())]
        try:
            self._pool.launch(missing, Cargo(self._roots, settings.worker_init_fn))
        except BaseException:
            self._replace_pool(kill=True)
            raise

    def open(self, worker: int, message: OpenStream) -> None:
        self._pool.members[worker].channel.post(message)

    def submit(self, job: Job) -> None:
        member = self._pool.members[job.worker]
        job.id = self._submitted = self._submitted + 1
        freed = member.slots.freed()
        try:
            indices, seed = job.load
            encoded = not set(map(type, indices if type(indices) is list else [indices])) <= BASIC
            member.channel.post(Task(job.id, codec.encode(indices) if encoded else indices, seed, encoded, freed))
        except Exception as error:  # the indices cannot be pickled
            if is_interruption(error):
                raise
            member.slots.free_again(freed)
            job.error, job.done = error, True
            return
        self._jobs[job.id] = job

    def flush(self) -> None:
        for member in self._pool.members.values():
            if member.channel.outbox:
                member.channel.flush(block=False)

    def cancel(self, jobs: list[Job]) -> None:
        pending = [job for job in jobs if self._jobs.pop(job.id, None)]
        for lane in {job.worker for job in pending} & self._pool.members.keys():
            channel = self._pool.members[lane].channel
            channel.post(Cancel([job.id for job in pending if job.worker == lane]))
            channel.flush(block=False)

    def work(self, timeout: float | None) -> list[Loss] | None:
        events = self._pool.wait(timeout)
        if self._pool.closed():
            return []
        gone = set()
        for lane, ended in events:
            member = self._pool.members[lane]
            while (received := member.channel.receive(block=False)) is not None:
                for message, fd in received:
                    self._take(member, message, fd)
                if received and isinstance(received[-1][0], Done) and not ended:
                    break
            if ended or member.channel.closed:
                gone.add(lane)
        return [self._lose(lane) for lane in sorted(gone)] if events else None

    def give_warnings(self) -> None:
        """The workers', once each, at a moment when one that is raised as an error breaks nothing."""
        while self._warnings:
            message = self._warnings.pop(0)
            if message not in self._progress.warned:
                self._progress.warned.add(message)
                warn(message)

    def _take(self, member: Member, message: Any, fd: int | None) -> None:
        if isinstance(message, Done):
            self._finish(member, message)
        elif isinstance(message, NewSlot) and fd is not None:
            member.slots.add(message, fd)
        elif isinstance(message, DropSlot):
            member.slots.drop(message)
        elif isinstance(message, Ready):
            member.ready = True
        elif isinstance(message, Stale):
            member.stale = True
        else:
            self._warnings.append(message.message)

    def _finish(self, member: Member, message: Done) -> None:
        job = self._jobs.pop(message.id, None)
        if job is None:
            if message.packed is not None:
                member.slots.discard(message.packed)
            return
        try:
            if message.failure is not None:
                job.error = message.failure.rebuild()
            elif message.packed is None:
                job.ended = True
            elif self._pinner is None:
                job.batch = member.slots.unpack(message.packed)
            else:
                job.pinned = self._pinner.submit(member.slots.unpack(message.packed))
        except Exception as error:
            if is_interruption(error):
                raise
            job.error = error
        job.lane, job.done, self.effortless = message.lane, True, message.effortless

    def _lose(self, lane: int) -> Loss:
        member = self._pool.members[lane]
        jobs = [job for job in self._jobs.values() if job.worker == lane]
        code = self._pool.remove(lane)
        self.cancel(jobs)
        if member.stale:
            return Loss(lane, None, None)
        if code is not None and code < 0:
            return Loss(lane, f"was killed by {_signal_name(-code)}", jobs[0].load if jobs and member.ready else None)
        if not member.ready and code != 255:  # 255 is all that is known once a fork server has gone
            raise RuntimeError(
                f"DataLoader worker {lane} exited with code {code} while it was starting; its error is printed above. "
                "Workers that are not forked import the main script, so it needs an `if __name__ == '__main__':` guard."
            )
        return Loss(lane, f"exited with code {code}", jobs[0].load if jobs else None)

    def stacks(self, lanes: Iterable[int]) -> str:
        return "\n".join(f"Worker {lane} is here:\n{self._pool.members[lane].stack()}" for lane in sorted(set(lanes)))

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
        if self._pinner is not None:
            self._pinner.close()

    def _replace_pool(self, kill: bool) -> None:
        self._jobs.clear()
        old, self._pool = self._pool, Pool(self._settings.context, self.depth)
        old.kill() if kill else old.close()


def _signal_name(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return name + (" (which often means that memory ran out)" if number == signal.SIGKILL else "")
