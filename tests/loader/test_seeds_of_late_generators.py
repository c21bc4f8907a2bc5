"""seed= covers generators that do not exist until loading makes them, and CUDA's."""

import functools
import random

import numpy as np
import pytest
import torch
from support import assert_same, with_workers
from torch.utils import data

from epochless import DataLoader, EpochlessWarning

LATE = None


def workers_seed():
    return getattr(data.get_worker_info(), "id", 9)


class Rows(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, self.draw()


class InAnAttribute(Rows):
    @functools.cached_property
    def generator(self):
        return torch.Generator().manual_seed(workers_seed())

    def draw(self):
        return torch.rand((), generator=self.generator)


class InADict(Rows):
    def __init__(self):
        self.generators = {}

    def draw(self):
        return self.generators.setdefault(workers_seed(), random.Random()).random()


class InAGlobal(Rows):
    def draw(self):
        global LATE
        if LATE is None:
            LATE = np.random.default_rng()
        return LATE.random()


class ForEachEpoch(Rows):
    epoch = made_for = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def draw(self):
        if self.made_for != self.epoch:
            self.generator, self.made_for = np.random.default_rng(), self.epoch
        return self.generator.random()


class Masking:
    """As Transformers' collator for language models does with a seed."""

    generator = None

    def __call__(self, samples):
        if self.generator is None:
            self.generator = np.random.default_rng(workers_seed())
        return data.default_collate(samples), self.generator.random()


@pytest.mark.filterwarnings("ignore:.*made the workers drop")
@pytest.mark.parametrize("kind", [InAnAttribute, InADict, InAGlobal, ForEachEpoch, Masking])
def test_workers_and_a_resume_do_not_matter(kind):
    def make(workers):
        globals()["LATE"] = None
        options = {"dataset": range(8), "collate_fn": kind()} if kind is Masking else {"dataset": kind()}
        return DataLoader(**options, batch_size=2, seed=0, **with_workers(workers))

    with make(0) as loader:
        expected, state = list(loader.steps(3)), loader.state_dict()
        expected += loader.steps(5)
    assert len({str(batch[1]) for batch in expected}) == 8
    with make(2) as loader:
        assert_same(list(loader.steps(8)), expected)
    with make(0) as loader:
        loader.load_state_dict(state)
        assert_same(list(loader.steps(5)), expected[3:])


def test_a_generator_that_every_load_makes_keeps_its_seed_and_costs_one_batch(log):
    class Remaking(Rows):
        def __getitem__(self, index):
            log.add(index)
            self.generator = np.random.default_rng(index)
            return self.generator.random()

    found = torch.cat(list(DataLoader(Remaking(), 2, seed=0))).tolist()
    assert found == [np.random.default_rng(index).random() for index in range(8)]
    assert len(log.events()) == 8 + 2


class Counting(data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 8:
            self.done += 1
            yield self.done
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Shuffled(data.IterableDataset):
    generator = None

    def __iter__(self):
        self.generator = self.generator or np.random.default_rng(3)
        yield from self.generator.permutation(8)


@pytest.mark.parametrize("kind", [Counting, Shuffled])
def test_a_stream_resumes_in_a_later_epoch(kind, recwarn):
    first, second = (DataLoader(kind(), 2, collate_fn=Masking(), seed=0) for _ in range(2))
    list(first.steps(6))
    second.load_state_dict(first.state_dict())
    assert_same(list(second.steps(5)), list(first.steps(5)))
    assert all("is read again" in str(each.message) for each in recwarn if each.category is EpochlessWarning)


@pytest.mark.parametrize("in_use", [True, False])
def test_generators_in_cudas_place_are_seeded_and_put_back(in_use, monkeypatch):
    """CPU generators have the same methods."""

    def start_cuda():
        torch.cuda.default_generators = torch.cuda.default_generators or tuple(
            torch.Generator().manual_seed(4) for _ in range(2)
        )

    class OnDevice(Rows):
        def draw(self):
            start_cuda()
            return torch.rand((), generator=torch.cuda.default_generators[1])

    def run(started):
        torch.cuda.default_generators = ()
        if started:
            start_cuda()
        return list(DataLoader(OnDevice(), 2, seed=0))

    monkeypatch.setattr(torch.cuda, "default_generators", ())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(torch.cuda.default_generators))
    expected = run(started=True)
    assert len({str(batch[1]) for batch in expected}) == 4
    assert_same(run(in_use), expected)
    assert torch.equal(torch.cuda.default_generators[1].get_state(), torch.Generator().manual_seed(4).get_state())


class OnTheGpu(Rows):
    def draw(self):
        return torch.rand((), device="cuda").cpu()


@pytest.mark.gpu
def test_draws_on_a_gpu_are_seeded_and_the_programs_left_alone():
    before = torch.cuda.get_rng_state()
    expected = list(DataLoader(OnTheGpu(), 2, seed=0))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert len({str(batch[1]) for batch in expected}) == 4
    torch.rand(9, device="cuda")
    assert_same(list(DataLoader(OnTheGpu(), 2, seed=0)), expected)
    assert_same(list(DataLoader(OnTheGpu(), 2, seed=0, num_workers=2, multiprocessing_context="spawn")), expected)
