"""An edit to the source is never answered from an old entry, and nothing else costs the cache."""

import copy
import multiprocessing
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from support import Images, column, once_each, with_workers
from torch.utils.data import ConcatDataset, Subset

from epochless import DataLoader, EpochlessWarning, SharedDict, cached

LOADERS = pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])
edits_expected = pytest.mark.filterwarnings("ignore:.*changed, so its cache")


@edits_expected
@LOADERS
@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (2, "forkserver")])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_edits_between_passes(kind, workers, method, loader_class):
    source = Images(10)
    source.labels = kind(range(10))
    persistent = loader_class is DataLoader
    loader = loader_class(cached(source), 5, **with_workers(workers, method, persistent))
    assert column(loader, 1) == list(range(10))
    source.labels[3] = 99
    assert column(loader, 1) == [0, 1, 2, 99, *range(4, 10)]
    loader.dataset.labels = kind([5] * 12)
    assert column(loader, 1) == [5] * 12 == list(source.labels)


def test_rebinding_is_seen_at_the_next_read_with_one_warning():
    source = Images(4)
    cache = cached(source)
    assert cache[1][1] == 1
    with pytest.warns(EpochlessWarning, match=r"Images\.labels changed.*after=.*@memoize") as caught:
        for label in 7, 8:
            source.labels = [label] * 4
            assert cache[1][1] == label
    assert len(caught) == 1
    cache.dataset = Images(2)
    assert (len(cache), cache[1][1]) == (2, 1)


def test_an_equal_value_is_no_edit(log):
    source = Images(4, log)
    cache = cached(source)
    cache[0]
    source.labels, source.log = list(range(4)), copy.copy(log)
    cache[0]
    assert log.counts() == {"0": 1}


@edits_expected
def test_stale_workers_cannot_poison_the_new_entries():
    source = Images(8)
    cache = cached(source)
    stale = torch.utils.data.DataLoader(cache, 2, **with_workers(2, persistent=True))
    list(stale)
    source.labels = [-1] * 8
    assert cache[0][1] == -1
    assert column(stale, 1) == list(range(8))  # as torch's persistent workers always do
    assert [cache[index][1] for index in range(8)] == [-1] * 8


@edits_expected
def test_an_edit_that_workers_are_not_told_of_cannot_poison_it_either():
    source = Images(8)
    cache = cached(source)
    with DataLoader(cache, 2, unwatched="labels", **with_workers(2, persistent=True)) as loader:
        list(loader)
        source.labels = [-1] * 8
        list(loader)
    assert [cache[index][1] for index in range(8)] == [-1] * 8


@edits_expected
def test_a_change_to_the_loading_code_is_an_edit(monkeypatch):
    cache = cached(Images(4))
    with DataLoader(cache, 2, **with_workers(1, persistent=True)) as loader:
        list(loader)
        monkeypatch.setattr(Images, "__getitem__", lambda self, index: (0, -index))
        assert column(loader, 1) == [0, -1, -2, -3]


@pytest.mark.parametrize("workers", [0, 2])
def test_relabelling_through_after_keeps_every_hit(workers, log):
    labels = [0] * 10
    cache = cached(Images(10, log), after=lambda sample, index: (sample[0], labels[index]), with_index=True)
    with DataLoader(cache, 5, **with_workers(workers, persistent=True)) as loader:
        for epoch in range(4):
            labels[:] = [epoch] * 10
            assert column(loader, 1) == labels
        cache.after = lambda sample, index: (0, -index)
        assert column(loader, 1) == [-index for index in range(10)]
    assert log.counts() == once_each(10)
    assert cache.stats().hits == 40


class Busy(Images):
    """Keeps counters, a generator and a lazily opened file."""

    def __init__(self, length, log):
        super().__init__(length, log)
        self.loads, self.handle, self.note, self.rng = 0, None, "", random.Random(0)
        self.shared = multiprocessing.get_context("fork").Array("i", length)
        self.table = SharedDict()

    def __getitem__(self, index):
        self.loads += 1
        self.shared[index] += 1
        self.table[index] = 1
        self.handle = self.handle or open(__file__)  # noqa: SIM115
        return super().__getitem__(index)


@LOADERS
@pytest.mark.parametrize("workers", [0, 2])
def test_bookkeeping_is_no_part_of_the_identity(workers, loader_class, log):
    source = Busy(10, log)
    cache = cached(source, ignore="note")
    loader = loader_class(cache, 2, **with_workers(workers))
    for epoch in range(3):
        list(loader)
        source.note, source.loads = f"pass {epoch}", 0
        source.rng.seed(epoch)
    assert log.counts() == once_each(10)
    source[0]
    list(loader)
    assert (cache.stats().misses, sum(source.shared)) == (10, 11 + cache.stats().checks)


