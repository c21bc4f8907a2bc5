"""What `cached` returns behaves as the dataset does."""

import contextlib
import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from support import Images, Values, assert_same, column, once_each, with_workers
from torch.utils.data import IterableDataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2
from workloads import Tidy

from epochless import CachedDataset, DataLoader, EpochlessWarning, SharedDict, SharedList, cached

LOADERS = pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])


def crop(size):
    return v2.Compose([v2.CenterCrop(size), v2.PILToTensor()])


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "a").mkdir(parents=True)
    for number in range(4):
        Image.new("RGB", (9, 9), number).save(tmp_path / "photos" / "a" / f"{number}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_shallow_copy_takes_another_transform_and_shares_the_entries(method, photos):
    full = cached(ImageFolder(photos, transform=v2.Compose([v2.RandomCrop(2), v2.PILToTensor()])))
    train, validation = random_split(full, [2, 2])
    validation.dataset = copy.copy(full)
    validation.dataset.transform = v2.Compose([v2.RandomCrop(4), v2.PILToTensor()])
    loader = DataLoader(train + validation + validation.dataset + full, **with_workers(1, method))
    assert [images.shape[-1] for images, _ in loader] == [2] * 2 + [4] * 6 + [2] * 4
    assert (full.stats().misses, full.stats().hits) == (4, 8)


def test_a_shallow_copy_that_is_edited_leaves_the_original_its_entries(log):
    cache = cached(Images(4, log))
    list(cache)
    twin = copy.copy(cache)
    assert twin.labels is cache.labels
    twin.labels = [7]
    with pytest.warns(EpochlessWarning, match="labels changed"):
        assert column(DataLoader(twin), 1) == [7]
    log.clear()
    assert (column(DataLoader(cache), 1), log.events()) == ([0, 1, 2, 3], [])


class Shifted:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][1] + 100

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)


class ShiftedByLambda(Shifted):
    __getattr__ = lambda self, name: getattr(vars(self).get("inner"), name)  # noqa: E731


@LOADERS
@pytest.mark.parametrize("method", [None, "fork", "forkserver"])
@pytest.mark.parametrize("wrapper", [Shifted, ShiftedByLambda])
def test_a_wrapper_that_forwards_attributes_keeps_its_own_getitem(wrapper, method, loader_class, log):
    loader = loader_class(Subset(wrapper(cached(Images(4, log))), range(4)), 4, **with_workers(method and 1, method))
    assert [batch.tolist() for batch in (*loader, *loader)] == [[100, 101, 102, 103]] * 2
    assert (next(iter(loader_class(loader.dataset.dataset, 1))).tolist(), log.counts()) == ([100], once_each(4))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("wrapper", [Shifted, ShiftedByLambda])
@pytest.mark.parametrize("make", [cached, DataLoader, SharedList, lambda items: SharedDict(enumerate(items))])
def test_a_wrapper_that_forwards_attributes_is_copied_with_its_own_state(make, wrapper, duplicate):
    inner = make([1, 2])
    twin = duplicate(wrapper(inner))
    assert (type(twin), list(vars(twin)), type(twin.inner), len(twin)) == (wrapper, ["inner"], type(inner), 2)


class Unpacked(ImageFolder, Tidy):
    pass


def test_no_finalizer_of_the_source_runs_early(photos, log):
    source = Unpacked(photos, transform=crop(2))
    source.log = log
    cache = cached(source)
    assert len(list(DataLoader(cache, 2))) == 2
    gc.collect()
    assert log.events() == []
    del cache, source
    gc.collect()
    assert log.events() == ["finalized"]


def test_nor_that_of_an_object_which_an_edit_replaces_in_a_worker(start_method, log):
    dataset, kept = Values([1]), [Tidy(log), Tidy(log)]
    with DataLoader(dataset, **with_workers(1, start_method, True)) as loader:
        for dataset.scratch in *kept, *kept:
            list(loader)
        assert log.events() == []


def test_assigning_on_the_subset_what_belongs_to_its_dataset_shows_the_right_line(photos):
    train = cached(Subset(ImageFolder(photos, transform=crop(2)), [0, 1]))
    train.transform = crop(4)
    with pytest.warns(EpochlessWarning, match="transform was assigned on a Subset") as caught:
        list(DataLoader(train))
    exec(str(caught[0].message).splitlines()[-1].strip().replace("...", "new"), {"your_cache": train, "new": crop(4)})
    assert train[0][0].shape[-1] == 4
    train.dataset = ImageFolder(photos, transform=crop(3))
    assert [image.shape[-1] for image, _ in train] == [3, 3]


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(4))


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def table(*values):
    return pytest.importorskip("datasets").Dataset.from_dict({"x": values})


SOURCES = {
    "own class": lambda: Holder([1, 2]),
    "subset": lambda: Subset([1, 2, 3], [2, 0]),
    "tensors": lambda: TensorDataset(torch.arange(2)),
    "hugging face": lambda: table(1, 2),
    "cache": lambda: cached(Holder([1, 2])),
    "list": lambda: [1, 2],
    "tuple": lambda: (1, 2),
    "dict": lambda: {0: 1, 1: 2},
    "range": lambda: range(2),
    "array": lambda: np.arange(2),
    "tensor": lambda: torch.arange(2),
}


