"""The schedule of a pass, on an executor that has no processes and finishes jobs when the test says so."""

import random

import pytest
from support import Stream

from epochless import DataLoader, EpochlessWarning
from epochless._loader import iterator
from epochless._loader.execution.executor import WorkerExit
from epochless._loader.schedule.cursor import ShardState
from epochless._loader.schedule.plan import Phase


class FakeExecutor:
    """Each poll finishes the next job of a random worker. A batch is its indices, and how many edits had come."""

    copy_only = is_inline = pins = False

    def frozen(self, workers):
        return None

    def __init__(self, config, seed):
        self.size, self.prefetch_per_worker, self.seed = config.workers, config.prefetch, seed
        self.snapshot, self.chance, self.lengths = None, random.Random(0), [3, 1]
        self.jobs, self.submitted, self.cancelled, self.shards = [], [], [], {}
        self.dead, self.doomed, self.edits, self.syncs, self.closed = set(range(self.size)), [], 0, 0, False

    def apply(self, config, now, changes, keep_seed):
        self.snapshot, self.dead, self.syncs, self.edits = now, set(), self.syncs + 1, self.edits + bool(changes)

    def missing(self):
        return set(self.dead)

    def open(self, worker, message):
        self.shards[worker] = message.shard.taken

    def submit(self, job):
        self.jobs.append(job)
        self.submitted.append((job.worker, job.load.indices))

    def cancel(self, jobs):
        self.cancelled += [job.load.indices for job in jobs]
        self.jobs = [job for job in self.jobs if job not in jobs]

    def poll(self, timeout):
        if self.doomed:
            self.dead.add(worker := self.doomed.pop())
            return [WorkerExit(worker, "was killed", None)]
        if not self.jobs or self.chance is None:
            return None
        worker = self.chance.choice(self.jobs).worker
        job = next(job for job in self.jobs if job.worker == worker)
        self.jobs.remove(job)
        job.done, job.batch = True, (job.load.indices, self.edits)
        if job.load.indices is None:
            job.ended = self.shards[worker] >= self.lengths[worker]
            job.batch = worker, self.shards[worker]
            self.shards[worker] += not job.ended
            job.shard = ShardState(self.shards[worker], job.ended, b"state")
        return []

    def take_warnings(self):
        return []

    def stacks(self, worker_ids):
        return f"Stuck: {sorted(set(worker_ids))}"

    def flush(self):
        pass

    def recover(self):
        return False

    def close(self):
        self.closed = True


@pytest.fixture
def executors(monkeypatch):
    made = []
    monkeypatch.setattr(iterator, "new_executor", lambda *arguments: made.append(FakeExecutor(*arguments)) or made[-1])
    return made


class Items:
    tag = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.tag


def make(**options):
    return DataLoader(**{"dataset": Items(), "batch_size": None, "num_workers": 2} | options)


def test_the_phases_of_a_pass(executors):
    loader = make(timeout=1)
    batches = iter(loader)
    assert (batches._plan.phase, executors[0].syncs, executors[0].submitted) == (Phase.PLANNED, 0, [])
    executors[0].chance = None  # no job finishes
    with pytest.raises(RuntimeError, match=r"timed out .* Stuck: \[0, 1\]"):
        next(batches)
    assert (batches._plan.phase, executors[0].syncs, loader.state_dict()["current"]["epoch"]) == (
        Phase.STARTED,
        1,
        None,
    )
    executors[0].chance = random.Random(0)
    next(batches)
    assert (batches._plan.phase, loader.state_dict()["current"]["position"]) == (Phase.DELIVERING, 1)
    assert (len(list(batches)), batches._plan, executors[0].closed, executors[0].syncs) == (9, None, True, 1)


def test_jobs_go_to_the_workers_in_turn_and_come_back_in_order(executors):
    for position, (index, _) in enumerate(make(prefetch_factor=2)):
        assert (index, len(executors[0].submitted)) == (position, min(10, position + 5))
    assert executors[0].submitted == [(index % 2, index) for index in range(10)]


def test_out_of_order_a_checkpoint_has_the_set_that_is_left(executors):
    loader, resumed = make(in_order=False), make(in_order=False)
    taken = [index for index, _ in loader.steps(5)]
    resumed.load_state_dict(loader.state_dict())
    assert taken != sorted(taken)
    assert sorted(taken + [index for index, _ in resumed]) == list(range(10))


def test_sync_redoes_what_is_undelivered_only_after_an_edit(executors):
    loader = make()
    batches = list(loader.steps(2))
    loader.sync()
    assert executors[0].cancelled == []
    loader.dataset.tag = 1
    loader.sync()
    assert executors[0].cancelled == [2, 3, 4, 5]
    assert batches + list(loader.steps(8)) == [(index, int(index >= 2)) for index in range(10)]


def test_only_a_dead_workers_jobs_are_redone(executors):
    loader = make()
    batches = list(loader.steps(1))
    executors[0].doomed = [1]
    with pytest.warns(EpochlessWarning, match="worker 1 was killed"):
        batches += loader.steps(9)
    assert [index for index, _ in batches] == list(range(10))
    assert {index % 2 for index in executors[0].cancelled} == {1}


@pytest.mark.parametrize("change", ["nothing", "edit", "set_epoch"])
def test_steps_looks_ahead_and_takes_that_back_if_it_must(change, executors):
    loader = make()
    list(loader.steps(10))
    assert [index for _, index in executors[0].submitted[10:]] == [0, 1, 2, 3]
    if change == "edit":
        loader.dataset.tag = 1
    elif change == "set_epoch":
        loader.set_epoch(7)
    assert list(loader.steps(2)) == [(0, int(change == "edit")), (1, int(change == "edit"))]
    assert (executors[0].submitted.count((0, 0)), executors[0].syncs) == (2 if change == "nothing" else 3, 2)
    assert loader.epoch == (7 if change == "set_epoch" else 1)


def test_a_streams_shards_take_turns_until_each_has_ended(executors):
    assert list(make(dataset=Stream(0))) == [(0, 0), (1, 0), (0, 1), (0, 2)]
