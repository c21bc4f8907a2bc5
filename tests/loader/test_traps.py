"""Mistakes that torch lets pass are named once, with a remedy that works, and sound programs hear nothing."""

import os
import random
import textwrap
import threading
import time

import numpy as np
import pytest
import torch
from support import count_ours
from torch.utils.data import IterableDataset, get_worker_info

from epochless import DataLoader, EpochlessWarning, cached


class Whole(IterableDataset):
    def __init__(self, length, shuffles=False):
        self.length, self.shuffles, self.remedy = length, shuffles, ""

    def __iter__(self):
        scope = {"samples": iter(range(self.length))}
        exec(self.remedy, scope)
        samples = list(scope["samples"])
        return iter(random.sample(samples, len(samples)) if self.shuffles else samples)


@pytest.mark.parametrize(("length", "shuffles", "wrap"), [(3, False, iter), (40, False, cached), (40, True, iter)])
def test_a_stream_that_each_worker_yields_whole(length, shuffles, wrap):
    stream = Whole(length, shuffles)
    loader = DataLoader(cached(stream) if wrap is cached else stream, 4, num_workers=2)
    with pytest.warns(EpochlessWarning, match="Several workers yield the same samples of Whole") as caught:
        assert [len(torch.cat(list(loader))) for _ in range(2)] == [2 * length] * 2
    assert count_ours(caught) == 1
    stream.remedy = textwrap.dedent(str(caught[0].message).partition("\n\n")[2])
    assert sorted(torch.cat(list(DataLoader(stream, 4, num_workers=2))).tolist()) == list(range(length))


@pytest.mark.parametrize("draw", [lambda: 0, random.random])
def test_workers_that_make_their_samples_up_are_no_such_case(draw):
    class Synthetic(IterableDataset):
        def __iter__(self):
            return (draw() for _ in range(20))

    assert len(list(DataLoader(Synthetic(), 4, num_workers=2))) == 10


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.random()


class ByIndex(Noise):
    def __init__(self):
        self.generator = random.Random()

    def __getitem__(self, index):
        self.generator.seed(index)
        return self.generator.random()


def own_generator(worker):
    get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)


@pytest.mark.parametrize("start", [None, lambda worker: np.random.seed(worker)])
def test_a_generator_that_every_worker_repeats(start):
    loader = DataLoader(Noise(), 2, num_workers=2, worker_init_fn=start)
    with pytest.warns(EpochlessWarning, match=r"dataset.generator is a random generator.*seed=0") as caught:
        assert len(set(torch.cat([*loader, *loader]).tolist())) == 4
    assert count_ours(caught) == 1
    loader = DataLoader(Noise(), 2, num_workers=2, seed=0)
    assert len(set(torch.cat([*loader, *loader]).tolist())) == 16


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (ByIndex, {"num_workers": 2}),
        (Noise, {"num_workers": 2, "worker_init_fn": own_generator}),
        (Noise, {"num_workers": 1, "persistent_workers": True}),
        (Noise, {}),
    ],
)
@pytest.mark.filterwarnings("error::epochless.EpochlessWarning")
def test_one_that_does_not_repeat_is_not_named(make, options):
    with DataLoader(make(), 2, **options) as loader:
        assert len(set(torch.cat(list(loader)).tolist())) == 8


class Waits:
    def __init__(self, wait):
        self.wait = wait

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.wait()


@pytest.mark.skipif(not os.path.exists("/proc/self/wchan"), reason="the kernel does not tell what a process waits for")
def test_a_forked_worker_that_stands_at_a_lock_shows_its_stack(monkeypatch):
    def for_a_thread_of_the_parent():
        threading.Event().wait()

    monkeypatch.setattr("epochless._loader.traps.FROZEN_AFTER", 0.3)
    monkeypatch.setattr("epochless._loader.execution.pool._GRACE", 0.5)
    loader = DataLoader(Waits(for_a_thread_of_the_parent), num_workers=1)
    with loader, pytest.raises(EpochlessWarning, match=r'(?s)"spawn".*for_a_thread_of_the_parent'):
        list(loader)


def compute():
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass
    return 1


@pytest.mark.parametrize("wait", [compute, lambda: time.sleep(1) or 1])
def test_one_that_computes_or_waits_for_something_else_does_not(wait, monkeypatch):
    monkeypatch.setattr("epochless._loader.traps.FROZEN_AFTER", 0.3)
    assert list(DataLoader(Waits(wait), None, num_workers=1)) == [1]
