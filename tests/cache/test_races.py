"""Processes and threads may race, and die."""

import multiprocessing
import os
import queue
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, Images, once_each, run_python

from epochless import EpochlessWarning, cached, memoize
from epochless._cache import rounds
from epochless._store.shm.segment import Segment

fork = multiprocessing.get_context("fork")


class Slow(Images):
    def __getitem__(self, index):
        time.sleep(0.001)  # so that loads overlap
        return super().__getitem__(index)


def test_each_key_is_loaded_once_by_8_processes_of_4_threads(tmp_path, log):
    cache, calls = cached(Slow(200, log)), type(log)(tmp_path / "calls")

    @memoize
    def double(index):
        calls.add(index)
        return cache[index][1] * 2

    def read(seed):
        order = random.Random(seed).sample(range(200), 200)
        for start in range(0, 200, 20):
            batch = order[start : start + 20]
            assert [label for _, label in cache.__getitems__(batch[:15])] == batch[:15]
            assert [double(index) for index in batch] == [index * 2 for index in batch]

    def work(number):
        barrier.wait()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(read, range(number * 4, number * 4 + 4)))

    barrier = fork.Barrier(8)
    processes = [fork.Process(target=work, args=(number,)) for number in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert log.counts() == calls.counts() == once_each(200)
    assert (double.cache_info().misses, double.cache_info().hits) == (200, 31 * 200)


@pytest.fixture
def stuck_loader():
    """A memoized function, and a process that is in the middle of loading its value."""
    started, parent = fork.Event(), os.getpid()

    @memoize
    def load():
        if os.getpid() != parent:
            started.set()
            signal.pause()
        return "mine"

    process = fork.Process(target=load)
    process.start()
    started.wait()
    yield load, process
    process.kill()
    process.join()


def test_a_waiter_takes_over_from_a_killed_loader(stuck_loader):
    load, process = stuck_loader
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(load)
        with pytest.raises(TimeoutError if hasattr(BaseException, "add_note") else Exception):
            result.result(0.2)
        process.kill()
        assert result.result() == "mine"


def test_after_a_long_wait_a_waiter_warns_and_loads(stuck_loader, monkeypatch):
    monkeypatch.setattr(rounds, "PATIENCE", 0.1)
    with pytest.warns(EpochlessWarning, match="may be stuck"):
        assert stuck_loader[0]() == "mine"


def test_a_waiter_takes_over_from_a_loader_that_raises():
    inside, calls = threading.Event(), []

    @memoize
    def load():
        calls.append(1)
        if len(calls) == 1:
            inside.set()
            time.sleep(0.05)
            raise OSError
        return "second"

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(load)
        inside.wait()
        assert load() == "second"
        assert isinstance(first.exception(), OSError)


def test_a_load_that_an_invalidation_overtakes_is_not_kept():
    versions = ["new", "old"]

    @memoize
    def load():
        if len(versions) == 2:
            load.cache_clear()
        return versions.pop()

    assert [load(), load(), load()] == ["old", "new", "new"]


def test_short_stress_run():
    assert "60 kills" in run_python(ROOT / "scripts" / "stress_cache.py", "--kills", 60, "--seed", 1).stdout


def test_a_thread_that_has_left_the_lock_never_takes_anothers_turn_for_its_own():
    """It would read past the cache, as a signal handler must. The other thread is stopped at each of its lines."""
    segment, stopped, go_on = Segment.create(), queue.SimpleQueue(), queue.SimpleQueue()

    def stop(frame, event, argument):
        if frame.f_code is not Segment.with_lock.__code__:
            return None
        stopped.put(True)
        go_on.get()
        return stop

    def take_a_turn():
        sys.settrace(stop)
        try:
            segment.with_lock(int)
        finally:
            stopped.put(False)

    assert segment.with_lock(lambda: segment.lock_held_here)
    thread, seen = threading.Thread(target=take_a_turn), []
    thread.start()
    while stopped.get():
        seen.append(segment.lock_held_here)
        go_on.put(None)
    thread.join()
    assert set(seen) == {False}
