"""After an edit, an endless stream that only samples starts afresh, and any other is read up to its place."""

import itertools
import random

import numpy as np
import pytest
import torch
from orders import flat
from support import through_a_file, with_workers
from torch.utils import data

from epochless import DataLoader, EpochlessWarning


class Replay(data.IterableDataset):
    def __init__(self):
        self.memory, self.reads = [0], torch.zeros(1).share_memory_()

    def sample(self, noise):
        self.reads += 1
        return random.choice(self.memory) * 10**12 + noise

    def __iter__(self):
        while True:
            noise = random.randrange(10**12)
            yield self.sample(noise)


class WithALocalGenerator(Replay):
    def __iter__(self):
        chance = np.random.default_rng(data.get_worker_info().id)
        while True:
            yield self.sample(int(chance.integers(10**12)))


class HoldingAGenerator(Replay):
    def __init__(self):
        super().__init__()
        self.chance = random.Random(0)

    def __iter__(self):
        while True:
            yield self.sample(self.chance.randrange(10**12))


class Wrapped(Replay):
    def __iter__(self):
        for item in super().__iter__():
            yield int(item)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("cls", [Replay, WithALocalGenerator, HoldingAGenerator, Wrapped])
def test_sync_costs_the_same_at_any_step_and_repeats_no_draw(cls, seed):
    dataset, seen = cls(), []
    with DataLoader(dataset, 2, seed=seed, **with_workers(1)) as loader:
        for step in 10, 12, 14, 10_000 if (cls, seed) == (Replay, 0) else 100:
            seen += flat(loader.steps(until=step))
            dataset.memory, before = [step], int(dataset.reads)
            loader.sync()
            seen += (fresh := flat(loader.steps(1)))
            assert [value // 10**12 for value in fresh] == [step] * 2
            assert int(dataset.reads) - before <= 2 * 7  # two under way before and after, one to start, and this one
        assert len({value % 10**12 for value in seen[:200]}) == 200
        with DataLoader(dataset, 2, seed=seed, **with_workers(1)) as resumed:
            resumed.load_state_dict(through_a_file(loader.state_dict()))
            assert flat(resumed.steps(3)) == flat(loader.steps(3))


class Ordered(data.IterableDataset):
    shift = done = 0

    def sample(self, index):
        return index + self.shift + random.random() / 2


class CountsInAVariable(Ordered):
    def __iter__(self):
        index = 0
        while True:
            yield self.sample(index)
            index += 1


class CountsOnItself(Ordered):
    def __iter__(self):
        self.done = 0
        while True:
            self.done += 1
            yield self.sample(self.done - 1)


class CountsInAList(Ordered):
    def __iter__(self):
        given = []
        while True:
            given.append(None)
            yield self.sample(len(given) - 1)


class Cycles(Ordered):
    def __iter__(self):
        while True:
            for index in range(1000):
                yield self.sample(index)


class TakesFromAnIterator(Ordered):
    def __iter__(self):
        indices = itertools.count()
        while True:
            yield self.sample(next(indices))


class Delegates(Cycles):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    "cls", [CountsInAVariable, CountsOnItself, CountsInAList, Cycles, TakesFromAnIterator, Delegates]
)
def test_an_endless_stream_with_a_place_keeps_it(cls):
    with DataLoader(cls(), 2, **with_workers(1)) as loader:
        list(loader.steps(5))
        loader.dataset.shift = 100
        loader.sync()
        with pytest.warns(EpochlessWarning, match="takes longer the further it is.*state_dict"):
            assert flat(loader.steps(2)) == [110, 111, 112, 113]
