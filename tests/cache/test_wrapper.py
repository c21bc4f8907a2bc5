"""What `cached` returns behaves as the dataset does."""

import copy
import gc
import pickle

import pytest
import torch
from PIL import Image
from support import Images, Values, column, once_each, with_workers
from torch.utils.data import Subset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from workloads import Tidy

from epochless import DataLoader, EpochlessWarning, SharedDict, SharedList, cached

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
    train.dataset.transform = crop(4)
    with pytest.warns(EpochlessWarning, match="transform was assigned on a Subset") as caught:
        list(DataLoader(train))
    exec(str(caught[0].message).splitlines()[-1].strip().replace("...", "new"), {"your_cache": train, "new": crop(4)})
    assert train[0][0].shape[-1] == 4
    with pytest.warns(EpochlessWarning, match=r"replaces the Subset itself[\s\S]*\.dataset\.dataset = "):
        train.dataset = ImageFolder(photos)
