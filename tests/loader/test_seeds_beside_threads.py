"""seed= in a program whose other threads draw random numbers. The threads take turns, so no test depends on timing."""

import concurrent.futures
import contextlib
import functools
import queue
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from numpy.random import uniform
from support import assert_same
from torch.utils import data
from torchvision import transforms

from epochless import DataLoader, EpochlessWarning, cached
from epochless._system import rng

DRAWS = {"torch": lambda: torch.rand((), dtype=torch.float64).item(), "random": random.random, "numpy": np.random.rand}
QUEUES = "Turns.requests", "Turns.answers"


class Turns:
    """A dataset calls `pause` where it would wait for a file. The other thread then draws."""

    requests = answers = None

    @classmethod
    def pause(cls):
        if cls.requests is not None:
            cls.requests.put(True)
            cls.answers.get()


@contextlib.contextmanager
def a_thread_that_draws(*names):
    """Checks that the thread gets the numbers that it would have got alone."""
    drawn, start = [], rng.states(rng.GLOBAL)
    requests, answers = Turns.requests, Turns.answers = queue.SimpleQueue(), queue.SimpleQueue()

    def draw():
        while requests.get():
            answers.put(drawn.append([DRAWS[name]() for name in names]))

    thread = threading.Thread(target=draw, name="dropout")
    thread.start()
    try:
        yield
    finally:
        requests.put(False)
        thread.join()
        Turns.requests = None
    end = rng.states(rng.GLOBAL)
    rng.restore(rng.GLOBAL, start)
    assert drawn and drawn == [[DRAWS[name]() for name in names] for _ in drawn]
    assert rng.same(end, rng.states(rng.GLOBAL))


class Drawing(data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 6

    def __getitem__(self, index):
        first = self.draw()
        Turns.pause()
        return index, first, self.draw()


class Flowing(data.IterableDataset):
    def __iter__(self):
        for index in torch.randperm(6):
            Turns.pause()
            yield index, torch.rand(())


class Shuffling(data.Sampler):
    def __init__(self, permute):
        self.permute = permute

    def __iter__(self):
        for _ in range(2):
            Turns.pause()
            yield from map(int, self.permute(3))


class PausesInLen(list):
    def __len__(self):
        Turns.pause()
        return super().__len__()


def batches(dataset, **options):
    with DataLoader(dataset, 2, seed=1, **options) as loader:
        return list(loader.steps(6))


def with_own_generators():
    held = np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()
    return Drawing(lambda: held[0].normal() + held[1].rand() + held[2].random() + torch.rand((), generator=held[3]))


def with_torchvision():
    steps = transforms.Compose(
        [transforms.RandomResizedCrop(4), transforms.ColorJitter(0.5), transforms.RandomErasing()]
    )
    return Drawing(lambda: steps(torch.linspace(0, 1, 192).view(3, 8, 8)))


class Pictures(data.Dataset):
    def __init__(self):
        self.transform = transforms.Compose([transforms.RandomCrop(4), transforms.RandomHorizontalFlip()])

    def __len__(self):
        return 6

    def __getitem__(self, index):
        picture = torch.arange(index, index + 192, dtype=torch.uint8).view(3, 8, 8)
        Turns.pause()
        return self.transform(picture)


EXACT = {
    "no draws": lambda: batches(Drawing(int), shuffle=True),
    "torch": lambda: batches(Drawing(lambda: torch.randn(2) + torch.distributions.Beta(1.0, 2.0).sample())),
    "torchvision": lambda: batches(with_torchvision(), shuffle=True),
    "own generators": lambda: batches(with_own_generators()),
    "stream": lambda: batches(Flowing()),
    "cached": lambda: batches(cached(Pictures(), ignore=QUEUES), shuffle=True),
    "shuffle": lambda: batches(PausesInLen(range(6)), shuffle=True),
    "sampler": lambda: batches(range(3), sampler=Shuffling(torch.randperm)),
    "sampler's own": lambda: batches(range(3), sampler=Shuffling(np.random.default_rng(0).permutation)),
}


@pytest.mark.parametrize("name", EXACT)
def test_batches_are_exact_and_the_threads_draws_are_left_alone(name):
    alone = EXACT[name]()
    with a_thread_that_draws(*DRAWS):
        assert_same(EXACT[name](), alone)
    assert sys.getprofile() is None


def imports_it_late():
    import numpy

    return numpy.random.rand()


def seeds_it_itself():
    torch.manual_seed(5)
    return torch.rand(())


def replays_its_draws():
    """As for an image and its mask."""
    state, first = torch.get_rng_state(), torch.rand(())
    torch.set_rng_state(state)
    assert torch.rand(()) == first
    return first


NEEDS = [
    ("random", lambda: random.gauss(0, 1) + random.choice([1, 2])),
    ("random", random.random),
    ("numpy.random", lambda: np.random.rand()),
    ("numpy.random", lambda: uniform()),
    ("numpy.random", functools.partial(np.random.normal, 1)),
    ("numpy.random", imports_it_late),
    ("torch", lambda: torch.nn.functional.dropout(torch.ones(9)) + torch.rand(9)),
    ("torch", seeds_it_itself),
    ("torch", replays_its_draws),
]


@pytest.mark.parametrize(("needed", "draw"), NEEDS)
def test_code_that_needs_a_global_generator_is_warned_of_and_takes_only_that_one(needed, draw):
    alone = batches(Drawing(draw))
    message = f"Drawing draws from the global generator of {needed} while the thread 'dropout' runs.*num_workers=1"
    others = [name for name in DRAWS if not needed.startswith(name)]
    with a_thread_that_draws(*others), pytest.warns(EpochlessWarning, match=message) as caught:
        assert_same(batches(Drawing(draw)), alone)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.rand(), seeds_it_itself, replays_its_draws]
)
def test_a_draw_that_only_a_late_batch_makes_is_seeded_too(draw):
    class Rarely(Drawing):
        def __getitem__(self, index):
            return float(self.draw()) if index == 5 else 0.0

    def load():
        return list(DataLoader(Rarely(draw), seed=1))

    alone, over = load(), threading.Event()
    waiting = threading.Thread(target=lambda: over.wait())
    waiting.start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EpochlessWarning)  # the thread may still be starting
            assert_same(load(), alone)
    finally:
        over.set()
        waiting.join()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_counts_as_code_that_needs_one():
    dataset = Drawing(functools.partial(torch.jit.script(torch.nn.Dropout()), torch.ones(20)))
    alone = batches(dataset)
    with a_thread_that_draws(), pytest.warns(EpochlessWarning, match="generator of .*torch"):
        assert_same(batches(dataset), alone)


