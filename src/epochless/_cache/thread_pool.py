"""Threads that nothing waits for at exit. `ThreadPoolExecutor` joins its own, so a stuck download would hang Ctrl-C."""

import collections
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

_IDLE_SECONDS = 5.0  # for which a thread stays, with the connection that it may keep in a `threading.local`


class ThreadPool:
    """Runs a function over items, so many at a time."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[queue.SimpleQueue[Any]] = []  # each one's inbox

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> dict[int, Any]:
        """The results by position, without those that raised, or for which no thread could be started."""
        waiting, results = collections.deque(enumerate(items)), dict[int, Any]()
        finished, has_grad = queue.SimpleQueue[None](), torch.is_grad_enabled()

        def work() -> None:
            torch.set_grad_enabled(has_grad)
            with contextlib.suppress(IndexError):
                while True:
                    position, item = waiting.popleft()
                    with contextlib.suppress(BaseException):  # the caller repeats it, and so gets the error
                        results[position] = function(item)

        try:
            started = sum(self._start(work, finished) for _ in range(min(self._size, len(items))))
            for _ in range(started):
                finished.get()
        finally:
            waiting.clear()
        return results

    def close(self) -> None:
        """End the idle threads now."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _start(self, work: Callable[[], None], finished: "queue.SimpleQueue[None]") -> bool:
        job = contextvars.copy_context(), work, finished
        try:
            self._idle.pop().put(job)
        except IndexError:
            inbox = queue.SimpleQueue[Any]()
            inbox.put(job)  # first, or a thread whose start is interrupted would wait for ever
            try:
                threading.Thread(target=_serve, args=(inbox, self._idle), name="epochless-load", daemon=True).start()
            except RuntimeError:  # a limit on processes
                return False
        return True


def _serve(inbox: "queue.SimpleQueue[Any]", idle: list[Any]) -> None:
    job = inbox.get()
    while job is not None:
        context, work, finished = job
        context.run(work)
        del job, context, work  # they hold the dataset
        idle.append(inbox)
        finished.put(None)
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            try:
                return idle.remove(inbox)
            except ValueError:  # it has just been taken
                job = inbox.get()
