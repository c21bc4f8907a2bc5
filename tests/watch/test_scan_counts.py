"""How often the dataset is scanned, and its arrays hashed."""

import collections
import multiprocessing

import numpy as np
import pytest
import torch
from support import Images, column, with_workers
from torch.utils.data import ConcatDataset

from epochless import DataLoader, cached
from epochless._watch import buffers
from epochless._watch.readings import Scan

SIZE = 1_000_000


@pytest.fixture
def counts(monkeypatch):
    """Of this process: the scans that read a dataset of `holder()`, and the bytes of its table that are hashed."""
    found, scans = collections.Counter(), []
    read, hash_one, hash_all = Scan.read, buffers._hash, buffers.hash_all

    def reading(scan, value, *arguments):
        if getattr(value, "nbytes", 0) == SIZE and scan not in scans:
            scans.append(scan)
            found["scans"] += 1
        return read(scan, value, *arguments)

    def hashing(size):
        found["hashes"] += size // SIZE

    monkeypatch.setattr(Scan, "read", reading)
    monkeypatch.setattr(buffers, "_hash", lambda array: hashing(array.nbytes) or hash_one(array))
    monkeypatch.setattr(buffers, "hash_all", lambda blocks: hashing(sum(map(len, blocks))) or hash_all(blocks))
    return found


def holder(table=None):
    dataset = Images(8)
    dataset.table = np.ones(SIZE, np.uint8) if table is None else table
    return dataset


class Backwards:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(range(len(self.dataset))[::-1])


WORKERS = {
    "none": {},
    "new": with_workers(2),
    "persistent": with_workers(2, persistent=True),
    "not forked": with_workers(2, "forkserver"),
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("how", ["for", "steps", "own sampler"])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, cached], ids=["plain", "cached"])
def test_one_scan_for_each_pass(wrap, how, workers, counts):
    dataset = wrap(holder())
    order = {"sampler": Backwards(dataset)} if how == "own sampler" else {"shuffle": True}
    expected = int(wrap is cached or workers != "none")
    with DataLoader(dataset, 2, **order, **WORKERS[workers]) as loader:
        for _ in range(3):
            counts.clear()
            assert len(list(loader.steps(4) if how == "steps" else loader)) == 4
            loader.state_dict()
            assert (counts["scans"], counts["hashes"]) == (expected, expected)


@pytest.mark.parametrize("workers", ["none", "new", "not forked"])
def test_so_under_torchs_loader_and_for_no_other_cache(workers, counts):
    table = np.ones(SIZE, np.uint8)
    other, both = cached(holder()), ConcatDataset([cached(holder(table)), cached(holder(table))])
    loader = torch.utils.data.DataLoader(both, 4, shuffle=True, **WORKERS[workers])
    for _ in range(2):
        counts.clear()
        list(loader)
        assert counts == {"scans": 1, "hashes": 1}
    assert other.stats().misses == 0


def test_an_array_is_hashed_once_however_many_hold_it(counts):
    table = np.ones(SIZE, np.uint8)
    parts = [holder(view) for view in (table, table, table[:], torch.from_numpy(table))]
    parts[0].records = [{"table": table} for _ in range(10_000)]
    dataset = ConcatDataset([*parts, *map(cached, parts)])
    counts.clear()
    list(DataLoader(dataset, 8, **with_workers(1)))
    assert counts == {"scans": 1, "hashes": 1}


def test_a_shared_list_is_walked_once():
    dataset = Images(2)
    dataset.nested = [1]
    for _ in range(100):  # 2**100 ways to the bottom
        dataset.nested = [dataset.nested, dataset.nested]
    with DataLoader(cached(dataset), 2, **with_workers(1, persistent=True)) as loader:
        assert column(loader, 1) == column(loader, 1) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*starts again empty")
def test_an_unrelated_fork_scans_nothing_and_its_child_is_right_all_the_same(counts):
    cache, fork = cached(holder()), multiprocessing.get_context("fork")
    cache[0]
    cache.labels[0] = 5
    counts.clear()
    with fork.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    results = fork.SimpleQueue()
    child = fork.Process(target=lambda: results.put(cache[0][1]))
    child.start()
    assert (results.get(), counts["scans"]) == (5, 0)
    child.join()


class Repeats:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 2 * len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index % len(self.dataset)]


@pytest.mark.parametrize("read", [list, DataLoader, torch.utils.data.DataLoader], ids=["no loader", "ours", "torch"])
def test_len_inside_getitem_scans_nothing(read, counts):
    dataset = Repeats(cached(holder()))
    counts.clear()
    assert len([dataset[index] for index in range(16)] if read is list else list(read(dataset))) == 16
    assert counts["scans"] == (read is not list)
