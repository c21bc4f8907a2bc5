"""shard= deals one order out, and any rank's state resumes on any number of ranks. The ranks here take turns."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from orders import ORDERS, Chunks, Lazy, flat, global_batches, sharded
from support import Augmented, Stream, assert_same, column, through_a_file, with_workers
from torch.utils import data

from epochless import DataLoader, EpochlessWarning


@pytest.mark.parametrize("order", ORDERS)
def test_the_global_batches_are_the_same_on_any_number_of_ranks(order):
    plain = DataLoader(range(28), **ORDERS[order](28, 8), seed=0)
    expected = global_batches([plain.steps(8)])
    for world in 1, 2, 4:
        assert global_batches(loader.steps(8) for loader in sharded(order, 28, 8 // world, world)) == expected


@pytest.mark.parametrize("world", [2, 3, 4])
@pytest.mark.parametrize("size", [2, 8, 100, 500])
@pytest.mark.parametrize("order", ["sequential", "batch sampler"])
def test_evaluation_sees_each_of_401_samples_once_in_equal_steps(order, size, world):
    loaders = sharded(order, 401, size, world, seed=None if order == "sequential" else 0)
    runs = list(map(list, loaders))
    assert sorted(flat(global_batches(runs))) == list(range(401))
    assert {len(loader) for loader in loaders} == {len(runs[0])}
    assert all(0 < len(batch) <= size for run in runs for batch in run)


@pytest.mark.parametrize("world", [3, 4])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_length_of_tail(world, drop_last):
    for length in range(world, 5 * world):
        loaders = sharded("sequential", length, 2, world, seed=None, drop_last=drop_last)
        steps = global_batches(loaders)
        assert flat(steps) == list(range(length - length % (2 * world) * drop_last))
        assert {len(loader) for loader in loaders} == {len(steps)}


@pytest.mark.parametrize("size", [1, None])
def test_steps_that_cannot_be_equal_are_warned_of_on_every_rank(size):
    runs = []
    for loader in sharded("sequential", 5, size, 3):
        with pytest.warns(EpochlessWarning, match="1 of them make a step fewer"):
            runs.append(list(map(int, loader)))
        assert len(loader) == len(runs[-1])
    assert runs == [[0, 3], [1, 4], [2]]


def test_a_users_batches_are_split_but_never_joined():
    batches = [["a", "b", "c"], ["d"], ["e", "f"], ["g", "h", "i", "j"], ["k"], ["l", "m"], ["n"]]
    names = {key: key for batch in batches for key in batch}
    runs = [list(DataLoader(names, batch_sampler=batches, shard=(rank, 3))) for rank in range(3)]
    dealt = [batch for step in zip(*runs, strict=True) for batch in step]
    assert dealt == [*batches[:3], ["g", "h"], ["i", "j"], ["k"], ["l"], ["m"], ["n"]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_sampler_for_a_dataset_that_takes_lists_is_dealt_like_any_other(drop_last):
    def by_lists(rank, world, size):
        sampler = data.BatchSampler(data.RandomSampler(range(53)), size, drop_last)
        return DataLoader(torch.arange(53), None, sampler=sampler, seed=0, shard=(rank, world))

    plain = sharded("shuffle", 53, 4, 2, drop_last=drop_last)
    expected, loaders = global_batches(plain), [by_lists(rank, 2, 4) for rank in range(2)]
    assert (global_batches(loader.steps(2) for loader in loaders), len(loaders[0])) == (expected[:2], len(expected))
    resumed = [by_lists(rank, 4, 2) for rank in range(4)]
    for loader in resumed:
        loader.load_state_dict(loaders[0].state_dict())
    assert global_batches(resumed) == expected[2:]


def test_an_endless_sampler_is_dealt_as_it_comes():
    loader = DataLoader(range(100), 2, sampler=itertools.count(), seed=0, shard=(1, 3))
    assert flat(loader.steps(2)) == [1, 4, 7, 10]


def test_augmentation_follows_the_rank_that_is_given(monkeypatch):
    def draws(rank, process):
        monkeypatch.setenv("RANK", str(process))
        return column(DataLoader(Augmented(8), 2, shuffle=True, seed=0, shard=(rank, 2)), 1)

    monkeypatch.setenv("WORLD_SIZE", "4")
    assert draws(0, 0) == draws(0, 1)  # a tensor-parallel pair
    assert not set(draws(0, 0)) & set(draws(1, 2))


def test_the_ranks_are_looked_up_late_and_survive_copies(monkeypatch):
    loader = DataLoader(range(8), 2, shard=np.True_)
    assert flat(loader) == list(range(8))
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="not how many ranks"):
        iter(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for each in loader, pickle.loads(pickle.dumps(loader)), DataLoader.from_loader(loader):
        assert flat(each) == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "needs seed="),
        ({"sampler": Lazy(8)}, "needs seed="),
        ({"sampler": data.DistributedSampler(range(8), 2, 0), "seed": 0}, "would split them again"),
        ({"dataset": Stream(8)}, "cannot split a Stream"),
        ({"shard": (2, 2)}, "rank from 0"),
        ({"shard": 2}, r"two whole numbers \(rank, world\)"),
    ],
)
def test_what_cannot_be_sharded_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader(**{"dataset": range(8), "shard": True} | options)


def test_a_subclass_keeps_a_shard_of_its_own():
    class Own(DataLoader):
        def __init__(self, dataset):
            self.shard = "train-00001"
            super().__init__(dataset, 4)

    loader = Own(range(8))
    assert (loader.shard, flat(loader)) == ("train-00001", list(range(8)))


def rest_of_epoch(loader):
    loader.set_epoch(loader.epoch)
    return list(loader)


CHANGES = ((2, 4), (4, 2)), ((4, 3), (3, 2)), ((1, 5), (2, 4)), ((3, 2), (1, 7))  # of the ranks and the batch size


@pytest.mark.parametrize(
    ("order", "then", "now"),
    [(order, *change) for number, order in enumerate(ORDERS) for change in CHANGES[number % 2 :: 2]],
)
def test_rank_0s_state_resumes_on_other_ranks_and_batch_sizes(order, then, now):
    first = sharded(order, 29, then[1], then[0])
    per_epoch = len(first[0])
    done = global_batches([[*loader.steps(per_epoch + 1)][per_epoch:] for loader in first])
    state = through_a_file(first[0].state_dict())
    second = sharded(order, 29, now[1], now[0])
    for loader in second:
        loader.load_state_dict(state)
    done += global_batches(loader.steps(1) for loader in second)
    third = sharded(order, 29, 2, 2)  # and once more, from the last rank
    for loader in third:
        loader.load_state_dict(through_a_file(second[-1].state_dict()))
    rest = global_batches(map(rest_of_epoch, third))
    assert sorted(flat(done + rest)) == list(range(29))
    assert {loader.step for loader in third} == {per_epoch + 2 + len(rest)}
    (whole,) = sharded(order, 29, 4, 1)
    assert global_batches(loader.steps(2) for loader in third) == global_batches([whole.steps(18)])[16:]


@pytest.mark.parametrize("order", ["shuffle", "batch sampler", "Stateful", "OwnList"])
def test_on_the_same_ranks_every_step_resumes_exactly(order):
    def make(**options):
        return sharded(order, 13, 2, 3, dataset=Augmented(13), **options)

    saver, _, last = make()
    states = [saver.state_dict(), *(saver.state_dict() for _ in saver.steps(6))]
    expected = list(last.steps(8))
    for step, state in enumerate(states):
        with make(**with_workers(2 * (step == 2)))[2] as loader:
            loader.load_state_dict(state)
            assert_same(list(loader.steps(until=8)), expected[step:])


def test_fewer_samples_left_than_ranks_is_warned_of_and_keeps_the_epochs_aligned():
    (first,) = sharded("sequential", 10, 4, 1)
    list(first.steps(2))
    runs = []
    for loader in sharded("sequential", 10, 2, 3):
        loader.load_state_dict(first.state_dict())
        with pytest.warns(EpochlessWarning, match=r"step fewer.*reset\(\)"):
            runs.append(flat(loader))
        assert (len(list(loader)), loader.epoch) == (2, 1)
    assert runs == [[8], [9], []]


def distributed(world, size, **options):
    samplers = (data.DistributedSampler(range(29), world, rank, **options) for rank in range(world))
    return [DataLoader(range(29), size, sampler=sampler) for sampler in samplers]


@pytest.mark.parametrize(("then", "now"), [((2, 4), (4, 2)), ((4, 2), (3, 3)), ((1, 5), (2, 4)), ((3, 2), (1, 7))])
def test_a_distributed_sampler_resumes_on_other_ranks(then, now):
    first = distributed(*then)
    per_epoch = len(first[0])
    done = global_batches([[*loader.steps(per_epoch + 1)][per_epoch:] for loader in first])
    second, third = distributed(*now), distributed(2, 3)
    for loader in second:
        loader.load_state_dict(through_a_file(first[0].state_dict()))
    done += global_batches(loader.steps(1) for loader in second)
    for loader in third:
        loader.load_state_dict(through_a_file(second[0].state_dict()))
    rest = global_batches(third)
    assert sorted(flat(done + rest)) == list(range(29))
    assert third[1].step == per_epoch + 2 + len(rest)
    reference = data.DistributedSampler(range(29), 2, 1)
    reference.set_epoch(2)
    assert flat(third[1].steps(5)) == list(reference)


def test_a_distributed_sampler_resumes_with_another_batch_size():
    (saver, other), (_, resumed) = distributed(2, 4), distributed(2, 3)
    list(saver.steps(2))
    resumed.load_state_dict(saver.state_dict())
    assert flat(resumed) == flat(other)[8:]


def test_a_distributed_sampler_still_pads_where_the_steps_would_differ():
    (saver,) = distributed(1, 1, shuffle=False)
    list(saver.steps(25))
    resumed = distributed(3, 1, shuffle=False)
    for loader in resumed:
        loader.load_state_dict(saver.state_dict())
    assert global_batches(resumed) == [[25, 26, 27], [28, 28, 28]]


def test_a_batch_sampler_whose_order_depends_on_its_size_is_found_out():
    class Buckets(Chunks):
        def __iter__(self):
            batches = torch.arange(self.length).split(self.size)
            return (batches[at] for at in torch.randperm(len(batches)))

    saver, loader = (DataLoader(range(40), batch_sampler=Buckets(40, size), seed=0) for size in (4, 2))
    list(saver.steps(3))
    loader.load_state_dict(saver.state_dict())
    with pytest.warns(EpochlessWarning, match="did not match: Buckets"):
        next(loader.steps())


def test_looking_at_one_batch_of_a_shuffled_shard_warns_that_ranks_may_part():
    loader = sharded("shuffle", 16, 2, 2)[0]
    next(iter(loader))
    with pytest.warns(EpochlessWarning, match=r"different orders.*peek\(\)"):
        next(iter(loader))
    loader.set_epoch(0)
    assert len(list(loader)) == 4
