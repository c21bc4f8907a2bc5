"""`for epoch in range(loader.epoch, n)` after a resume, from wherever in the loop the state was saved."""

import pickle

import pytest
from orders import ORDERS
from support import StatefulStream, Stream, assert_same, through_a_file, with_workers
from torch.utils import data

from epochless import DataLoader, EpochlessWarning

pytestmark = pytest.mark.filterwarnings("error::epochless.EpochlessWarning")

LOADERS = {
    "seeded": lambda **options: DataLoader(range(8), 3, shuffle=True, seed=0, **options),
    "sharded": lambda **options: DataLoader(range(8), 2, shuffle=True, seed=0, shard=(1, 2), **options),
    "distributed": lambda **options: DataLoader(
        range(8), 2, sampler=data.DistributedSampler(range(8), 2, 0), **options
    ),
    "mixed": lambda **options: DataLoader(range(8), **ORDERS["mixed"](8, 3), seed=0, **options),
    "counting": lambda **options: DataLoader(range(8), **ORDERS["Counting"](8, 3), seed=0, **options),
    "stream": lambda **options: DataLoader(Stream(6), 2, seed=0, **options),
    "stream with state": lambda **options: DataLoader(StatefulStream(6), 2, seed=0, **options),
}


def train(loader, number, states=None, first=None):
    batches = []
    for epoch in range(loader.epoch if first is None else first, 3):
        number(epoch)
        for batch in loader:
            batches.append(batch)
            if states is not None:
                states["inside", epoch, loader.step] = through_a_file(loader.state_dict())
        if states is not None:
            states["after", epoch, loader.step] = through_a_file(loader.state_dict())
    loader.close()
    return batches


def after_epoch(name, place, epoch, by_sampler=False):
    """A loader that has loaded the state from that epoch's end, and the batches that came after it."""
    states, saver, loader = {}, LOADERS[name](), LOADERS[name]()
    whole = train(saver, saver.sampler.set_epoch if by_sampler else saver.set_epoch, states)
    step = (epoch + 1) * len(whole) // 3
    loader.load_state_dict(states[place, epoch, step])
    return loader, whole[step:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", LOADERS)
def test_the_loop_gets_only_what_was_left(name, workers):
    def make():
        return LOADERS[name](**with_workers(workers, persistent=True))

    states, saver = {}, make()
    whole = train(saver, saver.set_epoch, states)
    for (_, _, step), state in states.items():
        loader = make()
        loader.load_state_dict(state)
        assert_same(train(loader, loader.set_epoch), whole[step:])


@pytest.mark.parametrize("place", ["inside", "after"])
def test_steps_peek_and_a_pickle_pass_over_the_ended_epoch_too(place):
    loader, rest = after_epoch("seeded", place, 1)
    twin = pickle.loads(pickle.dumps(loader))
    assert_same(train(twin, twin.set_epoch), rest)
    loader.set_epoch(1)
    if place == "after":
        assert_same(loader.peek(), rest[0])
    assert_same(list(loader.steps(len(rest))), rest)


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("place", ["inside", "after"])
@pytest.mark.parametrize("name", ["seeded", "distributed", "mixed"])
@pytest.mark.parametrize("by_sampler", [False, True])
def test_setting_the_sampler_to_the_ended_epoch_warns(name, place, epoch, by_sampler):
    loader, _ = after_epoch(name, place, epoch, by_sampler)
    with pytest.warns(EpochlessWarning, match=f"last batch of epoch {epoch}.*loader.set_epoch") as caught:
        train(loader, loader.sampler.set_epoch)
    assert len(caught) == 1

    loader, rest = after_epoch(name, place, epoch, by_sampler)
    assert_same(train(loader, loader.sampler.set_epoch, first=epoch + 1), rest)


@pytest.mark.parametrize("place", ["inside", "after"])
def test_reset_lets_the_ended_epoch_run_again(place):
    loader, fresh = after_epoch("seeded", place, 1)[0], LOADERS["seeded"]()
    loader.reset()
    assert_same(train(loader, loader.set_epoch), train(fresh, fresh.set_epoch, first=1))


def test_a_loader_that_is_always_set_to_0_gives_that_epoch_again():
    saver, loader = LOADERS["seeded"](), LOADERS["seeded"]()
    for _ in range(2):
        saver.set_epoch(0)
        expected = list(saver)
    loader.load_state_dict(saver.state_dict())
    loader.set_epoch(0)
    assert_same(list(loader), expected)
