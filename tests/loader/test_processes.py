"""Sockets, signals and threads between the trainer and its workers."""

import errno
import gc
import multiprocessing
import os
import re
import signal
import socket
import threading

import psutil
import pytest
import torch
from support import Values, column, run_python, wait_until, with_workers

from epochless import DataLoader, EpochlessWarning
from epochless._loader.execution import pinning

fork = multiprocessing.get_context("fork")


class AsOnMacOS(socket.socket):
    """A send ignores MSG_DONTWAIT, and one with a descriptor fails otherwise when the socket is full."""

    def send(self, data, flags=0):
        return super().send(data, flags & ~socket.MSG_DONTWAIT)

    def sendmsg(self, buffers, ancillary, flags=0):
        try:
            return super().sendmsg(buffers, ancillary, flags & ~socket.MSG_DONTWAIT)
        except BlockingIOError:
            raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE)) from None


def test_the_trainer_never_blocks_on_the_rules_of_macos(monkeypatch):
    def pair():
        ends = [AsOnMacOS(fileno=end.detach()) for end in real()]
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return ends

    real, dataset = socket.socketpair, Values(torch.zeros(100_000, dtype=torch.int32))
    monkeypatch.setattr(socket, "socketpair", pair)
    with DataLoader(dataset, 4096, shuffle=True, prefetch_factor=8, **with_workers(1)) as loader:
        assert set(column(loader.steps(2))) == {0}
        dataset.data = dataset.data + 1
        loader.sync()  # its descriptor waits behind the tasks
        assert set(column(loader.steps(4))) == {1}


class WithHelpers:
    def __len__(self):
        return 2

    def __getitem__(self, wait):
        """As a time limit does, at once or when the helper runs."""
        started, running = os.pipe()
        if not (helper := os.fork()):
            os.write(running, b".")
            threading.Event().wait(30)
            os._exit(0)
        if wait:
            os.read(started, 1)
        os.kill(helper, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)  # which the worker itself still ignores
        return os.waitstatus_to_exitcode(os.waitpid(helper, 0)[1]), len(signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def test_a_forked_helper_obeys_terminate():
    loader = DataLoader(WithHelpers(), None, sampler=[0, 1] * 3, max_restarts=0, **with_workers(1))
    assert list(loader) == [[-signal.SIGTERM, 0]] * 6


def test_a_long_stack_is_shown_whole_and_its_worker_lives_on():
    def deep(levels):
        return deep(levels - 1) if levels else (stuck.set(), released.wait())

    class Deep(Values):
        def __getitem__(self, index):
            deep(40 * index) if index else None
            return super().__getitem__(index)

    stuck, released = fork.Event(), fork.Event()
    with DataLoader(Deep([0, 1, 2]), sampler=[0, 2], **with_workers(1)) as loader:
        iterator = iter(loader)
        (pid,) = column([next(iterator)], 1)
        stuck.wait()
        for _ in range(2):
            assert iterator._executor.stacks([0]).count(" in deep") == 81
        released.set()
        assert column(iterator, 1) == [pid]


@pytest.mark.parametrize(
    ("die", "phrase"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "is killed by signal: Killed"),
        (lambda: os._exit(3), "exited unexpectedly with exit code 3"),
    ],
)
def test_a_dead_workers_error_has_torchs_phrase(die, phrase, log):
    def collate(_):
        log.add(os.getpid())
        die()

    with pytest.raises(RuntimeError) as raised:
        list(DataLoader([0], collate_fn=collate, max_restarts=0, **with_workers(1)))
    assert re.match(rf"DataLoader worker \(pid {log.events()[0]}\) {phrase}", str(raised.value))


@pytest.fixture
def events(monkeypatch):
    """Stands in for an accelerator, and lists when it was first touched and what has been pinned."""
    Pinnable.events = []

    def current_device():
        Pinnable.events.append(f"device, with {len(multiprocessing.active_children())} workers")
        return 0

    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    monkeypatch.setattr(pinning, "_current_device", current_device)
    monkeypatch.setattr(pinning, "_prepare_thread", lambda device: None)
    return Pinnable.events


class Pinnable:
    def __init__(self, samples):
        self.number, self.pid = samples[0]

    def pin_memory(self):
        if self.number < 0:
            raise MemoryError("no pinned memory")
        self.events.append(self.number)
        return self.number, self.pid


def pinned(numbers, workers, **options):
    return DataLoader(Values(numbers), collate_fn=Pinnable, pin_memory=True, **with_workers(workers), **options)


@pytest.mark.parametrize(("workers", "prefetch"), [(1, 1), (2, 2)])
def test_the_next_batch_is_pinned_during_the_step(workers, prefetch, events):
    others = len(multiprocessing.active_children())
    for number, _ in pinned(range(12), workers, prefetch_factor=prefetch):
        wait_until(lambda number=number: min(number + 1, 11) in events)
    assert events[0] == f"device, with {others + workers} workers"
    assert sorted(events[1:]) == list(range(12))


def test_pinning_goes_on_after_a_death_an_edit_and_an_error(events):
    with pinned([*range(30), -1, 31], 2) as loader:
        steps = loader.steps()
        os.kill(next(steps)[1], signal.SIGKILL)
        with pytest.warns(EpochlessWarning, match="replaced"):
            assert [next(steps)[0] for _ in range(19)] == list(range(1, 20))
        loader.dataset.data[20:22] = 100, 101
        loader.sync()
        wait_until(lambda: {100, 101} <= set(events))
        assert [next(steps)[0] for _ in range(10)] == [100, 101, *range(22, 30)]
        with pytest.raises(MemoryError, match="no pinned memory"):
            next(steps)
        assert next(steps)[0] == 31


def test_the_threads_of_pinning_end_with_their_loader(events):
    def held():
        return threading.active_count(), psutil.Process().num_fds()

    gc.collect()
    before = held()
    list(pinned(range(4), 1))
    next(iter(pinned(range(40), 1)))
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


def test_pin_memory_device_warns_as_torch_does(events):
    with pytest.warns(UserWarning, match="pin_memory_device is deprecated"):
        list(pinned([0], 0, pin_memory_device="xpu"))


def test_pinning_works_in_a_thread_that_outlives_the_main_one():
    code = """
import threading, epochless
from epochless._loader.execution import pinning
pinning.can_pin, pinning._current_device, pinning._prepare_thread = lambda: True, lambda: 0, lambda device: None
pinning.pin = lambda batch: -batch
loader = epochless.DataLoader(range(99), None, num_workers=1, pin_memory=True, multiprocessing_context="fork")
steps = loader.steps()
next(steps)
def train():
    threading.main_thread().join()
    print(*(next(steps) for _ in range(9)))
threading.Thread(target=train).start()
"""
    result = run_python("-c", code)
    assert (result.stdout.split(), result.stderr) == ([str(-number) for number in range(1, 10)], "")