@edits_expected
def test_data_that_the_source_loaded_lazily_can_still_be_edited():
    class Lazy:
        labels = None

        def __getitem__(self, index):
            self.labels = self.labels or [1, 2]
            return self.labels[index]

    source = Lazy()
    cache = cached(source)
    assert (cache[0], cache[0], cache.stats().hits) == (1, 1, 1)
    source.labels = [5, 6]
    assert cache[0] == 5


@edits_expected
@pytest.mark.parametrize(
    "share", [lambda labels: torch.tensor(labels).share_memory_(), lambda labels: SharedDict(enumerate(labels))]
)
def test_labels_in_shared_memory_are_watched(share):
    source = Images(6)
    source.labels = share(range(6))
    loader = DataLoader(cached(source), 3, **with_workers(2, persistent=True))
    assert column(loader, 1) == list(range(6))
    source.labels[2] = 50
    assert column(loader, 1) == [0, 1, 50, 3, 4, 5]


@LOADERS
@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_that_changes_every_pass_stops_filling(workers, loader_class):
    source = Images(10)
    cache = cached(source)
    loader, entries = loader_class(cache, 5, **with_workers(workers)), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EpochlessWarning)
        for label in 0, 1, 2, 3, 3, 3:
            source.labels = [label] * 10
            assert column(loader, 1) == source.labels
            entries.append(cache.stats().entries)
    assert entries == [10, 10, 0, 0, 10, 10]
    assert sum(warning.category is EpochlessWarning for warning in caught) == 1


@edits_expected
def test_a_deep_copy_shares_until_it_is_edited(log):
    cache = cached(Images(4, log))
    cache[0]
    twin = copy.deepcopy(cache)
    assert (twin[0][1], log.counts()) == (0, {"0": 1})
    twin.labels[0] = 9
    assert (len(twin), twin[0][1], cache[0][1], cache.stats().entries) == (4, 9, 0, 1)


def edit_and_read(cache, results):
    warnings.simplefilter("ignore")
    before = cache[0][1]
    cache.labels = [7] * 4
    results.put((before, cache[0][1]))


def test_another_process_owns_its_copy(start_method, log):
    context = multiprocessing.get_context(start_method)
    cache, results = cached(Images(4, log)), context.Queue()
    cache[0]
    process = context.Process(target=edit_and_read, args=(cache, results))
    process.start()
    assert results.get() == (0, 7)
    process.join()
    assert (cache[0][1], log.counts()) == (0, {"0": 2})


def test_invalidate_reaches_persistent_workers(log):
    cache = cached(Images(10, log))
    loader = torch.utils.data.DataLoader(cache, 5, **with_workers(2, persistent=True))
    list(loader)
    for indices, expected in (
        (3, [3]),
        ([np.int64(1), -1], [1, 9]),
        (torch.arange(10) > 7, [8, 9]),
        (slice(0, 2), [0, 1]),
        (np.where(np.arange(10) == 4), [4]),
        ((torch.arange(10) < 2).nonzero(), [0, 1]),
        ([False, False, True], [2]),
        (None, range(10)),
    ):
        log.clear()
        cache.invalidate(indices)
        assert cache.stats().entries == 10 - len(expected)
        assert column(loader, 1) == list(range(10))
        assert sorted(map(int, log.events())) == list(expected)


@edits_expected
@pytest.mark.parametrize("nest", [lambda cache: Subset(cache, range(4)), lambda cache: ConcatDataset([cache])])
def test_torchs_loader_without_workers_sees_in_place_edits_through_wrappers(nest):
    cache = cached(Images(4))
    loader = torch.utils.data.DataLoader(nest(cache), 2)
    list(loader)
    cache.labels[1] = 9
    assert column(loader, 1) == [0, 9, 2, 3]


class Framed(Images):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.frame["label"][index], self.frame["name"][index]


@edits_expected
def test_a_data_frame_counts_by_its_contents(log):
    source = Framed(3, log)
    source.frame = pytest.importorskip("pandas").DataFrame({"label": [0, 1, 2], "name": ["a", "b", "c"]})
    with DataLoader(cached(source), 3, **with_workers(1, persistent=True)) as loader:
        assert column(loader, 1) == column(loader, 1) == [0, 1, 2]
        assert (log.counts(), loader.stats().updates) == (once_each(3), 0)
        source.frame.loc[1, "label"] = 7
        assert column(loader, 1) == [0, 7, 2]
        source.frame.loc[1, "name"] = "edited"
        assert next(iter(loader))[2] == ("a", "edited", "c")


