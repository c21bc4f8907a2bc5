"""A worker process: takes tasks and updates in order, and answers each task with a batch or a failure."""

import collections
import contextlib
import faulthandler
import fcntl
import gc
import itertools
import os
import signal
import socket
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from epochless import _codec as codec
from epochless._codec import arrays
from epochless._codec.batch import gather
from epochless._loader import diagnostics, seeding
from epochless._loader.execution.fetch import END, Fetcher, StreamFetcher
from epochless._loader.execution.map_fetch import MapFetcher
from epochless._loader.execution.private_caches import PrivateCaches
from epochless._loader.execution.startup import Arrival
from epochless._loader.ipc.channel import Channel
from epochless._loader.ipc.messages import (
    BatchRequest,
    Cancel,
    Done,
    Failure,
    Loading,
    OpenStream,
    Ready,
    Task,
    Update,
    UpdateRejected,
    Warned,
)
from epochless._loader.ipc.slots import WorkerSlots
from epochless._loader.traps import RepeatedGenerators
from epochless._system.posix import keep_freed_memory
from epochless._system.signals import ignoring_failure
from epochless._system.stopwatch import TRANSPORT, Stopwatch
from epochless._system.torch_compat import collate_tensor_fn, default_collate_fn_map, set_worker_info
from epochless._system.warnings import forward_warnings, warn
from epochless._watch import patch, tracker
from epochless._watch.baseline import WorkerBaseline
from epochless._watch.paths import Excluded, Roots

# Terminals and schedulers send these to the whole process group. What happens then is the trainer's decision.
GROUP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
SHOW_STACK = signal.SIGURG  # does nothing to a process that has no handler for it yet
_SMALL_BATCH = 2**21  # bytes up to which waking a process costs about as much as the copy

