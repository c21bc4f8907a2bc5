"""name=: unrelated processes of one user share a store, with no daemon and nothing to clean up."""

import multiprocessing
import os
import subprocess
import sys
import time
import uuid

import pytest
from support import Images, environment, once_each, run_python, write_script

from epochless import SharedDict, SharedList, cached, memoize
from epochless._cache.options import NAMED
from epochless._store.shm import discovery, election
from epochless._store.shm.segment import Segment
from epochless._system import posix as system
from epochless.cli import main

fork = multiprocessing.get_context("fork")


@pytest.fixture
def name():
    return f"../tëst {uuid.uuid4()}"


def is_alive(name):
    return any(segment.title.endswith(name) for segment in Segment.living(NAMED))


RANK = """
import os, sys, psutil, torch.distributed as distributed
from torch.utils.data import DistributedSampler
from support import Images, Log, column, run_python
from epochless import DataLoader, cached

def make():
    return cached(Images(40, Log(sys.argv[1])), name=sys.argv[2])

if sys.argv[3:] == ["late"]:
    print(sum(label for _, label in make()))
    sys.exit()
distributed.init_process_group("gloo")
rank, pids = distributed.get_rank(), [None, None]
if rank == 0:
    cache = make()
distributed.all_gather_object(pids, os.getpid())
if rank == 1:
    cache = make()
sampler = DistributedSampler(cache)
with DataLoader(cache, 4, sampler=sampler, num_workers=1, multiprocessing_context="fork") as loader:
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert column(loader, 1) == list(sampler)
distributed.barrier()
distributed.destroy_process_group()
if rank == 1:
    try:
        psutil.Process(pids[0]).wait()
    except psutil.NoSuchProcess:
        pass
    print("late:", run_python(__file__, *sys.argv[1:], "late").stdout.strip(), cache.stats().hits)
"""


def test_ranks_share_one_copy_that_outlives_its_maker(tmp_path, log, name):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    output = run_python(
        *torchrun, "--local-addr=127.0.0.1", write_script(tmp_path, RANK), log.path, name, GLOO_SOCKET_IFNAME="lo"
    ).stdout
    assert "late: 780 120" in output
    assert log.counts() == once_each(40)
    assert not is_alive(name)


@pytest.mark.parametrize("trouble", [None, "slow looks", "a stopped bidder"])
def test_processes_that_start_at_once_create_one_store(trouble, name, monkeypatch):
    def slow_find(*arguments):
        found = list(find(*arguments))
        time.sleep(0.1)  # as on a busy machine, or one with many processes
        return found

    def join(number, round):
        if trouble == "a stopped bidder" and number == 0:  # its bid is never renewed or taken down
            monkeypatch.setattr(discovery, "find", lambda prefix, *_: stop_bidding(prefix, round))
            with pytest.raises(InterruptedError):
                SharedDict(name=f"{round}{name}")
            monkeypatch.setattr(discovery, "find", find)
        barrier.wait()
        shared = SharedDict({number: number}, name=f"{round}{name}")
        barrier.wait()
        assert sorted(shared) == list(range(6))
        barrier.wait()

    def stop_bidding(prefix, round):
        discovery.create(prefix + ("0" if round else "g") * 16 + ".bid")  # the lowest, or the highest
        raise InterruptedError

    find, barrier = discovery.find, fork.Barrier(6, timeout=60)
    if trouble == "slow looks":
        monkeypatch.setattr(discovery, "find", slow_find)
    elif trouble:
        monkeypatch.setattr(election, "_PATIENCE", 2)
    rounds = range(2 if trouble else 5)
    processes = [fork.Process(target=lambda n=number: [join(n, round) for round in rounds]) for number in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 6


def test_a_bid_outlives_neither_an_interruption_nor_a_fork(name, monkeypatch):
    def bids():
        return [held for held in discovery._held if held.endswith(".bid")]

    def fork_and_interrupt():
        child = fork.Process(target=lambda: os._exit(len(bids())))
        child.start()
        child.join()
        assert (len(bids()), child.exitcode) == (1, 0)
        raise KeyboardInterrupt

    monkeypatch.setattr(discovery, "offer", fork_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        SharedDict(name=name)
    assert not bids()


HOLDER = """
import sys
from epochless import SharedDict, SharedList, memoize
shared, listed = SharedDict({"from": "the holder"}, name=sys.argv[1]), SharedList("abc", name=sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
"""


def test_containers_live_as_long_as_any_holder(name, capsys):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, name], **pipes, env=environment()) as holder:
        holder.stdout.readline()
        assert main(["ls"]) == 0
        shared, listed = SharedDict({"from": "here", "more": 1}, name=name), SharedList([], name=name)
        holder.kill()
    rows = [line.removeprefix(name).split() for line in capsys.readouterr().out.splitlines() if line.startswith(name)]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("SharedDict", "1", str(holder.pid)),
        ("SharedList", "3", str(holder.pid)),
    ]
    assert (shared, list(listed), list(SharedList("abc", name=name))) == (
        {"from": "the holder", "more": 1},
        *[list("abc")] * 2,
    )
    with pytest.raises(ValueError, match="other items"):
        SharedList("abd", name=name)
    del shared, listed
    assert not is_alive(name)


def test_one_name_keeps_sources_apart(name, log):
    first, same, other = (cached(Images(length, log), name=name) for length in (3, 3, 4))
    assert [first[0][1], same[0][1], other[0][1], cached(Images(3, log), name=name, version=2)[0][1]] == [0] * 4
    assert log.counts() == {"0": 3}
    first.close()
    assert same.stats().entries == 1
    double, again, triple = (memoize(lambda n, factor=factor: n * factor, name=name) for factor in (2, 2, 3))
    assert (double(1), again(1), triple(1), again.cache_info().hits) == (2, 2, 3, 1)


@pytest.mark.filterwarnings("ignore:.*changed, so its cache")
def test_an_edit_in_one_process_leaves_the_others_their_entries(name, log):
    def hold():
        cache = cached(Images(3, log), name=name)
        ready.set()
        edited.wait()
        assert cache[0][1] == 0

    ready, edited = fork.Event(), fork.Event()
    other = fork.Process(target=hold)
    other.start()
    ready.wait()
    cache = cached(Images(3, log), name=name)
    cache[0]
    cache.labels = [5] * 3
    assert cache[0][1] == 5
    edited.set()
    other.join()
    assert (other.exitcode, log.counts()) == (0, {"0": 2})


@pytest.mark.skipif(os.geteuid() != 0 or system.FALLBACK, reason="needs to become another user")
def test_another_user_cannot_open_a_store(name):
    def intrude():
        os.setuid(65534)
        with pytest.raises(PermissionError):
            os.open(f"/proc/{os.getppid()}/fd/{shared._store.segment.data}", os.O_RDONLY)

    shared = SharedDict({"secret": 1}, name=name)
    assert os.fstat(shared._store.segment.data).st_mode & 0o077 == 0
    process = fork.Process(target=intrude)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("bad", ["", " ", 3])
def test_a_name_is_text(bad):
    with pytest.raises(ValueError, match="is not a name"):
        cached([1], name=bad)