@edits_expected
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_writes_to_a_copy_on_write_mapping_are_edits(library, tmp_path):
    source = Images(4)
    np.save(tmp_path / "numpy.npy", np.arange(4)), torch.save(torch.arange(4), tmp_path / "torch.pt")
    source.labels = (
        np.load(tmp_path / "numpy.npy", "c") if library == "numpy" else torch.load(tmp_path / "torch.pt", mmap=True)
    )
    with DataLoader(cached(source), 2, **with_workers(1, persistent=True)) as loader:
        for label in 0, 8, 9:
            if label:
                source.labels[0] = label
            assert column(loader, 1) == [label, 1, 2, 3]


class Waiting(Images):
    """Its load of sample 0 lasts until the test has done something."""

    scale = 1

    def set_scale(self, scale):
        self.scale = scale

    def __getitem__(self, index):
        sample = {"image": None}
        sample["label"] = self.labels[index] * self.scale
        if index == 0 and not self.resume.is_set():
            self.inside.set()
            self.resume.wait()
        return sample["label"]


@edits_expected
@pytest.mark.filterwarnings("ignore:.*its loads change")  # which holds only until the next scan
@pytest.mark.parametrize("edit", [lambda source, n: source.set_scale(n), lambda source, n: source.labels[1].fill_(n)])
def test_an_edit_during_a_load_is_not_taken_for_the_sources_own(edit):
    source = Waiting(2)
    source.labels, source.inside, source.resume = torch.arange(2).share_memory_(), threading.Event(), threading.Event()
    cache = cached(source)
    reader = threading.Thread(target=cache.__getitem__, args=(0,))
    reader.start()
    source.inside.wait()
    edit(source, 10)
    source.resume.set()
    reader.join()
    assert list(DataLoader(cache))[1] == 10
    edit(source, 100)
    assert list(DataLoader(cache))[1] == 100


@edits_expected
@pytest.mark.parametrize(
    "step", ["source_tracker.SourceTracker._bind", "owner.CacheOwner.open", "owner.CacheOwner._leave"]
)
def test_an_interrupted_look_does_not_lose_its_edit(step, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = cached(Images(2))
    cache[0]
    cache.labels[0] = 5
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(f"epochless._cache.{step}", interrupt)
        list(DataLoader(cache))
    assert cache[0][1] == 5


def test_len_looks_at_a_small_source_however_slow_the_last_look_was():
    cache = cached(Images(100))
    cache._epochless_.owner.source.snapshot.seconds = 3600
    assert cache[3][1] == 3
    cache.labels[3] = 99
    with pytest.warns(EpochlessWarning, match="labels changed"):
        assert [cache[index][1] for index in range(len(cache))][3] == 99


@pytest.mark.parametrize("workers", [0, 1])
def test_our_loader_does_not_look_each_time_that_it_measures_the_dataset(workers, monkeypatch):
    cache, looks = cached(Images(8)), []
    with DataLoader(cache, 4, shuffle=True, **with_workers(workers, persistent=True)) as loader:
        list(loader)
        look = cache._epochless_.owner.advance
        monkeypatch.setattr(cache._epochless_.owner, "advance", lambda *arguments: looks.append(1) or look(*arguments))
        assert sum(1 for _ in loader) == 2
    assert len(looks) == 1


class Positives:
    """Never calls len(), which would look for edits too."""

    def __init__(self, dataset, eager):
        self.dataset, self.eager = dataset, eager

    def __iter__(self):
        chosen = (index for index in range(8) if self.dataset[index][1] >= 4)
        return iter(list(chosen)) if self.eager else chosen


@pytest.mark.filterwarnings("ignore:.*changed, so its cache")
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("own_cache", [False, True])
@pytest.mark.parametrize("options", [with_workers(0), with_workers(1), with_workers(1, persistent=True)])
def test_a_sampler_chooses_by_the_edited_samples(options, own_cache, eager):
    source = Images(8)
    cache = cached(source)
    with DataLoader(source if own_cache else cache, 4, sampler=Positives(cache, eager), **options) as loader:
        assert column(loader, 1) == [4, 5, 6, 7]
        source.labels.reverse()
        assert column(loader, 1) == [7, 6, 5, 4]


@pytest.mark.filterwarnings("ignore:.*changed, so its cache")
def test_len_looks_at_a_cache_that_the_loader_cannot_reach():
    class Indirect:
        def __len__(self):
            return len(cache)

        def __getitem__(self, index):
            return cache[index]

    cache = cached(Images(4))
    loader = DataLoader(Indirect(), 4)
    list(loader)
    cache.labels.reverse()
    assert column(loader, 1) == [3, 2, 1, 0]
