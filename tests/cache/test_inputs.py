"""The cache takes what people pass, and says what is wrong with the rest."""

import pickle

import numpy as np
import pytest
import torch
from support import Images, column, once_each, run_python, with_workers

from epochless import DataLoader, EpochlessWarning, SharedDict, cached, memoize
from epochless._store.shm.budget import memory_limits
from epochless._system.sizes import parse_size


def test_spellings_of_an_index_share_an_entry(log):
    cache = cached(Images(5, log))
    for index in -1, 4, np.int64(4), np.uint8(4), torch.tensor(4), np.array(-1):
        assert cache[index][1] == 4
    assert [label for _, label in cache.__getitems__(torch.tensor([4, -1] * 8))] == [4] * 16
    assert (log.counts(), cache.stats().entries) == ({"4": 1}, 1)


def test_other_keys():
    cache = cached({"a": 1, ("b", 2): 2, -1: 3, 3: 4, 10**30: 5})
    for _ in range(2):
        assert [cache[key] for key in ("a", ("b", np.int64(2)), -1, 3, 10**30)] == [1, 2, 3, 4, 5]
    assert cache.__getitems__([10**30] * 9) == [5] * 9
    assert cache.stats().misses == 5
    cache.invalidate(("b", 2))
    assert cache.stats().entries == 4
    with pytest.raises(KeyError, match="missing"):
        cache["missing"]


@pytest.mark.parametrize("index", [5, -6, 2**63])
def test_out_of_range_raises_as_the_source_does(index):
    cache = cached(Images(5))
    with pytest.raises(IndexError):
        cache[index]
    assert len(list(cache)) == 5


def test_a_slice_goes_to_the_source():
    cache = cached([1, 2, 3])
    with pytest.warns(EpochlessWarning, match="slice"):
        assert cache[1:] == [2, 3]


class Batched(Images):
    def __getitems__(self, indices):
        self.log.add(f"batch {indices}")
        return [(0, index) for index in indices]


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
def test_getitems_loads_only_the_misses(loader_class, log):
    cache = cached(Batched(4, log))
    cache.__getitems__([1])
    assert column(loader_class(cache, 4), 1) == column(loader_class(cache, 4), 1) == [0, 1, 2, 3]
    assert log.events() == ["batch [1]", "batch [0, 2, 3]"]


def test_getitems_that_collates_is_refused():
    class Collating(Images):
        def __getitems__(self, indices):
            return torch.zeros(len(indices)), torch.tensor(indices)

    with pytest.raises(TypeError, match="one sample for each index"):
        list(DataLoader(cached(Collating(2)), 2))


def test_a_failed_load_is_not_cached_and_its_neighbours_are(log):
    class Failing(Images):
        def __getitem__(self, index):
            if index == 2 and "failed" not in self.log.events():
                self.log.add("failed")
                raise OSError("try again")
            return super().__getitem__(index)

    cache = cached(Failing(4, log))
    with pytest.raises(OSError, match="try again"):
        cache.__getitems__(range(4))
    assert [label for _, label in cache.__getitems__(range(4))] == [0, 1, 2, 3]
    assert log.counts() == {**once_each(4), "failed": 1}


@pytest.mark.parametrize(("source", "message"), [(len, "memoize"), (Images, "dataset object")])
def test_what_is_no_map_style_dataset_is_refused(source, message):
    with pytest.raises(TypeError, match=message):
        cached(source)


def test_attributes_are_the_sources():
    source = Images(3)
    cache = cached(source)
    cache.extra = 1
    assert (cache.labels, source.extra, cache.dataset) == ([0, 1, 2], 1, source)
    assert "labels" in dir(cache)
    del cache.extra
    assert not hasattr(source, "extra")
    with pytest.raises(TypeError, match="after="):
        cache.after = [abs]


def test_a_pickle_outlives_its_store():
    cache = cached(Images(3))
    cache[0]
    saved = pickle.dumps(cache)
    assert pickle.loads(saved).stats().entries == 1
    cache.close()
    del cache
    assert pickle.loads(saved)[2][1] == 2


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8e9),
        ("8 GiB", 8 * 2**30),
        ("8g", 8e9),
        ("1.5gb", 1.5e9),
        (" 512 Mi", 2**29),
        ("25%", 25),
        (2e9, 2e9),
        (np.int64(7), 7),
        ("1_000", 1000),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "memory", lambda: 100) == size


@pytest.mark.parametrize("size", ["lots", -1, "150%", "", "8 GBs!", 0.5, True, float("nan"), "1,5gb", [8]])
@pytest.mark.parametrize("make", [lambda **size: cached([1], **size), memoize, SharedDict])
def test_a_senseless_size_shows_valid_forms(make, size):
    with pytest.raises(ValueError, match=r'"8GB", "8 GiB".*"25%"'):
        make(memory=size)


def test_a_percentage_is_of_the_memory():
    assert cached([1], memory="25%")._epochless_.options.storage.budget.limit == round(
        min(m.total for m in memory_limits()) / 4
    )


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_warm_fills_in_parallel_with_a_bar(workers, log, capsys):
    cache = cached(Images(50, log), after=lambda sample: 1 / 0)
    before = torch.get_rng_state()
    stats = cache.warm(workers)
    assert (log.counts(), stats.entries, stats.misses) == (once_each(50), 50, 50)
    assert "50/50" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), before)
    assert str(stats).startswith("0 hits and 50 misses (0.0% hit rate); 50 entries in ")
    cache.warm(progress=False)
    assert capsys.readouterr().err == ""


def test_a_subset_of_a_cache(log):
    cache = cached(Images(30, log))
    loader = DataLoader(torch.utils.data.Subset(cache, range(29, 9, -1)), 10, **with_workers(1))
    assert column(loader, 1) == column(loader, 1) == list(range(29, 9, -1))
    assert len(log.events()) == 20


def test_on_windows_the_import_points_to_wsl():
    code = (
        "import sys\nsys.platform = 'win32'\ntry:\n    import epochless\nexcept ImportError as error:\n    print(error)"
    )
    assert "WSL" in run_python("-c", code).stdout


def test_optional_libraries_are_not_imported():
    code = "import sys, epochless\nprint({'PIL', 'torchvision', 'valkey', 'accelerate'} & set(sys.modules))"
    assert run_python("-c", code).stdout.strip() == "set()"
