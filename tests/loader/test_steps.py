"""steps() is the passes laid end to end."""

import pytest
import torch
from support import Augmented, StatefulStream, Stream, Values, column, wait_until, with_workers
from torch.utils import data

from epochless import DataLoader, EpochlessWarning, cached


@pytest.mark.parametrize("generator", [False, True])
@pytest.mark.parametrize("options", [with_workers(0), with_workers(3), with_workers(3, persistent=True)])
@pytest.mark.parametrize("length", [2, 9, 30])
def test_the_order_is_that_of_for_loops(length, options, generator):
    def make():
        torch.manual_seed(0)
        return DataLoader(
            Augmented(length), 2, shuffle=True, generator=torch.Generator() if generator else None, **options
        )

    with make() as loader:
        expected = column([*loader, *loader, *loader, *loader])
    with make() as loader:
        assert column([*loader.steps(1), *loader.steps(0), *loader.steps(until=4 * len(loader))]) == expected


class Epochal(Values):
    def set_epoch(self, epoch):
        self.data = [epoch] * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_reaches_the_dataset_and_the_sampler(workers):
    dataset = Epochal([None] * 4)
    sampler = data.DistributedSampler(dataset, 1, 0)
    with DataLoader(dataset, 2, sampler=sampler, **with_workers(workers)) as loader:
        assert (loader.step, loader.epoch) == (0, 0)
        batches = list(loader.steps(3))
        loader.set_epoch(7)
        assert loader.epoch == 1
        batches += loader.steps(5)
        assert column(batches) == [epoch for epoch in (0, 1, 7, 8) for _ in range(4)]
        assert (len(set(column(batches, 1))), sampler.epoch, loader.epoch) == (max(1, workers), 8, 8)
        loader.reset()
        loader.reset()
        assert column(loader.steps(1)) == [9, 9]
        loader.set_epoch(2)
        assert column(loader) == [2] * 4


def test_the_next_pass_is_prefetched(log):
    with DataLoader(Augmented(20, log), 2, **with_workers(2)) as loader:
        list(loader.steps(10))
        wait_until(lambda: len(log.events()) == 28)
        assert column(loader.steps(4)) == list(range(8))
        assert log.counts()["0"] == 2


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_streams(workers):
    with DataLoader(Stream(11), 2, **with_workers(workers)) as loader:
        one_pass = [batch[0].tolist() for batch in loader]
        batches = list(loader.steps(len(one_pass) * 4))
        assert [batch[0].tolist() for batch in batches] == one_pass * 4
        assert (len(set(column(batches, 1))), loader.epoch) == (44, 4)


def test_a_prefetch_that_is_thrown_away_does_not_move_a_stateful_stream(log):
    with DataLoader(StatefulStream(20, log), 2, **with_workers(1)) as loader:
        while True:  # until a pass ends with the next one being prefetched, which needs its end to be known in time
            for _ in loader.steps(10):
                wait_until(lambda: len(log.events()) >= min(20, 2 * (loader.step % 10) + 4) + 20 * loader.epoch)
            if loader._runtime.state.position.ahead is not None:
                break
        wait_until(lambda: log.counts()["3"] == loader.epoch + 2)
        loader.set_epoch(7)
        assert column(loader.steps(10)) == list(range(20))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_takes_its_batchs_place(workers):
    with DataLoader([1, None, 3], **with_workers(workers)) as loader:
        steps = loader.steps(4)
        seen = []
        while len(steps):
            try:
                seen.append(int(next(steps)))
            except TypeError:
                seen.append(None)
        assert (seen, loader.step) == ([1, None, 3, 1, None, 3], 4)


@pytest.mark.parametrize("options", [with_workers(0), with_workers(2), with_workers(2, persistent=True)])
def test_mixing_loops_steps_and_close(options):
    loader = DataLoader(Augmented(8), 2, **options)
    drawn = list(loader.steps(1))
    loader.close()
    drawn += loader.steps(2)
    assert column(drawn) == list(range(6))
    assert len(set(column(drawn, 1))) == 6
    with pytest.warns(EpochlessWarning, match="gives up the rest of epoch 0"):
        assert column(loader) == list(range(8))
    assert column(loader.steps(5)) == [*range(8), 0, 1]
    loader.close()


def test_arguments():
    loader = DataLoader([1, 2])
    assert (len(loader.steps(1e2)), len(loader.steps(until=3)), len(list(loader.steps(until=3)))) == (100, 3, 3)
    assert list(loader.steps(until=2)) == []
    assert not hasattr(loader.steps(), "__len__")
    for arguments in {"n": -1}, {"n": 1.5}, {"n": 1, "until": 2}:
        with pytest.raises((TypeError, ValueError), match=r"must|not both"):
            loader.steps(**arguments)


def test_stats_tell_the_share_of_time_spent_waiting(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr("epochless._loader.stats.time.perf_counter", lambda: clock[0])

    def collate(samples):
        clock[0] += 1

    loader = DataLoader(range(5), collate_fn=collate)
    for _ in loader:
        clock[0] += 3
    headline = str(loader.stats()).splitlines()[0]
    assert headline == "5 batches in 20.0 s, 25% of it spent waiting for data (5.0 s); 0 updates, 0 restarts"


def test_close_does_not_disturb_a_stream_without_workers():
    class Once(data.IterableDataset):
        items = iter(range(9))

        def __iter__(self):
            return self.items

    loader = DataLoader(Once(), None)
    first = list(loader.steps(3))
    loader.close()
    assert first + list(loader.steps(3)) == list(range(6))


def test_prefetching_deeper_from_a_warm_cache_does_not_move_any_draw():
    def run(dataset):
        torch.manual_seed(0)
        with DataLoader(dataset, 10, shuffle=True, **with_workers(2)) as loader:
            return [(batch.tolist(), float(torch.rand(()))) for batch in loader.steps(200)]

    assert run(cached(list(range(400)))) == run(list(range(400)))
