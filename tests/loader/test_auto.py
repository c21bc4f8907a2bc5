"""`num_workers="auto"`."""

import copy
import os
import pickle
import time

import pytest
import torch
from support import Stream, assert_same, column, wait_until
from torch.utils import data

from epochless import DataLoader
from epochless._loader.speed import auto, worker_count
from epochless._loader.speed.account import Account
from epochless._loader.speed.worker_count import Limits, choose, slowdown_of
from epochless._system import cores as _cores


class Sleeping(data.Dataset):
    def __init__(self, length, latency):
        self.length, self.latency, self.offset = length, latency, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.latency)
        return index + self.offset, torch.rand(())


@pytest.fixture
def cores(monkeypatch, tmp_path):
    """Counts them on a machine of 64, given files under its root and variables of a launcher."""

    def count(files=(), own=64, parent=64, **variables):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(parent if pid else own)), raising=False)
        return _cores.usable_cores(tmp_path)

    return count


V2 = {"proc/self/cgroup": "0::/pod/job\n", "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n"}
V1 = {"proc/self/cgroup": "3:memory:/job\n2:cpu,cpuacct:/job\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, 64),
        ({"own": 6}, 6),
        ({"files": V2}, 64),
        ({"files": V2 | {"sys/fs/cgroup/pod/cpu.max": "800000 100000\n"}}, 8),
        ({"files": V2 | {"sys/fs/cgroup/cpu.max": "20000 100000\n"}}, 1),
        ({"files": V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}}, 64),
        ({"files": V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n"}}, 4),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 16),
        ({"LOCAL_WORLD_SIZE": "4", "own": 16}, 16),
        ({"LOCAL_WORLD_SIZE": "4", "own": 16, "parent": 16}, 4),
        ({"LOCAL_WORLD_SIZE": "2", "files": V2 | {"sys/fs/cgroup/cpu.max": "1200000 100000\n"}}, 6),
    ],
)
def test_the_cores_are_this_ranks_share_of_affinity_and_quota(cores, machine, expected):
    assert cores(**machine) == expected


def measured(workers, step, computing, asleep=0.0):
    """A hundred batches, each of which takes that long to train on, to compute and to wait for."""
    making = computing + asleep
    period = max(step, making / workers) if workers else step + making
    times = {"loading": making, "examined": making, "computing": computing, "asleep": asleep}
    return Account(100, 100 * period, 100 * (period - step), **{name: 100 * each for name, each in times.items()})


@pytest.mark.parametrize(
    ("workers", "costs", "expected"),
    [
        (2, (0.001, 0.1), 8),  # up to the cores
        (2, (0.001, 0.001, 0.1), 32),  # and beyond them while workers sleep
        (2, (0.03, 0.1), 5),  # no more than keep up with the loop
        (4, (0.1, 0.2), 4),  # the loop does not wait
        (8, (0.1, 0.01), 2),  # most are spare
        (2, (0.00001, 0.00002), 0),  # sending a batch costs more than making it
        (0, (0.01, 0.01), 2),
    ],
)
def test_the_number_follows_the_measured_waiting(workers, costs, expected):
    assert choose(measured(workers, *costs), workers, Limits(cores=8, least=0, most=100, start_cost=0)) == expected


@pytest.fixture
def wanted(monkeypatch):
    """The number that the measurements call for, whatever the machine does."""
    number = [1]
    monkeypatch.setattr(auto, "usable_cores", lambda: 1)
    monkeypatch.setattr(worker_count, "choose", lambda account, workers, limits: max(number[0], limits.least))
    return number


def until_it_has(workers, loader, batches):
    """The batches up to then, and a few more."""
    seen = []
    while loader.stats().workers != workers:
        seen.append(next(batches))
        loader._runtime.tuner.due = 0.0  # or it waits as long as the workers took to start
    return [*seen, next(batches), next(batches)]


def test_workers_are_added_while_the_loop_waits_for_storage(monkeypatch):
    monkeypatch.setattr(auto, "_WORKER_BYTES", 1)  # others may be using the machine's memory
    with DataLoader(Sleeping(10**6, 0.01), batch_size=4, num_workers="auto") as loader:
        first, steps = int(loader.num_workers), loader.steps()
        wait_until(lambda: next(steps) and loader.stats().workers > first, 120)


