"""peek() shows the next batch and moves nothing, and the idiom that it replaces is warned of."""

import random

import numpy as np
import pytest
import torch
from orders import ORDERS, flat
from support import Augmented, StatefulStream, Stream, Values, assert_same, column, with_workers

from epochless import DataLoader, EpochlessWarning

SETUPS = {
    **{name: lambda name=name: {"dataset": Augmented(5), **ORDERS[name](5, 2)} for name in ORDERS},
    "generator": lambda: {"dataset": Augmented(5), "batch_size": 2, "shuffle": True, "generator": torch.Generator()},
    "stream": lambda: {"dataset": Stream(5), "batch_size": 2},
    "stream with state": lambda: {"dataset": StatefulStream(5), "batch_size": 2},
}


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize(
    ("name", "seed", "workers"),
    [
        *((name, 0, 0) for name in SETUPS),
        *((name, None, 0) for name in ("shuffle", "generator", "OwnList", "mixed")),
        *(("shuffle", None, 1), ("Counting", 0, 1), ("stream", 0, 2)),
    ],
)
def test_a_run_with_peeks_is_the_run_without(name, seed, workers, by_steps):
    def run(peeks):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        batches, peeked = [], []
        with DataLoader(**SETUPS[name](), seed=seed, **with_workers(workers, persistent=True)) as loader:
            peeked += [loader.peek()] * peeks if peeks else []
            while loader.step < 6:
                for batch in loader.steps(until=6) if by_steps else loader:
                    batches.append(batch)
                    peeked += [loader.peek()] if peeks else []
        return batches, peeked[:-1], torch.rand(())

    (expected, _, draw), (batches, peeked, later_draw) = run(0), run(1)
    assert_same((batches, later_draw), (expected, draw))
    fields = slice(1 if seed is None and workers else None)  # workers that persist have their own random states
    assert_same([batch[fields] for batch in peeked], [batch[fields] for batch in expected])


@pytest.mark.parametrize("workers", [0, 1])
def test_peeking_after_a_load_leaves_the_resume_whole(workers):
    saver, loader = (DataLoader(range(10), 2, shuffle=True, **with_workers(workers)) for _ in "ab")
    with saver, loader:
        list(saver.steps(2))
        loader.load_state_dict(saver.state_dict())
        before, peeked = loader.state_dict(), loader.peek()
        assert_same(loader.state_dict(), before)
        rest = flat(loader)
        assert (rest, rest[:2]) == (flat(saver.steps(3)), peeked.tolist())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_peeked_batch_may_be_written_to_and_hides_no_edit(workers):
    with DataLoader(Values([1] * 8), 2, **with_workers(workers)) as loader:
        loader.peek()
        loader.dataset.data = [2] * 8
        assert column(loader.steps(1)) == [2, 2]
        loader.peek()[0].zero_()
        assert column(loader.steps(1)) == [2, 2]
        loader.peek()
        loader.dataset.data = [3] * 8
        loader.sync()
        assert column(loader.steps(1)) == [3, 3]


def test_what_cannot_be_peeked_at():
    with pytest.raises(ValueError, match="no batch to show"):
        DataLoader([]).peek()
    loader = DataLoader(range(4), sampler=(index for index in range(4)))
    with pytest.raises(TypeError, match="without moving the sampler"):
        loader.peek()
    assert flat(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["shuffle", "Counting", "batch sampler", "stream with state"])
@pytest.mark.parametrize("by_steps", [False, True])
def test_cutting_a_resumed_epoch_short_warns(name, by_steps):
    saver, loader = (DataLoader(**SETUPS[name](), seed=0) for _ in "ab")
    list(saver.steps(1))
    loader.load_state_dict(saver.state_dict())
    next(iter(loader))
    with pytest.warns(EpochlessWarning, match=r"rest of epoch 0, which was resumed .* loader\.peek\(\)"):
        next(loader.steps() if by_steps else iter(loader))


@pytest.mark.parametrize("name", ["shuffle", "Counting", "batch sampler", "stream with state"])
def test_a_loop_warns_in_the_middle_of_steps_and_not_where_nothing_is_lost(name):
    loader = DataLoader(**SETUPS[name](), seed=0)
    list(loader.steps(2))
    with pytest.warns(EpochlessWarning, match=r"opened by steps\(\) .* loader\.peek\(\)"):
        list(loader)
    for steps, before_the_loop in (3, lambda: None), (1, loader.reset), (1, lambda: loader.set_epoch(9)):
        list(loader.steps(steps))
        before_the_loop()
        next(iter(loader))
        list(loader)
