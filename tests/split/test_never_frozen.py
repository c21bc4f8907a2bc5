"""Rare or hidden draws are never frozen, and a dataset that cannot be split is served uncached."""

import io
import random
import re
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import styles
import torch
from PIL import Image
from styles import COUNT
from support import assert_same, count_ours, with_workers
from torchvision import transforms

from epochless import DataLoader, EpochlessWarning, cached


class Arrays:
    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return 50

    def __getitem__(self, index):
        image = torch.arange(6.0).reshape(1, 2, 3) + index
        return self.transform(image)


class Clips(Arrays):
    def __getitem__(self, index):
        wave = torch.arange(1000.0 if index % 25 == 24 else 4.0)
        if len(wave) > 4:
            start = random.randrange(len(wave) - 4)
            return wave[start : start + 4]
        return wave


class Hidden(Arrays):
    """No reading of its code shows the draw."""

    def __getitem__(self, index):
        return index + (getattr(np.random, "uni" + "form")() if index % 25 == 24 else 0.0)


class Disguised(Arrays):
    def __getitem__(self, index):
        return index + (eval("random.random()") if index % 25 == 24 else 0.0)


RARE = {
    "a flip": lambda: Arrays(transforms.RandomHorizontalFlip()),
    "p=0.01": lambda: Arrays(transforms.RandomHorizontalFlip(0.01)),
    "one clip in 25": Clips,
    "by name": Hidden,
    "through eval": Disguised,
}


def passes(dataset, seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    loader = torch.utils.data.DataLoader(dataset, 10, shuffle=True)
    return [*loader, *loader]


@pytest.mark.filterwarnings("ignore:.* draws random numbers")
@pytest.mark.parametrize("make", RARE.values(), ids=RARE)
def test_a_hundred_seeds_give_the_plain_datasets_batches(make):
    for seed in range(100):
        cache = cached(make())
        assert_same(passes(cache, seed), passes(make(), seed))
        assert cache.stats().hits >= 48


class Partner(styles.Paths):
    def __getitem__(self, index):
        other = random.randrange(len(self))
        return np.array(Image.open(self.paths[other]))


class OwnGenerator(Arrays):
    def __getitem__(self, index):
        return np.random.default_rng().random()


def test_no_split_gives_one_warning_with_the_line_and_a_remedy_that_works(root, without_calls):
    cache = cached(Partner(root, None))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(passes(cache, 0), passes(cache.dataset, 0))
    assert count_ours(caught) == 1 and cache.stats().entries == 0
    message, line = str(caught[0].message), Partner.__getitem__.__code__.co_firstlineno + 1
    assert f"test_never_frozen.py:{line} (other = random.randrange(len(self)))" in message
    assert message.index("@memoize") < message.index("after=")
    remedy, names = textwrap.dedent(re.search(r"\n\n(    from .*\.\.\.)\n\n", message, re.DOTALL)[1]), dict(globals())
    exec(remedy.replace("...", "return np.array(Image.open(path))"), names)
    for path in cache.paths * 2:
        assert_same(names["read"](path), np.array(Image.open(path)))
    assert names["read"].cache_info().hits == COUNT


def test_a_generator_that_is_made_for_each_sample_is_not_frozen():
    cache = cached(OwnGenerator())
    with pytest.warns(EpochlessWarning, match="draws random numbers"):
        assert cache[0] != cache[0]


def test_a_sample_that_seeds_its_own_draws_is_cached():
    class Synthetic(Arrays):
        def __getitem__(self, index):
            return torch.randn(3, generator=torch.Generator().manual_seed(index)), np.random.default_rng(index).random()

    cache = cached(Synthetic())
    assert_same(passes(cache, 0), passes(Synthetic(), 0))
    assert cache.stats().hits == 50


def test_a_load_during_the_main_threads_draw_is_not_blamed_but_waits_for_another_try():
    class Waits(Arrays):
        def __getitem__(self, index):
            loading.set(), drawn.wait()
            return index

    loading, drawn = threading.Event(), threading.Event()
    cache = cached(Waits(), ignore=["loading", "drawn"])
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(cache.__getitem__, 3)
        loading.wait(), torch.rand(()), drawn.set()
        assert (read.result(), cache.stats().entries) == (3, 0)
    assert (cache[3], cache.stats().entries) == (3, 1)


def test_a_hugging_face_row_does_not_depend_on_the_rows_loaded_with_it():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"v": [1, None, 2**24 + 1, 4]}).with_format("torch")
    cache = cached(rows)
    with pytest.warns(EpochlessWarning, match="depends on its batch"):
        assert_same(next(iter(DataLoader(cache, 3, collate_fn=list))), rows.__getitems__([0, 1, 2]))
    assert_same([cache[0], cache[2]], [rows[0], rows[2]])


class OpensOnFirstUse:
    """Both sides of the cut use the handle."""

    def __init__(self, path, opener):
        self.path, self.opener, self.handle = str(path), opener, None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = self.opener(self.path)
        value = self.read(index) * 2
        value = value + random.random()
        return value, self.label(index)

    def read(self, index):
        return int(self.handle["x"][index])

    def label(self, index):
        return int(self.handle["x"][11 - index])


class ReadsOn(OpensOnFirstUse):
    def read(self, index):
        self.handle.seek(index)
        return self.handle.read(1)[0]

    def label(self, index):
        return self.handle.read(1)


@pytest.mark.filterwarnings("ignore:.*served uncached")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cls", [OpensOnFirstUse, ReadsOn])
def test_a_handle_that_is_opened_on_first_use_for_both_sides_of_the_cut(cls, workers, tmp_path):
    with pytest.importorskip("h5py").File(path := tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(12)
    opener = io.FileIO if cls is ReadsOn else type(file)

    def epochs(dataset):
        torch.manual_seed(0), random.seed(0)
        loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, collate_fn=list, **with_workers(workers))
        return [list(loader) for _ in range(4)]

    cache = cached(cls(path, opener))
    assert (epochs(cache), cache.stats().hits) == (epochs(cls(path, opener)), 0 if cls is ReadsOn else 36)


@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
def test_a_video_whose_place_is_set_in_front_of_a_draw(tmp_path):
    writer = cv2.VideoWriter(path := str(tmp_path / "video.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 5, (16, 16))
    for level in range(24):
        writer.write(np.full((16, 16, 3), 10 * level, np.uint8))
    writer.release()

    class Frames(OpensOnFirstUse):
        def __getitem__(self, index):
            self.opener.set(cv2.CAP_PROP_POS_FRAMES, 2 * index)
            first = self.opener.read()[1]
            gain = random.random()
            return int(first[0, 0, 0]), int(self.opener.read()[1][0, 0, 0]), gain > 2

    plain, cache = Frames(path, cv2.VideoCapture(path)), cached(Frames(path, cv2.VideoCapture(path)))
    assert [cache[at * 5 % 12] for at in range(48)] == [plain[at * 5 % 12] for at in range(48)]
