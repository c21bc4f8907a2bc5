"""Run by test_seeds_across_ranks.py. Each case checks several loaders, since starting the ranks is what costs."""

import itertools
import random
import textwrap

import pytest
import torch
from ranks import everyones, same
from torch import distributed
from torch.utils import data
from toys import DRAW, INDEX, Rows, column, content

from epochless import DataLoader, EpochlessWarning


def in_step(loader):
    """As a training loop that exchanges gradients."""
    return [(distributed.barrier(), batch)[1] for batch in loader]


class PythonShuffle(data.Sampler):
    def __init__(self, first=0, step=1):
        self.first, self.step = first, step

    def __iter__(self):
        return iter(random.sample(range(24), 24)[self.first :: self.step])


def same_batches_are_warned_of(folder):
    orders = {"shuffle": True}, {"sampler": data.WeightedRandomSampler([1] * 24, 24)}, {"sampler": PythonShuffle()}
    for seed, options in enumerate(orders):
        with pytest.warns(EpochlessWarning, match="the same batches. Pass shard=True") as caught:
            in_step(DataLoader(Rows(), 4, seed=seed, **options))
        same(len(caught), 1)


def others_are_not(folder):
    """A warning is an error here."""
    rank = distributed.get_rank()
    for options in (
        {"shuffle": True, "seed": 10 + rank},
        {"shuffle": True, "shard": True},
        {"sampler": PythonShuffle(), "shard": True},
        {"sampler": data.DistributedSampler(Rows())},
        {"sampler": PythonShuffle(rank, 2)},
        {"sampler": data.RandomSampler(Rows(), generator=torch.Generator().manual_seed(rank))},
    ):
        ours, theirs = everyones(in_step(DataLoader(Rows(), 4, **{"seed": 0} | options)))
        assert column(ours, INDEX) != column(theirs, INDEX) and column(ours, DRAW) != column(theirs, DRAW)
    in_step(DataLoader(Rows(), 4, seed=0))  # an evaluation that every rank runs whole
    for _ in range(2 * rank):  # loaders that one rank runs alone
        same(len(list(DataLoader(Rows(), 4, shuffle=True, seed=0))), 6)


def a_tensor_parallel_group_shares_its_batches(folder):
    for options in {"sampler": data.DistributedSampler(Rows(), 1, 0)}, {"shuffle": True, "shard": (0, 1)}:
        same(*everyones(content(in_step(DataLoader(Rows(), 4, seed=0, **options)))))


class ShufflesThenSlices(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(24), 24)[distributed.get_rank() :: 2])


class Resampling(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randint(10**6, (12,)))


class ResamplingAndLogging(Resampling):
    def __init__(self):
        self.rank = distributed.get_rank()

    def __iter__(self):
        print("opened on rank", self.rank)
        return super().__iter__()


def streams_share_a_seed_only_if_they_take_their_part(folder):
    def everything(dataset, workers=0):
        batches = in_step(DataLoader(dataset, 3, seed=0, num_workers=workers))
        return sorted(itertools.chain(*everyones(torch.cat(batches).tolist())))

    for workers in 0, 1:
        same(everything(ShufflesThenSlices(), workers), list(range(24)))
    same(len(set(everything(Resampling()))), 24)
    with pytest.warns(EpochlessWarning, match=r"same first batch .* seed=0 \+ rank"):
        everything(ResamplingAndLogging())


class Whole(data.IterableDataset):
    remedy = ""

    def __iter__(self):
        scope = {"samples": iter(range(24))}
        exec(self.remedy, scope)
        return scope["samples"]


def a_stream_that_each_rank_yields_whole_is_named(folder):
    with pytest.warns(EpochlessWarning, match="Several ranks yield the same samples of Whole") as caught:
        in_step(DataLoader(stream := Whole(), 4))
    stream.remedy = textwrap.dedent(str(caught[0].message).partition("\n\n")[2])
    same(sorted(itertools.chain(*everyones(torch.cat(in_step(DataLoader(stream, 4))).tolist()))), list(range(24)))
