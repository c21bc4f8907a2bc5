"""With seed=, batches depend on the seed, the rank, the epoch and the position, and on nothing else."""

import random

import numpy as np
import pytest
import torch
from support import Augmented, Stream, assert_same, column, with_workers
from torch.utils import data
from torchvision.transforms import v2

from epochless import DataLoader, cached
from epochless._system import rng

IMAGE = np.random.default_rng(0).random((16, 16, 1), np.float32)


class Transformed:
    def __init__(self, transform, call):
        self.transform, self.call = transform, call

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, self.call(self.transform).double().sum()


def with_torchvision():
    return Transformed(
        v2.Compose([v2.RandomCrop(8), v2.GaussianNoise()]), lambda t: t(torch.tensor(IMAGE).permute(2, 0, 1))
    )


def with_albumentations():
    a = pytest.importorskip("albumentations")
    transform = a.Compose([a.RandomCrop(8, 8), a.OneOf([a.GaussNoise(p=1), a.MultiplicativeNoise(p=1)], p=1)])
    return Transformed(transform, lambda t: torch.tensor(t(image=IMAGE)["image"]))


def with_monai():
    m = pytest.importorskip("monai.transforms")
    transform = m.Compose([m.RandSpatialCrop((8, 1)), m.RandGaussianNoise(prob=1)])
    return Transformed(transform, lambda t: t(IMAGE).as_tensor())


def with_own_generators():
    held = np.random.default_rng(0), random.Random(0), torch.Generator()
    return Transformed(held, lambda t: torch.rand((), generator=t[2]) + t[0].random() + t[1].random())


def with_a_cache():
    return cached(list(range(12)), after=lambda index: (index, np.random.rand() + random.random()))


@pytest.mark.parametrize("make", [with_torchvision, with_albumentations, with_monai, with_own_generators, with_a_cache])
def test_workers_do_not_matter_and_nothing_repeats(make, monkeypatch):
    def run(workers, rank=0, by_steps=True):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(workers)
        with DataLoader(make(), 2, shuffle=True, seed=7, **with_workers(workers)) as loader:
            return list(loader.steps(18)) if by_steps else [*loader, *loader, *loader]

    expected = run(0)
    for batches in run(1), run(3), run(2, by_steps=False):
        assert_same(batches, expected)
    other_rank = run(1, rank=1)
    assert column(other_rank) == column(expected)
    assert len(set(column(expected, 1) + column(other_rank, 1))) == 72
    assert len({tuple(column(expected[start : start + 6])) for start in (0, 6, 12)}) == 3


class PythonShuffle(data.Sampler):
    def __iter__(self):
        pool = list(range(10))
        while pool:
            yield pool.pop((random.randrange(99) + np.random.randint(99)) % len(pool))


SAMPLERS = [
    lambda: {"shuffle": True},
    lambda: {"sampler": data.WeightedRandomSampler([1] * 10, 10)},
    lambda: {"sampler": PythonShuffle()},
    lambda: {"dataset": Stream(10)},
]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", SAMPLERS)
def test_a_pass_is_a_function_of_seed_and_epoch_and_leaves_the_program_alone(options, workers):
    def make(seed=3):
        return DataLoader(**{"dataset": Augmented(10)} | options(), batch_size=5, seed=seed, **with_workers(workers))

    before = rng.states(rng.GLOBAL)
    with make() as loader:
        passes = [list(loader.steps(2)) for _ in range(3)]
    assert rng.same(before, rng.states(rng.GLOBAL))
    for epoch in 2, 0:
        loader = make()
        loader.set_epoch(epoch)
        assert_same([batch for batch in loader if torch.rand(()) + random.random() + 1], passes[epoch])
        assert loader.epoch == epoch
    assert len({tuple(column(batches, 1)) for batches in (*passes, make(4))}) == 4


def test_a_sampler_with_a_seed_of_its_own_keeps_it():
    dataset = Augmented(12)
    reference = data.DistributedSampler(dataset, 2, 1, seed=5)
    with DataLoader(
        dataset, 3, sampler=data.DistributedSampler(dataset, 2, 1, seed=5), seed=0, **with_workers(2)
    ) as loader:
        for epoch in range(3):
            reference.set_epoch(epoch)
            assert column(loader.steps(2)) == list(reference)


def test_the_epoch_can_be_set_through_the_sampler():
    told, counted = (DataLoader(Augmented(8), 2, shuffle=True, seed=0) for _ in range(2))
    expected = [list(counted) for _ in range(3)]
    next(iter(told))
    for epoch in 0, 2:
        iterator = iter(told)
        told.sampler.set_epoch(epoch)
        assert_same(list(iterator), expected[epoch])
