"""A resume is exact, or says that it is not: samplers that remember, fingerprints, and states that do not fit."""

import collections
import copy
import json
import random

import numpy as np
import pytest
import torch
from orders import ORDERS, Counting, Lazy, OwnList, Stateful, flat, sharded
from support import ROOT, Augmented, StatefulStream, Stream, assert_same, column, through_a_file, with_workers
from torch.distributed import checkpoint as dcp
from torch.utils import data

from epochless import DataLoader, EpochlessWarning


def run(loader, by_steps, until, states=None):
    batches = []
    while loader.step < until:
        for batch in loader.steps(until=until) if by_steps else loader:
            batches.append(batch.tolist())
            if states is not None:
                states.append(through_a_file(loader.state_dict()))
        if states and not by_steps:
            states.append(through_a_file(loader.state_dict()))
    loader.close()
    return batches


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize(
    ("order", "seed", "workers"),
    [
        (order, seed, workers)
        for order in ("Counting", "CountingAtTheEnd", "OwnList", "OwnArrayAtTheEnd", "Joined", "Seekable")
        for seed, workers in ((0, 0), (None, 0), (0, 1))
        if (order, seed) != ("Joined", None)  # it draws from `random` in mid-pass, which takes a seed
    ],
)
def test_samplers_that_remember_resume_from_every_step(order, seed, workers, by_steps):
    def make(workers):
        return DataLoader(range(7), **ORDERS[order](7, 3), seed=seed, **with_workers(workers, persistent=True))

    states, saver = [], make(workers)
    expected = run(saver, by_steps, 9, states)
    for state in states[:-4]:
        for loader in [make(0)] if workers else [make(0), saver]:
            random.seed(state["step"])
            loader.load_state_dict(state)
            assert run(loader, by_steps, 9) == expected[state["step"] :]


class ByClass(data.Sampler):
    """Its labels are NumPy's, and it goes on in each class where the last epoch stopped."""

    def __init__(self):
        labels = np.arange(12) % 3
        self.members = {label: np.flatnonzero(labels == label) for label in set(labels)}
        self.used, self.seen = dict.fromkeys(self.members, 0), set()

    def __iter__(self):
        for label in np.random.choice(list(self.members), 5):
            self.seen.add(label)
            self.used[label] += 1
            if self.used[label] % 4 == 0:
                np.random.shuffle(self.members[label])
            yield self.members[label][self.used[label] % 4]


class Queue(data.Sampler):
    def __init__(self):
        self.left = collections.deque()

    def __iter__(self):
        for _ in range(5):
            self.left.extend(() if self.left else random.sample(range(12), 12))
            yield self.left.popleft()


@pytest.mark.parametrize("cls", [ByClass, Queue])
def test_samplers_that_carry_a_place_from_epoch_to_epoch(cls):
    states = []
    expected = run(DataLoader(range(12), 2, sampler=cls(), seed=0), True, 24, states)
    for state in states:
        loader = DataLoader(range(12), 2, sampler=cls(), seed=0)
        loader.load_state_dict(state)
        assert run(loader, True, 24) == expected[state["step"] :]


def test_what_the_program_sets_on_a_sampler_is_not_overwritten():
    class Tilted(Counting):
        def __iter__(self):
            return iter([index + self.shift for index in super().__iter__()])

    saver, loader = (DataLoader(range(100), 3, sampler=Tilted(6)) for _ in range(2))
    for saver.sampler.shift in 0, 10:
        list(saver)
    loader.sampler.shift = 50
    loader.load_state_dict(saver.state_dict())
    assert flat(loader) == [index + 40 for index in flat(saver)]


class Unseeded(Lazy):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.length).tolist())


class UnseededWithState(Stateful):
    def __iter__(self):
        for index in np.random.default_rng().permutation(self.length)[self.given :]:
            self.given += 1
            yield index


@pytest.mark.parametrize(("cls", "workers"), [(Unseeded, 0), (UnseededWithState, 1)])
@pytest.mark.parametrize("shard", [False, (1, 2)])
@pytest.mark.parametrize("keys", [int, str])
def test_a_sampler_that_cannot_be_brought_back_is_found_out(cls, workers, shard, keys):
    class Keyed(cls):
        def __iter__(self):
            return map(keys, super().__iter__())

    def make(workers):
        dataset = {keys(index): index for index in range(200)}
        return DataLoader(dataset, 8, sampler=Keyed(200), seed=0, shard=shard, **with_workers(workers))

    with make(workers) as saver:
        list(saver.steps(2))
    loader = make(0)
    loader.load_state_dict(through_a_file(saver.state_dict()))
    with pytest.warns(EpochlessWarning, match="The resume did not match: Keyed"):
        next(iter(loader))