@LOADERS
@pytest.mark.parametrize("name", SOURCES)
def test_a_cache_is_an_instance_of_its_datasets_class_and_is_still_read_through(name, loader_class, tmp_path):
    source = SOURCES[name]()
    cache = cached(source)
    assert (isinstance(cache, source.__class__), isinstance(cache, CachedDataset), cache.__wrapped__ is source) == (
        True,
    ) * 3
    assert isinstance(pickle.loads(pickle.dumps(cache)), source.__class__)
    expected = list(torch.utils.data.DataLoader(source, 2))
    for dataset in cache, Holder(cache), cached(Holder(cache), directory=tmp_path), cached(Subset(cache, [0, 1])):
        assert_same(list(loader_class(dataset, 2, shuffle=False)), expected)
    assert_same(list(loader_class(Holder(cache), 2, **with_workers(1, "fork"))), expected)
    assert cache.stats().hits >= 8


def test_so_is_a_stream_with_a_length_only_if_it_has_one():
    sized = type("Sized", (Counting,), {"__len__": lambda self: 4})
    assert (isinstance(cached(Counting()), Counting), hasattr(cached(Counting()), "__len__")) == (True, False)
    assert len(DataLoader(cached(sized()), 2)) == 2


@pytest.mark.parametrize("method", [None, "forkserver"])
def test_torchvisions_wrapper_takes_it_for_the_dataset(photos, method):
    cache = cached(ImageFolder(photos, transform=crop(2)))
    ours, theirs = map(wrap_dataset_for_transforms_v2, (cache, ImageFolder(photos, transform=crop(2))))
    assert isinstance(ours, ImageFolder)
    assert not isinstance(ours, CachedDataset)
    for _ in range(2):
        assert_same(
            list(DataLoader(ours, 2, **with_workers(method and 1, method))),
            list(torch.utils.data.DataLoader(theirs, 2)),
        )
    assert cache.stats().hits == 4


class People:
    def __init__(self):
        self.dataset, self.after, self.stats, self.is_closed = [1, 2], None, {"mean": 3}, False

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]

    def close(self):
        self.is_closed = True

    def train(self):
        return self


def test_the_datasets_own_names_win():
    cache = cached(source := People(), after=abs)
    cache.dataset, cache.after = [-5], "lunch"
    assert (list(cache), cache.dataset, source.after, cache.stats) == ([5], [-5], "lunch", {"mean": 3})
    assert CachedDataset.stats(cache).misses >= 1
    cache.close()
    assert (source.is_closed, CachedDataset.stats(cache).entries) == (True, 1)


def test_but_not_those_of_a_cache_inside_it():
    outer = cached(source := Shifted(inner := cached(Images(2))))
    outer.close()
    assert (outer.dataset, inner[0][1], inner.stats().entries) == (source, 0, 1)


def test_a_method_that_returns_a_dataset_keeps_the_cache_and_one_that_is_passed_on_is_the_datasets():
    cache = cached(source := People())
    kept, passed_on = (lambda: (cache.train(*()), str(cache.train), [cache.train]))()[::2]
    assert (kept is cache, passed_on) == (True, [source.train])

    rows = cached(table(1, 2, 3))
    list(rows)
    train = (lambda: rows.select([2, 0]).with_transform(transform=lambda batch: {"x": [-x for x in batch["x"]]}))()
    for _ in range(2):
        assert [row["x"].item() for row in DataLoader(train)] == [-3, -1]
    assert (train.stats().hits, rows.stats().hits, rows.stats().entries) == (2, 2, 5)
    rows.invalidate(0)
    assert train.stats().entries == 0
    del train
    gc.collect()
    assert rows.stats().hits == 2


def test_with_after_a_hugging_face_dataset_is_not_offered_for_reading_by_columns():
    assert not isinstance(cached(table(1), after=dict), type(table(1)))


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.filterwarnings("ignore:.*starts again empty")
def test_what_an_edited_copy_has_loaded_does_not_reach_the_original(is_kept):
    cache = cached(Holder(list(range(200))))
    twin = copy.deepcopy(cache)
    twin.inner[150] = -1
    assert twin[150] == -1
    twin = twin if is_kept else None
    gc.collect()
    assert torch.cat(list(DataLoader(cache, 50))).tolist() == list(range(200))


def test_special_methods_are_the_datasets():
    class Special(Holder, contextlib.AbstractContextManager):
        def __iter__(self):
            return iter(self.inner[:1])

        def __contains__(self, item):
            return item == "it"

        def __setitem__(self, index, value):
            self.inner = [value, value]

        def __exit__(self, *error):
            self.is_closed = True

    with cached(Special([1, 2])) as cache:
        cache[0] = 5
    assert (list(cache), "it" in cache, cache.is_closed, isinstance(cache, CachedDataset)) == ([5], True, True, True)
