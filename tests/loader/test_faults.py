"""Workers die, trainers are killed, and signals arrive."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from support import (
    ROOT,
    Augmented,
    StatefulStream,
    Stream,
    Values,
    assert_same,
    column,
    environment,
    run_python,
    wait_until,
    with_workers,
    write_script,
)

from epochless import DataLoader, EpochlessWarning
from epochless._system import posix as system


def worker_pids(loader):
    return [
        member.process.pid
        for feed in loader._runtime.iterators
        if feed._executor
        for member in feed._executor._pool.workers.values()
    ]


@pytest.mark.filterwarnings("ignore:Stream is read again")
@pytest.mark.parametrize("dataset", [Augmented(60), Stream(60), StatefulStream(60)], ids=["map", "stream", "stateful"])
@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_dead_worker_is_replaced(dataset, method, seed):
    with DataLoader(dataset, 2, seed=seed, **with_workers(2)) as loader:
        expected = list(loader.steps(60))
    with DataLoader(dataset, 2, seed=seed, **with_workers(2, method)) as loader:
        batches = list(loader.steps(5))
        os.kill(worker_pids(loader)[1], signal.SIGKILL)
        with pytest.warns(EpochlessWarning, match="worker 1 was killed by SIGKILL"):
            batches += loader.steps(55)
        assert loader.stats().restarts == 1
    assert column(batches) == column(expected)
    assert len(set(column(batches, 1))) == 120
    if seed:
        assert_same(batches, expected)


def test_a_replacement_implies_sync():
    dataset = Values([0] * 100)
    with DataLoader(dataset, 2, **with_workers(2)) as loader:
        (pid,) = set(column(loader.steps(1), 1))
        dataset.data = [1] * 100
        os.kill(pid, signal.SIGKILL)
        with pytest.warns(EpochlessWarning, match="replaced"):
            values = column(loader.steps(49))
    assert values == sorted(values)
    assert values[20:] == [1] * 78


def test_a_worker_that_died_between_passes():
    loader = DataLoader(Values(range(4)), **with_workers(2, persistent=True))
    pid = column(loader, 1)[0]
    os.kill(pid, signal.SIGKILL)
    with pytest.warns(EpochlessWarning, match="SIGKILL"):
        assert column(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("die", "cause"), [(lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"), (lambda: os._exit(3), "code 3")]
)
@pytest.mark.parametrize("max_restarts", [0, 2])
def test_a_sample_that_always_kills_its_worker(die, cause, max_restarts, recwarn):
    class Deadly(Values):
        def __getitem__(self, index):
            return die() if index == 13 else index

    iterator = iter(DataLoader(Deadly(range(40)), 4, max_restarts=max_restarts, **with_workers(2)))
    for _ in range(2):  # and asking again skips nothing
        with pytest.raises(RuntimeError, match=rf"{cause}.* samples \[12, 13, 14, 15\].*max_restarts={max_restarts}"):
            for batch in iterator:
                assert batch.max() < 12
    assert sum(warning.category is EpochlessWarning for warning in recwarn) == max_restarts


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = write_script(
        tmp_path, "import epochless\nlist(epochless.DataLoader([1], num_workers=1, multiprocessing_context='spawn'))"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert "while it was starting" in result.stderr.splitlines()[-1]


def test_short_stress_run():
    assert "25 kills" in run_python(ROOT / "scripts" / "stress_loader.py", "--kills", 25, "--seed", 1).stdout


@pytest.mark.filterwarnings("ignore:Stream is read again")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_an_interruption_at_any_line_loses_nothing(workers, stream):
    """A trace function raises KeyboardInterrupt on entering a random one of the loader's functions."""

    def make():
        dataset = StatefulStream(14) if stream else Augmented(14)
        return DataLoader(dataset, 2, shuffle=not stream, seed=1, **with_workers(workers))

    def trace(frame, event, argument):
        nonlocal countdown
        if (
            os.getpid() == pid
            and "epochless/_loader" in frame.f_code.co_filename
            and not frame.f_code.co_name.startswith(
                ("before_fork", "after_fork", "count_fork", "_end_all", "_release", "<genexpr>")
            )
        ):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    with make() as loader:
        expected = list(loader.steps(40))
    chance, pid, batches, interruptions = random.Random(0), os.getpid(), [], 0
    with make() as loader:
        steps = loader.steps(40)
        while len(steps):
            countdown = chance.randrange(1, chance.choice([60, 60, 600]))
            sys.settrace(trace)
            try:
                batches.append(next(steps))
            except KeyboardInterrupt:
                interruptions += 1
            finally:
                sys.settrace(None)
    assert interruptions > 12
    assert_same(batches, expected)


