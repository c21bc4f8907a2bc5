"""Samplers as people write them, and ranks that are played one after another in one process."""

import random

import numpy as np
import torch
from torch.utils import data

from epochless import DataLoader, MixedSampler


class Lazy(data.Sampler):
    """Draws from a global generator for every index."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        pool = list(range(self.length))
        while pool:
            yield pool.pop(random.randrange(len(pool)))


class Counting(Lazy):
    def __init__(self, length):
        self.length, self.passes = length, 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(self.length).tolist())


class CountingAtTheEnd(Lazy):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(self.length)
        self.epoch += 1


class OwnList(Lazy):
    def __init__(self, length):
        self.length, self.indices = length, list(range(length))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class OwnArrayAtTheEnd(Lazy):
    def __init__(self, length):
        self.length, self.indices, self.chance = length, np.arange(length), np.random.default_rng(3)

    def __iter__(self):
        yield from self.indices
        self.chance.shuffle(self.indices)


class Joined(Lazy):
    """Holds samplers that count for themselves."""

    def __init__(self, length):
        self.length, self.parts = length, [Counting(length // 2), OwnList(length - length // 2)]

    def __iter__(self):
        yield from self.parts[0]
        yield from (self.length // 2 + index for index in self.parts[1])


class Stateful(Lazy):
    def __init__(self, length):
        self.length, self.passes, self.given = length, 0, 0

    def __iter__(self):
        for index in random.Random(self.passes).sample(range(self.length), self.length)[self.given :]:
            self.given += 1
            yield index
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        vars(self).update(state)


class Seekable(Stateful):
    """`iter` moves its state on to the next pass at once."""

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(self.length), self.length))


class Chunks:
    """A batch sampler that says nothing of itself."""

    def __init__(self, length, size):
        self.length, self.size = length, size

    def __len__(self):
        return -(-self.length // self.size)

    def __iter__(self):
        return iter(torch.randperm(self.length).split(self.size))


def halves(length):
    return data.ConcatDataset([range(length // 2), range(length // 2, length)])


def _with(cls):
    return lambda length, size: {"sampler": cls(length), "batch_size": size}


# The loader's options for a dataset of that length and a batch size. Each gives every sample once in an epoch.
ORDERS = {
    "sequential": lambda length, size: {"batch_size": size},
    "shuffle": lambda length, size: {"shuffle": True, "batch_size": size},
    "weighted": _with(lambda length: data.WeightedRandomSampler(range(1, length + 1), length, replacement=False)),
    "mixed": _with(lambda length: MixedSampler(halves(length), [length // 2, length - length // 2])),
    "batch sampler": lambda length, size: {"batch_sampler": Chunks(length, size)},
    **{
        cls.__name__: _with(cls)
        for cls in (Lazy, Counting, CountingAtTheEnd, OwnList, OwnArrayAtTheEnd, Joined, Stateful, Seekable)
    },
}


def sharded(order, length, size, world, **options):
    """A loader for each rank."""
    options = {"dataset": range(length), "seed": 0} | options
    return [DataLoader(**ORDERS[order](length, size) | options, shard=(rank, world)) for rank in range(world)]


def global_batches(runs):
    """The samples of each step, over all ranks. It fails unless they make the same number of steps."""
    return [sorted(torch.cat(step).tolist()) for step in zip(*runs, strict=True)]


def flat(batches):
    return [int(index) for batch in batches for index in batch]
