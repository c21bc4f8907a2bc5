"""Save at every step, resume from each, and compare the rest."""

import random
import signal
import warnings

import pytest
import torch
from orders import Stateful
from support import ROOT, Augmented, StatefulStream, Stream, assert_same, column, through_a_file, with_workers
from torch.utils import data

from epochless import DataLoader

STEPS = 11


class PythonShuffle(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(8), 8))


def torchdata_sampler(dataset):
    module = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return {
        "batch_sampler": module.BatchSampler(module.RandomSampler(dataset, generator=torch.Generator()), 2, False),
        "batch_size": 1,
    }


ORDERS = {
    "shuffle": lambda dataset: {"shuffle": True},
    "short last batch": lambda dataset: {"shuffle": True, "batch_size": 3},
    "generator": lambda dataset: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda dataset: {"sampler": data.WeightedRandomSampler([1] * 8, 7), "drop_last": True},
    "distributed": lambda dataset: {"sampler": data.DistributedSampler(dataset, 1, 0)},
    "python": lambda dataset: {"sampler": PythonShuffle(), "batch_size": None},
    "stateful": lambda dataset: {"sampler": Stateful(8)},
    "stateful, short last batch": lambda dataset: {"sampler": Stateful(7)},
    "torchdata": torchdata_sampler,
}


def drive(loader, by_steps, until=STEPS):
    """The batches up to a step, and the state before each and after the last."""
    batches, states = [], [loader.state_dict()]
    while loader.step < until:
        for batch in loader.steps(until=until) if by_steps else loader:
            batches.append([torch.as_tensor(field) for field in batch])
            states.append(loader.state_dict())
            if loader.step == until:
                break
    loader.close()
    return batches, states


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        *((name, with_workers(0), with_workers(0)) for name in ORDERS),
        *((name, with_workers(2, persistent=True), with_workers(0)) for name in ORDERS),
        *((name, with_workers(1), with_workers(2)) for name in ("short last batch", "python", "stateful")),
    ],
)
def test_resuming_from_every_step(name, before, after, by_steps, seed):
    order = ORDERS[name]
    if name == "distributed" and not by_steps:  # nobody tells it the epoch, so it does repeat itself
        warnings.filterwarnings("ignore", ".*still set to 0, so one order comes twice")

    def make(workers, disturbance):
        torch.manual_seed(disturbance)
        random.seed(disturbance)
        dataset = Augmented(8) if seed else [(index,) for index in range(8)]
        return DataLoader(dataset, **{"batch_size": 2} | order(dataset), seed=seed, **workers)

    expected, states = drive(make(before, 0), by_steps)
    for step in range(STEPS):
        # Before its first draw, nothing tells which global generators a sampler of one's own will use.
        loader = make(after, step or order is not ORDERS["python"])
        loader.load_state_dict(through_a_file(states[step]))
        batches, again = drive(loader, by_steps)
        assert_same(batches, expected[step:])
        if step % 4 == 1:
            for later in 0, 1:
                loader = make(with_workers(0), 99)
                loader.load_state_dict(through_a_file(again[later]))
                assert_same(drive(loader, by_steps)[0], expected[step + later :])


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_program_that_restores_its_own_generator_gets_its_later_passes(workers, by_steps):
    def train(loader, saved):
        seen = []
        while loader.step < 20:
            for batch in loader.steps(until=20) if by_steps else loader:
                seen.append((batch, torch.rand(())))
                saved.append((loader.state_dict(), torch.get_rng_state()))
        loader.close()
        return seen

    saved = []
    expected = train(DataLoader(range(10), shuffle=True, **with_workers(workers)), saved)
    for step in range(1, 20, 2):
        loader = DataLoader(range(10), shuffle=True, **with_workers(workers))
        loader.load_state_dict(saved[step - 1][0])
        torch.set_rng_state(saved[step - 1][1])
        assert_same(train(loader, []), expected[step:])


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_loaded(workers, log):
    with DataLoader(Augmented(40), 4, shuffle=True) as loader:
        delivered = column(loader.steps(6))
    resumed = DataLoader(Augmented(40, log), 4, shuffle=True, **with_workers(workers))
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.step, log.events()) == (6, [])
    rest = column(resumed)
    assert sorted(map(int, log.events())) == sorted(rest) == sorted(set(range(40)) - set(delivered))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("moment", ["after iter", "after the pass", "after reset", "after set_epoch"])
def test_states_between_passes(moment, workers):
    loader = DataLoader(
        Augmented(12) if moment == "after set_epoch" else range(12),
        3,
        shuffle=True,
        seed=1 if moment == "after set_epoch" else None,
        **with_workers(workers),
    )
    list(loader)
    if moment == "after reset":
        next(iter(loader))
        loader.reset()
    elif moment == "after set_epoch":
        loader.set_epoch(9)
    iterator = iter(loader) if moment == "after iter" else None
    state = through_a_file(loader.state_dict())
    expected = [*(iterator or loader), *loader]
    epoch = loader.epoch
    torch.manual_seed(123)
    loader.load_state_dict(state)
    assert_same([*loader, *loader], expected)
    assert loader.epoch == epoch


