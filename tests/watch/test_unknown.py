"""Nothing that could not be read, pickled or compared passes as unchanged."""

import hashlib
import multiprocessing
import os
import sqlite3
import threading
import weakref

import numpy as np
import pytest
import torch
from support import Images, Values, column, count_ours, with_workers
from workloads import Memoizing

from epochless import DataLoader, EpochlessWarning, cached

edits_expected = pytest.mark.filterwarnings("ignore:.*starts again empty")


class Salted:
    """A hash object keeps its state in C, and cannot be pickled."""

    def __init__(self):
        self.salt = hashlib.md5()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.salt.hexdigest(), os.getpid()


def test_state_that_cannot_be_read_restarts_the_workers_with_one_warning():
    dataset = Salted()
    with DataLoader(dataset, None, **with_workers(1, persistent=True)) as loader:
        list(loader)
        with pytest.warns(EpochlessWarning, match=r'dataset.salt holds a .*unwatched=\["salt"\]') as caught:
            for _ in range(2):
                dataset.salt.update(b"more")
                assert [value for value, _ in loader] == [dataset.salt.hexdigest()] * 2
    assert count_ours(caught) == 1
    with DataLoader(dataset, None, unwatched=["salt"], **with_workers(1, persistent=True)) as loader:
        assert list(loader) == list(loader)


def in_a_long_list(dataset):
    dataset.records = [{"label": 0} for _ in range(5000)]
    dataset.records[7]["salt"] = hashlib.md5()


UNREADABLE = {
    "state in C": lambda dataset: setattr(dataset, "records", hashlib.md5()),
    "inside a long list": in_a_long_list,
    "a device without data": lambda dataset: setattr(dataset, "records", torch.zeros(2, device="meta")),
    "a weak proxy": lambda dataset: setattr(dataset, "records", weakref.proxy(Images)),
}


@pytest.mark.parametrize("add", UNREADABLE.values(), ids=UNREADABLE)
def test_a_cache_names_it_once(add):
    class Recorded(Images):
        def __getitem__(self, index):
            return self.records is None

    dataset = Recorded(2)
    add(dataset)
    with pytest.warns(EpochlessWarning, match=r'Recorded.records holds .*ignore=\["records"\]') as caught:
        loader = DataLoader(cached(dataset))
        list(loader), list(loader)
    assert count_ours(caught) == 1
    list(DataLoader(cached(dataset, ignore=["records"])))


def test_a_managers_dict_that_loading_only_reads_is_watched():
    with multiprocessing.get_context("fork").Manager() as manager:
        dataset = Images(1)
        dataset.labels = manager.dict({0: 0})
        loader = DataLoader(cached(dataset))
        list(loader)
        dataset.labels[0] = 5
        with pytest.warns(EpochlessWarning, match="labels changed"):
            assert next(iter(loader))[1] == 5


def test_handles_count_by_identity_without_a_warning():
    dataset = Values([1, 2])
    with open(__file__) as dataset.file, DataLoader(cached(dataset), **with_workers(1, persistent=True)) as loader:
        dataset.others = sqlite3.connect(":memory:"), threading.Lock(), (item for item in "ab"), np.add, len
        list(loader), list(loader)
        assert loader.stats().updates == 0


@edits_expected
def test_an_edit_beside_what_cannot_be_read_is_seen():
    dataset = Values([{"label": 0} for _ in range(5000)])
    dataset.data[1]["odd"] = torch.zeros(2).to_mkldnn()
    with DataLoader(dataset, None, sampler=[0], **with_workers(1, persistent=True)) as loader:
        list(loader)
        dataset.data[0]["label"] = 1
        with pytest.warns(EpochlessWarning, match="dataset.data holds a Tensor whose state cannot be read"):
            assert next(iter(loader))[0] == {"label": 1}


DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"]