def test_weights_that_were_edited_and_not_applied_again_are_found_out():
    saver, loader = (DataLoader(range(99), 8, sampler=data.WeightedRandomSampler([1] * 99, 99), seed=0) for _ in "ab")
    saver.sampler.weights[:50] = 0
    list(saver.steps(2))
    loader.load_state_dict(saver.state_dict())
    with pytest.warns(EpochlessWarning, match="did not match"):
        next(iter(loader))


class Reshuffled(data.IterableDataset):
    """Counts its own passes."""

    def __init__(self, sample):
        self.passes, self.sample = 0, sample

    def __iter__(self):
        self.passes += 1
        return map(self.sample, random.Random(self.passes).sample(range(40), 40))


@pytest.mark.parametrize(
    ("sample", "workers"),
    [(int, 1), (str, 0), (lambda n: {"x": [torch.tensor(n).bfloat16(), np.full(2, n)], "y": object()}, 0)],
)
def test_a_streams_replay_is_checked(sample, workers):
    def resume(step):
        saver, loader = (DataLoader(Reshuffled(sample), 8, collate_fn=len, **with_workers(workers)) for _ in "ab")
        with saver, loader:
            list(saver.steps(step))
            loader.load_state_dict(through_a_file(saver.state_dict()))
            return next(loader.steps())

    assert resume(2) == 8
    with pytest.warns(EpochlessWarning, match="Reshuffled .* the resume did not match"):
        resume(7)


def test_a_replay_that_cannot_be_checked_says_so():
    saver, loader = (DataLoader(Reshuffled(lambda _: object()), 8, collate_fn=len) for _ in "ab")
    list(saver.steps(2))
    loader.load_state_dict(saver.state_dict())
    with pytest.warns(EpochlessWarning, match="may skip or repeat"):
        next(loader.steps())


def test_a_stream_with_state_resumes_with_another_batch_size():
    saver, loader = DataLoader(StatefulStream(20), 4), DataLoader(StatefulStream(20), 3)
    list(saver.steps(2))
    loader.load_state_dict(saver.state_dict())
    assert column(loader) == list(range(8, 20))


class Split(Lazy):
    def __init__(self, rank, world):
        self.length, self.rank, self.num_replicas = 24 // world, rank, world

    def __iter__(self):
        return iter(range(self.rank, 24, self.num_replicas))


class OwnShare(OwnList):
    def __init__(self, rank):
        self.length, self.rank, self.world_size, self.indices = 12, rank, 2, list(range(rank, 24, 2))


class SeedOfItsOwn(Counting):
    def __init__(self, rank):
        self.length, self.passes = 24, 1000 * rank


class ShareInItsState(Split):
    def state_dict(self):
        return {"rank": self.rank}

    def load_state_dict(self, state):
        self.rank = state["rank"]


def seeded_by_rank(rank):
    torch.manual_seed(rank)
    return {"shuffle": True}


def with_sampler(make):
    return lambda rank: {"sampler": make(rank)}


@pytest.fixture
def as_rank(monkeypatch):
    def make(options, rank, world=2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world))
        return DataLoader(**{"dataset": range(24), "batch_size": 2} | options(rank))

    return make


@pytest.mark.parametrize(
    "options",
    [
        seeded_by_rank,
        lambda rank: {"shuffle": True, "generator": torch.Generator().manual_seed(rank)},
        lambda rank: {"sampler": range(rank, 24, 2), "in_order": False, **with_workers(2)},
        *map(with_sampler, (OwnShare, SeedOfItsOwn, lambda rank: ShareInItsState(rank, 2))),
    ],
)
def test_a_state_that_is_only_another_ranks_is_refused(options, as_rank):
    with as_rank(options, 0) as saver:
        list(saver.steps(14))
        state = saver.state_dict()
    loader = as_rank(options, 1)
    with pytest.raises(ValueError, match="another rank"):
        loader.load_state_dict(state)
    assert loader.step == 0


@pytest.mark.parametrize("step", [0, 5, 12, 29])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda rank: data.WeightedRandomSampler([1] * 24, 24, generator=torch.Generator().manual_seed(rank)),
        lambda rank: data.RandomSampler(range(24), generator=torch.Generator().manual_seed(rank)),
        lambda rank: Split(rank, 2),
    ],
)
def test_rank_0s_state_gives_another_rank_its_own_batches(sampler, step, as_rank):
    saver = as_rank(with_sampler(sampler), 0)
    list(saver.steps(step))
    state = through_a_file(saver.state_dict())
    expected = flat(as_rank(with_sampler(sampler), 1).steps(50))
    loader = as_rank(with_sampler(sampler), 1)
    loader.load_state_dict(state)
    assert flat(loader.steps(until=50)) == expected[2 * step :]


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ({"sampler": Split(0, 2)}, {"sampler": Split(0, 3)}, "another number of ranks: 2 then, 3 now"),
        ({"shuffle": True}, {}, "another kind of sampler: RandomSampler then, SequentialSampler now"),
        ({"sampler": Counting(24)}, {"sampler": Lazy(24)}, "another kind of sampler"),
        (*({"sampler": data.DistributedSampler(range(24), 1, 0, seed=seed)} for seed in (0, 1)), "seed=0 then"),
        ({"sampler": range(24)}, {"sampler": range(12)}, "samples in a pass: 24 then, 12 now"),
        ({"dataset": Stream(24)}, {"dataset": Stream(24), "batch_size": 3}, "batch size: 2 then, 3 now"),
    ],
)
def test_a_state_of_another_set_up_is_refused(then, now, message):
    saver, loader = (DataLoader(**{"dataset": range(24), "batch_size": 2} | options) for options in (then, now))
    list(saver.steps(2))
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saver.state_dict())


