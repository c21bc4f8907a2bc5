"""MixedSampler."""

import collections
import pickle

import numpy as np
import pytest
import torch
from orders import flat, global_batches
from support import through_a_file, with_workers
from torch.utils import data

from epochless import DataLoader, MixedSampler, cached

PARTS = data.ConcatDataset([range(50), range(50, 57), range(57, 70)])


def part_of(index):
    return (index >= 50) + (index >= 57)


def counts(indices):
    found = collections.Counter(map(part_of, indices))
    return [found[part] for part in range(3)]


@pytest.mark.parametrize("cls", [DataLoader, data.DataLoader])
def test_parts_come_by_weight_and_without_repeats_until_they_are_used_up(cls):
    loader = cls(PARTS, 5, sampler=MixedSampler(PARTS, [2, 1, 1], num_samples=40))
    epochs = [flat(loader) for _ in range(6)]
    assert [counts(epoch) for epoch in epochs] == [[20, 10, 10]] * 6
    assert len(set(map(tuple, epochs))) == 6
    assert list(map(part_of, epochs[0])) != sorted(map(part_of, epochs[0]))
    for run in flat(epochs), *epochs:
        for part, size in enumerate([50, 7, 13]):
            drawn = [index for index in run if part_of(index) == part]
            turns = [drawn[start : start + size] for start in range(0, len(drawn), size)]
            assert all(len(set(turn)) == len(turn) for turn in turns)


def test_the_order_is_a_function_of_seed_and_epoch():
    def order(seed, epoch):
        sampler = MixedSampler(PARTS, [1, 1, 0], seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    counted = MixedSampler(PARTS, [1, 1, 0])
    assert [list(counted) for _ in range(3)] == [order(0, epoch) for epoch in range(3)]
    assert order(1, 0) != order(0, 0) and len(order(0, 0)) == len(counted) == 70
    assert list(pickle.loads(pickle.dumps(counted))) == order(0, 3)


def test_a_share_of_less_than_one_sample_is_not_lost():
    sampler = MixedSampler(PARTS, [39, 1, 0], num_samples=10)
    assert 30 < counts(flat(sampler for _ in range(200)))[1] < 70


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by_steps", [False, True])
def test_weights_can_be_edited_between_epochs(by_steps, workers):
    sampler = MixedSampler(PARTS, [1, 0, 0], num_samples=20)
    with DataLoader(PARTS, 5, sampler=sampler, **with_workers(workers, persistent=True)) as loader:
        epochs = [flat(loader.steps(4) if by_steps else loader)]
        sampler.weights[1] = 3
        epochs.append(flat(loader.steps(4) if by_steps else loader))
        batches = loader.steps(4) if by_steps else iter(loader)
        sampler.weights = torch.tensor([1.0, 0.0, 1.0])
        epochs.append(flat(batches))
    assert list(map(counts, epochs)) == [[20, 0, 0], [5, 15, 0], [10, 0, 10]]
    assert len({index for index in flat(epochs) if index < 50}) == 35


@pytest.mark.parametrize("by_steps", [False, True])
def test_it_resumes_on_other_ranks_with_the_weights_that_were_set(by_steps):
    def ranks(world):
        samplers = (MixedSampler(PARTS, [1, 1, 1], num_samples=12) for _ in range(world))
        return [DataLoader(PARTS, 4 // world, sampler=each, shard=(at, world)) for at, each in enumerate(samplers)]

    def train(loader, states):
        while loader.step < 12:
            for batch in loader.steps(until=12) if by_steps else loader:
                if loader.step in (3, 7):  # at the end of one epoch, and in the middle of another
                    loader.sampler.weights = [loader.step, 1, 0]
                states.append(through_a_file(loader.state_dict()))
                yield batch

    states = []
    expected = global_batches([train(*ranks(1), states)])
    for step, state in enumerate(states, 1):
        loaders = ranks(2)
        for loader in loaders:
            loader.load_state_dict(state)
        assert global_batches(train(loader, []) for loader in loaders) == expected[step:]


def test_it_takes_a_cached_dataset_and_numbers_as_people_have_them():
    sampler = MixedSampler(cached(PARTS), np.array([0.5, 0.25, 0.25]), num_samples=1e2, seed=np.int64(1))
    assert counts(sampler) == [50, 25, 25]


@pytest.mark.parametrize(
    ("dataset", "weights", "message"),
    [
        ([range(3), range(4)], [1, 1], "takes a ConcatDataset, not a list"),
        (PARTS, [1] * 70, "3 parts, but there are 70 weights"),
        (PARTS, [1, -1, 1], "not negative"),
        (PARTS, [0, 0, 0], "one must be above 0"),
        (PARTS, [1, float("nan"), 1], "finite"),
        (PARTS, {0: 1, 1: 2, 2: 3}, "list of numbers"),
        (data.ConcatDataset([range(3), range(0)]), [1, 1], "Part 1 of the dataset is empty"),
    ],
)
def test_bad_arguments(dataset, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MixedSampler(dataset, weights)