def test_a_sampler_that_needs_one_is_told_to_hold_its_own():
    with (
        a_thread_that_draws("torch"),
        pytest.warns(EpochlessWarning, match="sampler Shuffling .* generator of its own"),
    ):
        batches(range(3), sampler=Shuffling(np.random.permutation))


def test_threads_that_only_wait_earn_no_warning():
    dataset, over = Drawing(lambda: np.random.rand() + random.random()), threading.Event()
    alone, waiting = batches(dataset), threading.Thread(target=over.wait)
    waiting.start()
    try:
        assert_same(batches(dataset), alone)
    finally:
        over.set()
        waiting.join()


def test_a_prefetching_thread_is_exact_while_the_main_thread_draws():
    def load():
        return batches(Drawing(DRAWS["torch"]), shuffle=True)

    alone, drawn = load(), []
    Turns.requests, Turns.answers = queue.SimpleQueue(), queue.SimpleQueue()
    torch.manual_seed(0)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            loading = pool.submit(load)
            loading.add_done_callback(lambda _: Turns.requests.put(False))
            while Turns.requests.get():
                Turns.answers.put(drawn.append(DRAWS["torch"]()))
    finally:
        Turns.requests = None
    assert_same(loading.result(), alone)
    torch.manual_seed(0)
    assert drawn == [DRAWS["torch"]() for _ in range(12)]


def test_a_cache_still_stores_no_random_load():
    class Noisy(Drawing):
        def __getitem__(self, index):
            Turns.pause()
            return getattr(torch, "".join("rand"))(())

    with a_thread_that_draws("numpy"), pytest.warns(EpochlessWarning, match="random numbers"):
        assert len(set(torch.cat(batches(cached(Noisy(None), ignore=QUEUES))).tolist())) == 12