def test_a_stream_needs_its_number_of_ranks_only_in_mid_epoch(as_rank):
    saver = as_rank(lambda rank: {"dataset": StatefulStream(8)}, 0)
    *_, under_way, _, _ = (saver.state_dict() for _ in saver)
    finished, loader = saver.state_dict(), as_rank(lambda rank: {"dataset": StatefulStream(8)}, 0, world=4)
    with pytest.raises(ValueError, match="another number of ranks: 2 then, 4 now"):
        loader.load_state_dict(under_way)
    loader.load_state_dict(finished)
    assert (column(loader), loader.step) == (list(range(8)), 8)


def test_between_epochs_another_sampler_may_take_over():
    saver, loader = DataLoader(range(8), 2, sampler=Stateful(8)), DataLoader(range(8), 4, sampler=Counting(8))
    list(saver)
    with pytest.warns(EpochlessWarning, match="another kind of sampler"):
        loader.load_state_dict(saver.state_dict())
    assert (flat(loader), loader.step, loader.epoch) == (list(Counting(8)), 6, 1)


def places(value, path=()):
    yield path
    if isinstance(value, dict) or (isinstance(value, list | tuple) and value and isinstance(value[0], dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


@pytest.mark.parametrize("order", ["shuffle", "OwnList"])
def test_a_field_of_the_wrong_type_or_range_is_refused_or_does_no_harm(order):
    def make():
        return DataLoader(range(12), **ORDERS[order](12, 2))

    saver = make()
    list(saver.steps(8))
    state, expected, refused = saver.state_dict(), flat(saver.steps(4)), 0
    state["details"], loader = list(state["details"]), make()
    for *above, key in filter(None, places(state)):
        for wrong in 1.5, "x", -(10**6), [None, None, None]:
            damaged = holder = copy.deepcopy(state)
            for step in above:
                holder = holder[step]
            holder[key] = wrong
            try:
                loader.load_state_dict(damaged)
            except ValueError:
                refused += 1
            else:
                assert flat(loader.steps(4)) == expected, (above, key, wrong)
    assert refused > 100


@pytest.mark.parametrize("stored", [False, True])
def test_the_words_of_a_refusal(stored):
    loader = DataLoader(range(10), 2, shuffle=True)
    list(loader.steps(2))
    state = loader.state_dict()
    if stored:
        state = torch.load(ROOT / "tests" / "samples" / "checkpoints-v1.pt", weights_only=True)["unseeded"]["state"]
    as_json = json.loads(json.dumps(state, default=lambda tensor: tensor.tolist()))
    for damaged in as_json, *(state | {"current": state["current"] | {"position": bad}} for bad in (4.0, 10**6, None)):
        with pytest.raises(ValueError, match="a field of the wrong type or range"):
            loader.load_state_dict(damaged)


STORED = {
    "sharded": lambda: sharded("shuffle", 21, 2, 2, dataset=Augmented(21))[1],
    **{order: lambda order=order: sharded(order, 21, 2, 2)[1] for order in ("mixed", "Joined", "Stateful")},
    "keys": lambda: DataLoader({(n, str(n)): n for n in range(10)}, 2, sampler=[(n, str(n)) for n in range(10)]),
    "stream": lambda: DataLoader(Stream(10), 2, seed=3),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_checkpoints_of_format_2_resume(name):
    stored = torch.load(ROOT / "tests" / "samples" / "checkpoints-v2.pt", weights_only=True)[name]
    loader = STORED[name]()
    loader.load_state_dict(stored["state"])
    assert_same(list(loader.steps(8)), stored["rest"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("step", [0, 7])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(10), 2, shuffle=True),
        STORED["Joined"],
        lambda: DataLoader(StatefulStream(9), 2, seed=0),
    ],
)
def test_torch_distributed_checkpoint_saves_and_loads_the_loader(make, step, tmp_path):
    saver, loader = make(), make()
    list(saver.steps(step))
    dcp.save({"loader": saver}, checkpoint_id=tmp_path)
    expected = list(saver.steps(8))
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert_same(list(loader.steps(8)), expected)