_fork = threading.local()


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is told at its start, beside the dataset."""

    id: int
    count: int
    base_seed: int
    stream: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    unwatched: Excluded
    draws_again: bool = False  # another worker, now or later, starts from the same copy of the dataset


def main(
    config: WorkerConfig, payload: Arrival, end: socket.socket, lifeline: socket.socket, stacks: "Connection"
) -> None:
    _leave_signals_to_the_trainer()
    _die_with_the_trainer(lifeline)
    os.set_blocking(stacks.fileno(), False)  # nobody may be reading
    faulthandler.register(SHOW_STACK, stacks.fileno(), all_threads=True)
    torch.set_num_threads(1)
    keep_freed_memory()
    gc.freeze()  # a collection would write to every object that a fork has shared, and so copy them all
    _Worker(config, payload, Channel(end, blocking=True)).run()
    faulthandler.unregister(SHOW_STACK)


def _leave_signals_to_the_trainer() -> None:
    signal.set_wakeup_fd(-1)
    for number in GROUP_SIGNALS:
        signal.signal(number, _ignore)  # SIG_IGN would be passed on to programs that the dataset runs
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)


def _ignore(*_: object) -> None:
    pass


def before_fork() -> None:
    """A helper that the dataset forks must obey `terminate()`, even one that comes before it has run a line."""
    is_ignored = signal.getsignal(signal.SIGTERM) is _ignore
    _fork.holds_term = is_ignored and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def after_fork_in_parent() -> None:
    if getattr(_fork, "holds_term", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def after_fork() -> None:
    if signal.getsignal(signal.SIGTERM) is _ignore:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    after_fork_in_parent()


def _die_with_the_trainer(lifeline: socket.socket) -> None:
    """Nobody ever writes to the lifeline, so any event on it means that its end has closed."""
    lifeline.setblocking(True)
    if not hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(RuntimeError):  # without the thread, it still ends when it next reads its channel
            threading.Thread(target=lambda: (lifeline.recv(1), os._exit(0)), daemon=True).start()
        return
    # The kernel sends the signal, so this works even in the middle of a call that never returns.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        lifeline.recv(1)
        os._exit(0)


def _request_of(task: Task) -> BatchRequest:
    return BatchRequest(
        codec.decode(task.indices) if task.encoded else task.indices, task.seed, task.epoch, task.tolerant, task.skipped
    )


class _Worker:
    """The loop of one worker process."""

    def __init__(self, config: WorkerConfig, payload: Arrival, channel: Channel) -> None:
        self._config, self._channel = config, channel
        self._pid = os.getpid()
        self._sending = threading.RLock()
        self._queue: collections.deque[tuple[Any, int | None]] = collections.deque()
        self._slots, self._watch = WorkerSlots(self._send), Stopwatch(owns_process=True)
        self._task_id = -1
        self._private_caches: PrivateCaches | None = None
        self._generators: RepeatedGenerators | None = None
        self._broken: Exception | None = None  # by worker_init_fn or the dataset's arrival; fails every task
        self._unopened: Exception | None = None  # by iter(dataset); fails the next task
        forward_warnings(lambda message: self._send(Warned(message)))
        if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = self._stack
        self._identify(config.base_seed, None)
        self._send(Ready())
        try:
            self._adopt(payload.load(config.unwatched))
        except Exception as error:
            self._adopt(WorkerBaseline.take(Roots(dataset=None, collate_fn=None), config.unwatched))
            self._broken = error
        else:
            self._slots.note_shared_tensors()
            self._start(config.base_seed)

    def run(self) -> None:
        while self._listen():
            message, fd = self._queue.popleft()
            if isinstance(message, Task):
                self._send(self._work(message))
            elif isinstance(message, OpenStream):
                self._open(message)
            elif fd is not None and not self._update(message, fd):
                self._send(UpdateRejected())
                return

    def _listen(self) -> bool:
        """Read all that has come, so that cancelled tasks are skipped. False once the trainer has hung up."""
        while (received := self._channel.receive(block=not self._queue)) is not None:
            for message, fd in received:
                if isinstance(message, Cancel):
                    kept = [
                        item for item in self._queue if not (isinstance(item[0], Task) and item[0].id in message.ids)
                    ]
                    self._queue = collections.deque(kept)
                    continue
                if isinstance(message, Task):
                    self._slots.take_back(message.freed)
                self._queue.append((message, fd))
        return not self._channel.closed

    def _work(self, task: Task) -> Done:
        fetcher, self._task_id, making = self._fetcher, task.id, tracker.Batch(task.epoch)
        self._watch.start()
        try:
            error, self._unopened = self._broken or self._unopened, None
            if error is not None:
                raise error
            request = _request_of(task)
            with making:
                fetcher.expect(request, self._waiting_indices)
                batch = fetcher.fetch(request)
            with TRANSPORT:
                packed = None if batch is END else self._slots.pack(batch)
        except Exception as error:
            shard = fetcher.shard
            if shard is not None and self._broken is not None:
                shard = shard._replace(ended=True)
            return Done(task.id, None, Failure.of(error, self._config.id), shard, False, self._watch.stop())
        timing, failed = self._watch.stop(), tuple[Any, ...]()
        copy_only = fetcher.copy_only and packed is not None and sum(size for _, size in packed[1]) <= _SMALL_BATCH
        if request.tolerant:
            failed = tuple((place, Failure.of(error, self._config.id)) for place, error in fetcher.take_failed())
        if self._private_caches is not None and not fetcher.copy_only:
            is_sized = self._config.batched and hasattr(request.indices, "__len__")
            with ignoring_failure():  # it is only advice
                self._private_caches.after_batch(len(request.indices) if is_sized else self._config.batch_size or 1)
        if self._generators is not None and task.seed is None:
            self._generators.after_batch()
        return Done(
            task.id, packed, None, fetcher.shard, copy_only, timing, failed, making.basis or None, fetcher.yielded
        )

    def _announce(self, place: int | None) -> None:
        self._send(Loading(self._task_id, place))

    def _waiting_indices(self) -> list[Any]:
        """Up to the next edit, or batch that is watched."""
        tasks = itertools.takewhile(lambda item: isinstance(item[0], Task) and item[0].skipped is None, self._queue)
        return [_request_of(task).indices for task, _ in tasks]

    def _open(self, message: OpenStream) -> None:
        self._identify(message.base_seed, self._roots.dataset)
        self._unopened, self._fetcher.shard = None, message.shard
        try:
            if self._broken is None:
                self._fetcher.open(message)
        except Exception as error:
            self._unopened = error

    def _update(self, message: Update, fd: int) -> bool:
        baseline = self._baseline
        try:
            restored, lost = baseline.restore()
            if (lost := [path for path in lost if path.shown() not in message.edited]) and message.edited:
                warn(diagnostics.wiped(message.edited, lost))
            if not restored or self._roots.dataset is None:
                return False
            roots = patch.apply(baseline.graph, fd, message.spans)
            self._adopt(WorkerBaseline.take(roots, self._config.unwatched, baseline))
        except Exception:  # a new worker gets the dataset in a way that works, or reports why not
            return False
        finally:
            os.close(fd)
        self._start(message.base_seed)
        return True

    def _adopt(self, baseline: WorkerBaseline) -> None:
        config, roots = self._config, baseline.graph.roots
        self._baseline, self._roots = baseline, Roots(dataset=roots.dataset, collate_fn=roots.collate_fn)
        self._fetcher: Fetcher = (
            StreamFetcher(self._roots, config.batch_size, config.drop_last)
            if config.stream
            else MapFetcher(self._roots, config.batched, self._slots.allocate, self._watch, self._announce)
        )

    def _start(self, base_seed: int) -> None:
        seeding.seed_worker(base_seed, self._config.id)
        self._identify(base_seed, self._roots.dataset)
        self._broken, config = None, self._config
        if config.id == 0 and config.draws_again and not config.stream:
            with ignoring_failure():
                self._generators = RepeatedGenerators(self._baseline.graph)
        try:
            if (init_fn := self._baseline.graph.roots.worker_init_fn) is not None:
                init_fn(self._config.id)
                self._baseline.started()
                if self._generators is not None:
                    self._generators.started()
        except Exception as error:
            self._broken = error
        if config.id == 0:
            with ignoring_failure():
                self._private_caches = PrivateCaches(
                    self._baseline.graph, config.unwatched, config.count, config.stream
                )

    def _identify(self, base_seed: int, dataset: Any) -> None:
        set_worker_info(self._config.id, self._config.count, base_seed + self._config.id, dataset)

    def _stack(self, batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
        """Stands in for torch's collate function for tensors, which makes a new shared segment each time."""
        first = batch[0]
        if not arrays.is_dense(first) or os.getpid() != self._pid:
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)  # type: ignore[no-any-return]
        out = gather.empty((len(batch), *first.shape), first.dtype, self._slots.allocate)
        return torch.stack(batch, 0, out=out if type(first) is torch.Tensor else first.new(out))

    def _send(self, message: Any, fd: int | None = None) -> None:
        with self._sending:
            self._channel.post(message, fd)
            try:
                self._channel.flush(block=True)
            except OSError:  # too many descriptors in flight; nothing of the message has gone
                self._channel.outbox.clear()
                raise