@edits_expected
@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_on_a_device_counts_by_its_values(device, monkeypatch):
    """No version counter tells of these edits. On the CPU, a tensor that says it is elsewhere stands in."""
    dataset = Images(2)
    with torch.inference_mode():
        dataset.labels = torch.zeros(2, device=device)
    if device == "cpu":
        address = dataset.labels.data_ptr()
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda self: self.data_ptr() != address), raising=False)
        monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone, raising=False)
    cache = cached(dataset, after=lambda sample: float(sample[1]))
    for value in 0, 1, 1, 2:
        with torch.inference_mode():
            dataset.labels.data[0] = value
        assert list(DataLoader(cache, None)) == [value, 0]


@edits_expected
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, cached], ids=["plain", "cached"])
def test_shared_memory_of_which_a_spawned_worker_has_a_copy(wrap, start_method, tmp_path):
    raw, mapped = multiprocessing.RawArray("q", 2), np.memmap(tmp_path / "file", "i8", "w+", shape=2)
    arrays = [np.frombuffer(raw, np.int64), torch.frombuffer(raw, dtype=torch.int64)]
    arrays += [torch.from_numpy(mapped)] * (wrap is not cached)  # to a cache, that is the contents of a file
    with DataLoader(wrap(Values(arrays)), **with_workers(1, start_method, True)) as loader:
        for value in 0, 7:
            raw[0] = mapped[0] = value
            assert column(loader) == [[value, 0]] * len(arrays)


@pytest.mark.filterwarnings("ignore:Editing dataset.scale made the workers drop")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("way", ["alias", "helper", "module", "long list"])
def test_what_a_worker_has_filled_in_any_way_does_not_survive_an_edit(way, method):
    dataset = Memoizing(way)
    with DataLoader(dataset, None, **with_workers(1, method, True)) as loader:
        for dataset.scale in 1, 10:
            assert list(loader) == [dataset.scale * number for number in (1, 2, 3, 4)]


def test_the_warning_of_that_names_both_attributes_once_and_its_remedy_works():
    dataset = Memoizing("dict")
    with DataLoader(dataset, None, **with_workers(2, persistent=True)) as loader:
        message = r'Editing dataset.epoch .* dataset.cache.*unwatched=\["cache"\].*cached.*@memoize'
        with pytest.warns(EpochlessWarning, match=message) as caught:
            for dataset.epoch in range(4):
                list(loader)
    assert count_ours(caught) == 1
    with DataLoader(dataset, None, unwatched=["cache"], **with_workers(2, persistent=True)) as loader:
        for dataset.scale in 1, 10:
            assert list(loader) == [1, 2, 3, 4]


@edits_expected
def test_an_edit_from_another_thread_while_the_main_thread_loads():
    inside, resume = threading.Event(), threading.Event()

    class Waits(Images):
        def __getitem__(self, index):
            if index == 3:
                inside.set()
                resume.wait()
            return self.labels[index]

    def relabel():
        inside.wait()
        dataset.labels = [9] * 4
        resume.set()

    dataset, thread = Waits(4), threading.Thread(target=relabel)
    loader = DataLoader(cached(dataset), None)
    thread.start()
    list(loader)
    thread.join()
    assert list(loader) == [9] * 4


class Lazy:
    def __init__(self):
        self.labels, self.size = None, None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if self.labels is None:
            self.labels, self.size = [1, 2], 1
        return self.labels[index] * self.size


@edits_expected
@pytest.mark.parametrize("edit", [lambda lazy: lazy.labels.__setitem__(0, 3), lambda lazy: setattr(lazy, "size", 3)])
def test_what_was_loaded_lazily_is_watched_from_then_on(edit):
    cache = cached(Lazy())
    assert list(DataLoader(cache, None)) == [1, 2]
    edit(cache.dataset)
    assert next(iter(DataLoader(cache, None))) == 3


def test_lazy_loading_far_from_the_roots_is_no_edit():
    cache = cached(torch.utils.data.ConcatDataset([Lazy() for _ in range(300)]))
    for _ in range(3):
        list(DataLoader(cache, 50))
    assert cache.stats().misses == 600