@pytest.mark.parametrize("saved_at", [2, 4])
def test_an_epoch_loop_that_calls_set_epoch(saved_at):
    def train(loader, states):
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                states.append(loader.state_dict())
                yield batch

    states, loader = [], DataLoader(Augmented(8), 2, shuffle=True, seed=0)
    expected = list(train(loader, states))
    loader.load_state_dict(states[saved_at - 1])
    assert_same(list(train(loader, [])), expected[saved_at:])
    loader.load_state_dict({})
    assert_same(list(train(loader, [])), expected)


def test_out_of_order_resumes_with_the_batches_that_are_left(tmp_path):
    from workloads import Gated

    class FirstIsLate(Gated):
        def __getitem__(self, index):
            self.gated = index == 0
            return super().__getitem__(index)

    dataset = FirstIsLate(12, tmp_path)
    with DataLoader(dataset, in_order=False, prefetch_factor=1, **with_workers(2)) as loader:
        iterator = iter(loader)
        first = column([next(iterator)])
        state = loader.state_dict()
        dataset.open()
    assert first == [1]
    resumed = DataLoader(dataset)
    resumed.load_state_dict(state)
    assert column(resumed) == [0, *range(2, 12)]


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Stream, StatefulStream])
def test_streams(kind, workers, by_steps, seed):
    def make():
        return DataLoader(kind(9), 2, seed=seed, **with_workers(workers))

    expected, states = drive(make(), by_steps)
    fields = slice(None if seed else 1)
    for step, state in enumerate(states):
        loader = make()
        loader.load_state_dict(through_a_file(state))
        assert_same(
            [batch[fields] for batch in drive(loader, by_steps)[0]], [batch[fields] for batch in expected[step:]]
        )


def test_a_stateful_stream_skips_and_a_stateless_one_replays_its_shuffle(log):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return ((index,) for index in torch.randperm(20).tolist())

    def resume(first, second):
        with DataLoader(first, 2, **with_workers(1)) as loader:
            done = column(loader.steps(4))
        resumed = DataLoader(second, 2, **with_workers(1))
        resumed.load_state_dict(loader.state_dict())
        assert sorted(done + column(resumed)) == list(range(20))

    resume(StatefulStream(20), StatefulStream(20, log))
    assert log.events() == [str(index) for index in range(8, 20)]
    resume(Shuffled(), Shuffled())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": range(9)}, "dataset length: 8 then, 9 now"),
        ({"seed": 2}, "seed=: 1 then, 2 now"),
        ({"sampler": range(4)}, "kind of sampler: SequentialSampler then, list now"),
        ({"dataset": Stream(8)}, "map-style then, stream now"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    options = {"dataset": range(8), "batch_size": 2, "seed": 1}
    saver, loader = DataLoader(**options), DataLoader(**options | change)
    next(iter(saver))
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saver.state_dict())
    assert loader.step == 0


def test_other_refusals():
    loader = DataLoader(Stream(8))
    next(iter(loader))
    state = loader.state_dict()
    for bad, message in (
        (state | {"format": 99}, "format 99.* up to 2"),
        ({"_num_yielded": 3}, "not the state of an epochless"),
        (None, "not the state"),
        ({key: value for key, value in state.items() if key != "step"}, "incomplete"),
    ):
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(bad)
    with pytest.raises(ValueError, match=r"workers.*: 0 then, 2 now"):
        DataLoader(Stream(8), num_workers=2).load_state_dict(state)
    loader.load_state_dict(state | {"_iterator_finished": False})
    assert loader.step == 1


STORED = {
    "unseeded": lambda: DataLoader(range(10), 2, shuffle=True),
    "seeded": lambda: DataLoader(Augmented(10), 2, shuffle=True, seed=3),
    "stateful sampler": lambda: DataLoader(range(10), 2, sampler=Stateful(10)),
    "stream": lambda: DataLoader(StatefulStream(10), 2, seed=3, **with_workers(2)),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_checkpoints_of_format_1_resume(name):
    stored = torch.load(ROOT / "tests" / "samples" / "checkpoints-v1.pt", weights_only=True)[name]
    with STORED[name]() as loader:
        loader.load_state_dict(stored["state"])
        assert_same(list(loader.steps(8)), stored["rest"])


class TimeLimited(data.IterableDataset):
    """Its own signal handler gives up on item 2, and it goes on after that."""

    def __iter__(self):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        return map(lambda item: signal.raise_signal(signal.SIGALRM) if item == 2 else item, range(8))  # noqa: C417


@pytest.mark.filterwarnings("ignore:TimeLimited is read again")
def test_a_streams_own_time_limit_does_not_disturb_its_replay():
    with DataLoader(TimeLimited(), None, **with_workers(1)) as loader:
        items = iter(loader)
        assert [next(items), next(items)] == [0, 1]
        with pytest.raises(ZeroDivisionError):
            next(items)
        assert next(items) == 3
        state = loader.state_dict()
    with DataLoader(TimeLimited(), None, **with_workers(1)) as resumed:
        resumed.load_state_dict(state)
        assert list(resumed) == [4, 5, 6, 7]