@pytest.mark.parametrize("by_steps", [False, True])
def test_with_a_seed_batches_do_not_depend_on_the_workers_that_are_added(wanted, by_steps):
    wanted[0], options = 3, {"batch_size": 4, "shuffle": True, "seed": 3}
    with DataLoader(Sleeping(240, 0), num_workers="auto", **options) as loader:
        assert loader.num_workers == 1
        rest = loader.steps(120) if by_steps else (batch for _ in range(2) for batch in loader)
        batches = until_it_has(3, loader, rest)
        assert loader.epoch == 0
        batches += rest
    assert_same(batches, list(DataLoader(Sleeping(240, 0), **options).steps(120)))


def test_workers_that_are_added_do_not_bring_an_edit_into_the_epoch(wanted):
    wanted[0], dataset, seen = 3, Sleeping(200, 0), []
    with DataLoader(dataset, batch_size=2, num_workers="auto") as loader:
        for indices, _ in loader:
            seen += indices.tolist()
            dataset.offset, loader._runtime.tuner.due = 1000, 0.0
        assert seen == list(range(200))
        assert next(iter(loader))[0].tolist() == [1000, 1001]


def test_workers_that_were_slower_than_predicted_are_given_up_and_not_taken_again():
    with_two = Account(1000, seconds=0.4, waited=0.36, collating=0.23, transport=0.12)
    with_none = Account(1000, seconds=0.2, waited=0.17, collating=0.16)
    hopeful = Limits(cores=2, least=0, most=100, start_cost=0)
    taught = Limits(cores=2, least=0, most=100, start_cost=0, slowdown=slowdown_of(with_two, 2, cores=2))
    assert (choose(with_two, 2, hopeful), choose(with_none, 0, hopeful)) == (2, 2)
    assert (choose(with_two, 2, taught), choose(with_none, 0, taught)) == (0, 0)


def test_tensors_start_without_workers_and_a_stream_has_one():
    assert DataLoader(data.TensorDataset(torch.zeros(8)), num_workers="auto").num_workers == 0
    loader = DataLoader(Stream(6), num_workers="auto", batch_size=None)
    assert [[item[0] for item in loader] for _ in range(2)] == [list(range(6))] * 2
    assert loader.num_workers == 1


@pytest.mark.parametrize("duplicate", [copy.copy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_is_automatic_too(duplicate):
    loader = DataLoader(Sleeping(4, 0), num_workers=" Auto")
    assert type(duplicate(loader).num_workers) is type(loader.num_workers) is not int


def test_another_word_is_refused():
    with pytest.raises(ValueError, match='whole number or "auto"'):
        DataLoader(Sleeping(4, 0), num_workers="all")


def test_closing_after_workers_were_added_loses_none_of_their_batches(wanted):
    wanted[0], dataset = 3, Sleeping(200, 0)
    with DataLoader(dataset, num_workers="auto") as loader:
        batches = iter(loader)
        seen = column(until_it_has(3, loader, batches))
        loader.close()
        dataset.offset = 1000
        assert [*seen, *column(batches)] == [*range(len(seen)), *range(1000 + len(seen), 1200)]


def test_a_loop_inside_another_leaves_the_outer_one_its_own_number(wanted):
    loader = DataLoader(data.TensorDataset(torch.arange(12)), num_workers="auto")
    wanted[0], seen = 2, []
    for (number,) in loader:
        seen += number.tolist()
        if len(seen) == 3:
            assert column(loader) == list(range(12)) and loader.stats().workers == 2
            loader._runtime.tuner.due = 0.0
    assert seen == list(range(12))


@pytest.mark.parametrize(("max_errors", "workers"), [(0, 0), (1, 1)])
def test_max_errors_keeps_a_worker_for_a_sample_to_kill(wanted, max_errors, workers):
    wanted[0] = 0
    loader = DataLoader(Sleeping(4, 0), num_workers="auto", max_errors=max_errors)
    assert column([*loader, *loader]) == [0, 1, 2, 3] * 2
    assert loader.num_workers == workers


def test_a_new_number_of_persistent_workers_takes_no_draw_from_the_program(wanted):
    def epochs(workers):
        torch.manual_seed(0)
        with DataLoader(Sleeping(4, 0), 2, shuffle=True, num_workers=workers, persistent_workers=True) as loader:
            batches = list(loader)
            wanted[0] = 2
            batches += [*loader, *loader]
        assert len(set(column(batches, 1))) == 12
        return column(batches), torch.rand(()).item(), loader.num_workers

    assert epochs("auto") == epochs(2)
