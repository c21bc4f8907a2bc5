"""What `stats()` measures and advises. Sleeping and spinning here stand for work; no test waits by them.

Each is long enough to outweigh the stalls of a busy machine.
"""

import functools
import json
import re
import time

import pytest
import torch
from torch.utils import data

from epochless import DataLoader, cached
from epochless._loader.speed import advice
from epochless._loader.speed.account import Account


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Costly(data.Dataset):
    def __init__(self, length, latency=0.0, transform=None, slow=None):
        self.length, self.latency, self.transform, self.slow = length, latency, transform, slow or {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.slow.get(index, self.latency))
        image = torch.full((4,), float(index))
        if self.transform:
            image = self.transform(image)
        return image


def slow_noise(seconds, image):
    spin(seconds)
    return image + torch.rand(())


def slow_collate(seconds, samples):
    time.sleep(seconds)
    return samples


def after(epochs, dataset, step=0.0, **options):
    with DataLoader(dataset, **{"batch_size": 4} | options) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step)
        return loader.stats()


def test_slow_storage_is_told_to_use_threads_which_helps():
    before = after(1, Costly(96, latency=0.05), num_workers=2, batch_size=8)
    assert "mostly waits for storage" in before.advice and "cached(dataset, threads=32)" in before.advice
    assert before.loading_seconds >= 96 * 0.05
    advised = after(1, cached(Costly(96, latency=0.05), threads=32), num_workers=2, batch_size=8)
    assert advised.loading_seconds < before.loading_seconds / 2


def test_a_slow_transform_is_told_to_use_workers_which_helps(monkeypatch):
    monkeypatch.setattr(advice, "usable_cores", lambda: 2)

    dataset = cached(Costly(32, transform=functools.partial(slow_noise, 0.02)))
    before = after(2, dataset, step=0.15).latest
    assert before.transform_seconds >= 32 * 0.02 > 2 * before.loading_seconds
    text = after(1, dataset, step=0.15).advice
    assert text.startswith("Transforms are")
    workers = int(re.search(r"num_workers=(\d+)", text)[1])
    advised = after(2, dataset, step=0.15, num_workers=workers, persistent_workers=True).latest
    assert advised.wait_seconds < before.wait_seconds


@pytest.mark.parametrize("workers", [0, 2])
def test_one_slow_sample_is_named_and_leaving_it_out_helps(workers):
    dataset = data.Subset(Costly(80, slow={50: 2}), range(10, 80))
    before = after(1, dataset, num_workers=workers)
    assert before.advice.startswith("Sample 40 takes ")
    assert before.slowest[0][0] == 40 and before.slowest[0][1] >= 2 and "Slowest samples: 40 (" in str(before)
    advised = after(1, data.Subset(dataset, [index for index in range(70) if index != 40]), num_workers=workers)
    assert advised.wait_seconds < before.wait_seconds


def test_a_loop_that_does_not_wait_is_sent_to_its_training_step():
    stats = after(1, Costly(12), step=1)
    assert stats.advice.startswith("The loop hardly waits") and stats.seconds >= 3


def test_workers_that_start_slowly_are_told_to_persist():
    stats = after(1, Costly(8), num_workers=1, worker_init_fn=lambda worker: time.sleep(1))
    assert "persistent_workers=True" in stats.advice


def test_collating_is_a_stage_of_its_own():
    stats = after(1, Costly(16), collate_fn=functools.partial(slow_collate, 0.15))
    assert stats.collate_seconds >= 0.6 and stats.advice.startswith("Collating is")


def test_the_advice_asks_for_no_more_computing_workers_than_cores():
    epoch = Account(100, seconds=10, waited=9, transforms=40, examined=40, computing=40)
    assert "num_workers=8" in advice.advise(epoch, advice.Setup(workers=4, cores=8))
    assert "cores are all in use" in advice.advise(epoch, advice.Setup(workers=4, cores=4))


@pytest.mark.parametrize(
    ("epoch", "setup", "expected"),
    [
        ({"loading": 0.05}, {"workers": 2}, "larger batches, or num_workers=0"),
        ({"loading": 5, "asleep": 5}, {"in_memory": True}, "use larger batches."),
        ({"loading": 0.5}, {}, "for your sampler"),
        ({"loading": 8, "cache": 1, "asleep": 8}, {}, "around the whole dataset"),
        ({"loading": 8, "cache": 1, "computing": 9}, {"is_by_file": True}, "saves only decoding"),
        ({"transforms": 9, "computing": 9}, {"is_automatic": True}, '"auto" adds workers'),
    ],
)
def test_advice_that_could_not_help_is_not_given(epoch, setup, expected):
    waited = 0.1 if epoch.get("loading") == 0.05 else 9
    account = Account(100, seconds=waited * 1.1, waited=waited, **epoch)
    assert expected in advice.advise(account, advice.Setup(**{"workers": 0, "cores": 8} | setup))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_latest_epoch_stands_beside_the_total_without_the_time_between_epochs(workers):
    loader, inside = DataLoader(cached(Costly(8, latency=0.02)), batch_size=2, num_workers=workers), 0.0
    for _ in range(2):
        started = time.perf_counter()
        list(loader)
        inside += time.perf_counter() - started
        time.sleep(0.3)
    stats = loader.stats()
    assert (stats.batches, stats.latest.batches, stats.epoch) == (8, 4, 1)
    assert stats.wait_seconds <= stats.seconds <= inside
    assert stats.loading_seconds - stats.latest.loading_seconds >= 8 * 0.02
    assert stats.latest.cache_seconds > 0 and (stats.transport_seconds > 0) == bool(workers)
    assert re.search(r"epoch 1 +total", str(stats))
    assert all(f"  {row}" in str(stats) for row in ("loading", "cache", "transforms", "collating", "transport"))


def test_a_loader_that_has_not_run_prints_one_line():
    assert str(DataLoader(Costly(4)).stats()).startswith("0 batches in 0.0 s")


@pytest.mark.parametrize("workers", [0, 1])
def test_the_profiler_shows_a_range_for_each_batch(workers, tmp_path):
    def ranges(make):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            list(make(Costly(8), batch_size=2, num_workers=workers))
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
        return sum(bool(re.fullmatch(r"enumerate\(DataLoader\)#\w+\.__next__", name)) for name in names)

    assert ranges(DataLoader) == ranges(data.DataLoader) == 5