TRAINER = """
import os, signal, sys, time, epochless

class Data:
    def __len__(self): return 1000
    def __getitem__(self, index):
        if index >= 6 and sys.argv[2] == "kill":
            __import__("ctypes").PyDLL(None).sleep(1000)  # stuck, holding the interpreter lock
        time.sleep(0.005)
        return index

if __name__ == "__main__":
    __import__("multiprocessing").set_forkserver_preload(["epochless"])
    ending, stop = sys.argv[2], []
    if ending.startswith("SIG"):
        signal.signal(signal.Signals[ending], lambda *_: stop.append(loader.state_dict()))
    loader = epochless.DataLoader(Data(), num_workers=2, multiprocessing_context=sys.argv[1])
    try:
        for batch in loader.steps():
            if loader.step == 4:
                print("running", flush=True)
                if ending in ("exception", "exit"):
                    sys.stdin.readline()
                    sys.excepthook = lambda *_: None
                    raise SystemExit if ending == "exit" else OSError
            if stop:
                last = list(loader.steps(10))[-1]
                print("saved", int(last) + 1 == loader.state_dict()["step"], loader.stats().restarts)
                break
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    ("ending", "method"),
    [
        *((ending, "fork") for ending in ("exit", "exception", "interrupt", "kill", "SIGTERM", "SIGUSR1")),
        *(("interrupt", "spawn"), ("kill", "forkserver"), ("SIGTERM", "forkserver")),
    ],
)
def test_nothing_outlives_the_trainer_and_nothing_is_printed(ending, method, tmp_path):
    command = [sys.executable, write_script(tmp_path, TRAINER), method, ending]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True, env=environment()) as trainer:
        try:
            assert trainer.stdout.readline() == "running\n"
            family = psutil.Process(trainer.pid).children(recursive=True)
            if ending == "kill":
                trainer.kill()
            elif ending not in ("exit", "exception"):
                os.killpg(trainer.pid, signal.SIGINT if ending == "interrupt" else signal.Signals[ending])
            output, errors = trainer.communicate("\n", timeout=60)
        finally:
            trainer.kill()
    assert len(family) >= 2
    wait_until(lambda: not any(map(alive, family)), 10)
    expected = {"interrupt": "interrupted\n", "SIGTERM": "saved True 0\n", "SIGUSR1": "saved True 0\n"}.get(ending, "")
    assert (output, errors, trainer.returncode) == (expected, "", {"kill": -9, "exception": 1}.get(ending, 0))


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_close_and_collection_end_the_workers_quietly(start_method, capfd):
    for end in DataLoader.close, None:
        loader = DataLoader(Values(range(100)), **with_workers(2, start_method, True))
        loader.cycle = loader
        workers = [psutil.Process(pid) for pid in set(column(loader.steps(4), 1))]
        end(loader) if end else None
        loader = loader if end else None
        gc.collect()
        assert not any(map(alive, workers))
    assert capfd.readouterr() == ("", "")


def test_a_loader_started_in_a_short_lived_thread_goes_on():
    loader = DataLoader(Values(range(8)), **with_workers(2))
    thread = threading.Thread(target=lambda: next(loader.steps()))
    thread.start()
    thread.join()
    assert column(loader.steps(7)) == list(range(1, 8))


@pytest.mark.parametrize("kind", ["reset", "abandon", "abandon new workers"])
def test_descriptors_and_memory_stay_flat(kind):
    class Large(Values):
        def __getitem__(self, index):
            return torch.zeros(50_000)

    def measure():
        gc.collect()
        processes = [psutil.Process(), *map(psutil.Process, worker_pids(loader))]
        return processes[0].num_fds(), len(system.mappings), sum(process.memory_info().rss for process in processes)

    def run(count):
        for _ in range(count):
            next(loader.steps() if kind == "reset" else iter(loader))
            loader.reset() if kind == "reset" else None

    new_workers = kind == "abandon new workers"
    with DataLoader(Large(range(100)), 2, shuffle=True, **with_workers(2, persistent=not new_workers)) as loader:
        run(5 if new_workers else 100)
        before = measure()
        run(50 if new_workers else 1000)
        after = measure()
    assert after[0] == before[0]
    assert after[1] <= before[1] + 12
    assert after[2] < before[2] + 15e6


def test_a_daemon_thread_that_is_still_reading_does_not_disturb_the_exit():
    """It reads on through every exit handler but the last. Python aborts if it ends a thread inside torch's C++."""
    code = """
import atexit, threading
running, ending, parked = (threading.Event() for _ in range(3))
atexit.register(lambda: (ending.set(), parked.wait(2)))
import epochless
def prefetch():
    while True:
        for _ in epochless.DataLoader(range(20), num_workers=2, multiprocessing_context="fork"):
            running.set()
            if ending.is_set():
                parked.set(), threading.Event().wait()
threading.Thread(target=prefetch, daemon=True).start()
running.wait()
"""
    assert run_python("-c", code, timeout=60).stderr == ""
