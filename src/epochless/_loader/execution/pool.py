"""The life of the worker processes: starting them, hearing from them, and ending them.

    trainer                                    worker
      channel  ── tasks, updates, cancels ──▶
               ◀── batches, slots, warnings ──
      lifeline ── never written; closes ────▶  killed by the kernel
      stacks   ◀── where it is, when asked ───

One call to poll waits for messages and deaths together. Nothing is shared between workers, so one that is
killed at any instant cannot harm another.
"""

import contextlib
import errno
import multiprocessing
import operator
import os
import select
import signal
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing import forkserver, resource_tracker, util
from typing import Any

from epochless._loader.execution import worker
from epochless._loader.execution.startup import StartupPayload
from epochless._loader.execution.worker import GROUP_SIGNALS, SHOW_STACK, WorkerConfig
from epochless._loader.ipc.channel import Channel
from epochless._loader.ipc.messages import BatchRequest
from epochless._loader.ipc.slots import TrainerSlots
from epochless._system import ulimits

_GRACE = 5.0  # seconds for a worker to finish the batch in hand, as in torch
_STACK_WAIT = 1.0
_STACK_PAUSE = 0.2  # seconds of silence that end a stack

_handles: "weakref.WeakSet[WorkerHandle]" = weakref.WeakSet()


class CannotStart(OSError):
    """The system allows no more processes. `affordable` is how many workers to try instead."""

    def __init__(self, code: int, running: int) -> None:
        self.cause = ulimits.cause_of(code)
        self.affordable = (running + 1) // 2  # the trainer's threads count against the same limit
        super().__init__(
            code, f"A DataLoader worker cannot be started ({self.cause}). Raise that, or use fewer workers."
        )


class WorkerHandle:
    """The trainer's handle on one worker."""

    def __init__(self, prefetch: int) -> None:
        ours, self._their_end = socket.socketpair()
        self._lifeline, self._their_lifeline = socket.socketpair()
        # Not the lifeline: once a long stack had filled that, its having room again would count as an event.
        self._stacks, self._their_stacks = multiprocessing.Pipe(duplex=False)
        self.channel, self.slots = Channel(ours, blocking=False), TrainerSlots(prefetch)
        self.ready = self.stale = False
        self.given_up: dict[int, BatchRequest] = {}  # under `max_errors=`: cancelled tasks that it may have begun
        self.process: Any = None
        self.exit_fd = -1  # readable once the process has ended
        self._pidfd: int | None = None
        _handles.add(self)

    def start(self, context: Any, config: WorkerConfig, payload: StartupPayload) -> None:
        method = context.get_start_method()
        name = f"epochless-worker-{config.id}"
        arguments = config, payload, self._their_end, self._their_lifeline, self._their_stacks
        process = context.Process(target=worker.main, args=arguments, daemon=True, name=name)
        if method == "forkserver":
            process.name = _SignalIgnoringName(name)
        with self._their_end, self._their_lifeline, self._their_stacks, _group_signals_held(method):
            process.start()
            process._popen.terminate = process._popen.kill  # what multiprocessing does at exit, should it come first
            self.process, self.exit_fd = process, process.sentinel
            # The sentinel stays open in the worker's own children, and under a fork server tells of that one's death.
            with contextlib.suppress(AttributeError, OSError):
                self.exit_fd = self._pidfd = os.pidfd_open(process.pid)

    def has_ended(self, timeout: float = 0) -> bool:
        return self.process is None or _readable(self.exit_fd, timeout)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._pidfd is not None:
                signal.pidfd_send_signal(self._pidfd, number)
            elif not self.has_ended():
                os.kill(self.process.pid, number)

    def stack(self) -> str:
        """Where the worker is now, even if it is stuck outside Python."""
        fd, text = self._stacks.fileno(), b""
        while _readable(fd, 0) and os.read(fd, 65536):  # the rest of an earlier one
            pass
        self.signal(SHOW_STACK)
        while _readable(fd, _STACK_PAUSE if text else _STACK_WAIT) and (more := os.read(fd, 65536)):
            text += more
        return text.decode(errors="replace").strip() or "(it is still starting, or has been stopped)"

    def end(self, grace: float) -> int | None:
        """Wait that long for it to exit, then kill it. Returns its exit code."""
        code = None
        try:
            if self.process is not None:
                if not self.has_ended(grace):
                    self.signal(signal.SIGKILL)
                    self.has_ended(_GRACE)
                code = self._reap()
        finally:
            self.release()
        return code

    def _reap(self) -> int | None:
        self.process.join(0)
        deadline = time.monotonic() + 1
        while self.process.exitcode is None and time.monotonic() < deadline:  # a fork server reports it a little later
            time.sleep(0.001)
        code: int | None = self.process.exitcode
        if code is not None and not util.is_exiting():  # multiprocessing may be about to look at it
            self.process.close()
        return code

    def release(self) -> None:
        self.process = None
        self.channel.close()
        self._lifeline.close()
        self._stacks.close()
        self.slots.clear()
        if self._pidfd is not None:
            pidfd, self._pidfd = self._pidfd, None
            os.close(pidfd)


class _SignalIgnoringName(str):
    """A process name that makes its process ignore the group's signals when it is unpickled.

    That is the first thing that a child of the fork server does, long before our code runs there. A signal
    mask would be inherited by the server itself, and by everything else that it starts.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((str.__str__(self), *map(_Ignore, GROUP_SIGNALS)), 0)


class _Ignore:
    """Ignores a signal when it is unpickled."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.signal, (self.number, signal.SIG_IGN)


@contextlib.contextmanager
def _group_signals_held(method: str) -> Iterator[None]:
    """A new worker inherits the mask, so Ctrl-C cannot reach it before it has its handlers."""
    if method == "forkserver":
        forkserver.ensure_running()
    elif method == "spawn":
        resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Pool:
    """Owns the worker processes of one executor."""

    def __init__(self, context: Any, prefetch: int) -> None:
        self.workers: dict[int, WorkerHandle] = {}
        self.waiting = False  # true only inside poll, where an interruption disturbs nothing
        self._context, self._prefetch = context, prefetch
        # multiprocessing runs this before it terminates and joins daemonic children, which ours would not heed.
        self.close = util.Finalize(self, _end_all, (self.workers,), exitpriority=100)

    def launch(self, configs: Iterable[WorkerConfig], payload: StartupPayload) -> None:
        for config in configs:
            leave_if_exiting()
            handle = self.workers[config.id] = WorkerHandle(self._prefetch)
            try:
                handle.start(self._context, config, payload)
            except (OSError, EOFError) as error:
                code = getattr(error, "errno", None)
                # A fork server dies if it cannot fork, without saying why. That frees its own place.
                if code != errno.EAGAIN and (code not in (None, errno.EPIPE) or ulimits.can_start_threads(2)):
                    raise
                raise CannotStart(errno.EAGAIN, len(self.workers) - 1) from error

    def closed(self) -> bool:
        """By a signal handler, another thread or the end of the program, while this thread was waiting."""
        leave_if_exiting()
        return not self.close.still_active()

    def wait(self, timeout: float | None) -> list[tuple[int, bool]]:
        """The workers that have written or ended, and for each whether it has ended."""
        if self.closed():
            return []
        poll, by_fd = select.poll(), {}
        for worker_id, handle in self.workers.items():
            channel = handle.channel
            if channel.outbox:
                channel.flush(block=False)
            poll.register(channel.socket, select.POLLIN | select.POLLOUT if channel.outbox else select.POLLIN)
            poll.register(handle.exit_fd, select.POLLIN)
            by_fd[channel.socket.fileno()], by_fd[handle.exit_fd] = (worker_id, False), (worker_id, True)
        self.waiting = True
        events = poll.poll(None if timeout is None else max(0, timeout) * 1000)
        self.waiting = False
        return [by_fd[fd] for fd, _ in events]

    def remove(self, worker_id: int) -> int | None:
        """End a worker that has died or given up, and return its exit code."""
        code = self.workers[worker_id].end(_GRACE)
        del self.workers[worker_id]
        return code

    def kill(self) -> None:
        for handle in self.workers.values():
            if handle.process is not None:
                handle.signal(signal.SIGKILL)
        self.close()


def leave_if_exiting() -> None:
    """Ends a daemon thread without a word once the program is ending. Workers that it started now would never
    be stopped, and multiprocessing would wait for them for ever."""
    if util.is_exiting() and threading.current_thread() is not threading.main_thread():
        raise SystemExit


def _end_all(workers: dict[int, WorkerHandle]) -> None:
    deadline = time.monotonic() + _GRACE
    try:
        for handle in list(workers.values()):
            with contextlib.suppress(OSError, ValueError):
                if not (handle.ready or _readable(handle.channel.socket.fileno(), 0)):
                    handle.signal(signal.SIGKILL)  # still importing: it has no batch to finish
                handle.channel.socket.shutdown(socket.SHUT_RDWR)  # also frees one that is blocked on sending
        for handle in list(workers.values()):
            handle.end(deadline - time.monotonic())
    finally:  # if the wait is interrupted, closing the lifelines kills the rest
        for handle in list(workers.values()):
            handle.release()
        workers.clear()


def _readable(fd: int, timeout: float) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(max(0, timeout) * 1000))


def after_fork() -> None:
    """A copy of a lifeline in another process would keep its worker alive after the trainer's death."""
    for handle in list(_handles):
        handle.release()
