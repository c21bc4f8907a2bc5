"""Datasets that draw before they read: the plain program's batches, with each file decoded and held once."""

import collections
import gc
import io
import os
import random
import shutil
import sys
import tarfile
import time
import warnings
import weakref
from pathlib import Path

import formats
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support import assert_same, in_a_check, shared_bytes, with_workers
from torch.utils.data import IterableDataset, Subset, get_worker_info
from torchvision import transforms

from epochless import DataLoader, EpochlessWarning, cached

COUNT, PIXELS = 24, 96 * 128 * 3


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "data").mkdir()
    return formats.written("rgb.png", tmp_path / "data", COUNT)


@pytest.fixture(autouse=True)
def loads_do_little_but_decode(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr("epochless._cache.duplicates._LITTLE", 60)


@pytest.fixture
def decodes(log, monkeypatch):
    """Of each image that Pillow really decodes, in this process and its forks."""
    real = ImageFile.ImageFile.load

    def load(image):
        is_new = bool(image.tile)
        result = real(image)
        if is_new and not in_a_check():
            log.add(hash(image.im.getpixel((0, 0)) + image.im.getpixel((9, 9))))
        return result

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    return log


def read(path):
    return np.array(Image.open(path).convert("RGB"))


class Photos:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = read(self.paths[index])
        return image[:, ::-1].copy() if random.random() < 0.5 else image


class Mosaic(Photos):
    def __getitem__(self, index):
        chosen = [index, *random.sample(range(len(self)), 3)]
        canvas = Image.new("RGB", (32 * len(chosen) // 2, 64))
        for at, other in enumerate(chosen):
            left, top = random.randrange(90), random.randrange(60)
            part = Image.open(self.paths[other]).convert("RGB").crop((left, top, left + 32, top + 32))
            canvas.paste(part, (at % 2 * 32, at // 2 * 32))
        return transforms.functional.to_tensor(canvas)


class Mixup(Photos):
    def __getitem__(self, index):
        image = read(self.paths[index])
        share = np.random.beta(1, 1)
        return share * image + (1 - share) * read(random.choice(self.paths))


class Triplets(Photos):
    def __getitem__(self, index):
        return [read(path) for path in (self.paths[index], *random.sample(self.paths, 2))]


class Frames(Photos):
    def __getitem__(self, index):
        start = torch.randint(len(self) - 3, ()).item()
        return np.stack(list(map(read, self.paths[start : start + 4])))


class Retries(Photos):
    def __getitem__(self, index):
        for _ in range(10):
            try:
                return read(self.paths[index] + "x" * (index == 3))[random.randrange(9)]
            except OSError:
                index = random.randrange(len(self))


class Repeated(Photos):
    def __len__(self):
        return 10 * len(self.paths)

    def __getitem__(self, index):
        image = read(self.paths[index // 10])
        return image[random.randrange(9)]


class Windows(Photos):
    def __len__(self):
        return len(self.paths) - 3

    def __getitem__(self, index):
        return np.stack([read(path) for path in self.paths[index : index + 4]])


class Shards(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        worker = get_worker_info()
        mine = self.paths[worker.id :: worker.num_workers] if worker else self.paths
        for path in random.sample(mine, len(mine)):
            yield read(path)[random.randrange(9)]


def epochs(loader_class, dataset, count=3, **options):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader = loader_class(dataset, 4, shuffle=not isinstance(dataset, IterableDataset), **options)
    return [list(loader) for _ in range(count)], random.random()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Mosaic, Mixup, Triplets, Frames, Retries, Repeated, Windows, Shards])
def test_equal_batches_from_files_that_are_held_once(make, workers, paths, decodes):
    expected, cache = epochs(torch.utils.data.DataLoader, make(paths), **with_workers(workers)), cached(make(paths))
    assert_same(epochs(DataLoader, cache, **with_workers(workers)), expected)
    decodes.clear()
    assert_same(epochs(DataLoader, cache, **with_workers(workers)), expected)
    assert not decodes.events()
    assert cache.stats().bytes <= 1.2 * COUNT * PIXELS


@pytest.mark.parametrize("make", [Mosaic, Shards])
def test_no_file_is_decoded_twice(make, paths, decodes):
    epochs(DataLoader, cache := cached(make(paths)), **with_workers(2))
    assert len(decodes.events()) <= COUNT + 4 * (make is Mosaic)  # the workers' first loads may have a file in common
    assert "Level: calls" in cache.explain()


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("make", [Mosaic, Shards])
def test_workers_that_are_not_forked_share_the_files(make, loader_class, paths):
    options, cache = with_workers(2, "forkserver"), cached(make(paths))
    assert_same(
        epochs(loader_class, cache, 2, **options), epochs(torch.utils.data.DataLoader, make(paths), 2, num_workers=2)
    )
    assert cache.stats().entries == COUNT
    assert cache.stats().hits >= COUNT


def test_folds_hold_each_file_once(paths):
    gc.collect()
    before, caches = shared_bytes(), []
    for fold in range(4):
        dataset = Subset(Photos(paths), [at for at in range(COUNT) if at % 4 != fold])
        caches.append(cached(dataset))
        assert_same(epochs(DataLoader, caches[-1]), epochs(torch.utils.data.DataLoader, dataset))
    assert caches[-1].stats().bytes <= 1.2 * COUNT * PIXELS
    assert all("Level: calls" in cache.explain() for cache in caches)
    for cache in caches:
        cache.close()
    assert shared_bytes() - before < 3 * PIXELS * len(caches)


@pytest.mark.parametrize("make", [Photos, Mosaic, Shards])
def test_a_later_run_decodes_nothing_with_another_split_or_folder(make, paths, tmp_path, decodes):
    epochs(DataLoader, first := cached(make(paths), directory=tmp_path / "cache"))
    first.close()
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    for others in paths[::-2], sorted(map(str, (tmp_path / "copy").iterdir())):
        expected = epochs(torch.utils.data.DataLoader, make(others))
        decodes.clear()
        assert_same(epochs(DataLoader, later := cached(make(others), directory=tmp_path / "cache")), expected)
        assert not decodes.events()
        later.close()
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.data")) < 1.3 * COUNT * PIXELS


def test_a_webdataset_decodes_each_image_once(paths, tmp_path, decodes):
    webdataset = pytest.importorskip("webdataset")
    for shard in 0, 1:
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for at in range(shard, COUNT, 2):
                archive.add(formats.write("rgb.jpg", tmp_path / "a.jpg", at), f"{at}.jpg")

    def make():
        shards = webdataset.WebDataset([str(tmp_path / f"{shard}.tar") for shard in (0, 1)], shardshuffle=False)
        steps = transforms.Compose([transforms.RandomCrop(32), transforms.ToTensor()])
        return shards.shuffle(5, rng=random).decode("pil").to_tuple("jpg").map_tuple(steps)

    expected = epochs(torch.utils.data.DataLoader, make(), num_workers=2)
    decodes.clear()
    assert_same(epochs(DataLoader, cached(make()), num_workers=2), expected)
    assert list(decodes.counts().values()) == [1] * COUNT


class Resumable(IterableDataset):
    def __init__(self, paths):
        self.paths, self.done = paths, 0

    def __iter__(self):
        while self.done < len(self.paths):
            self.done += 1
            yield read(self.paths[self.done - 1])[0]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cached_stream_resumes_by_its_own_state(workers, paths):
    first, second = (DataLoader(cached(Resumable(paths)), 2, num_workers=workers) for _ in range(2))
    batches = list(first.steps(2))
    second.load_state_dict(first.state_dict())
    first.close()
    assert_same(batches + list(second), list(torch.utils.data.DataLoader(Resumable(paths), 2)))


@pytest.mark.parametrize("option", [{"threads": 8}, {"encoded": True}, {"with_index": True}], ids=str)
def test_options_that_a_stream_cannot_have(option, paths):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= needs samples with an index"):
        cached(Shards(paths), **option)


class Compresses(Photos):
    def __getitem__(self, index):
        quality, file = random.randrange(10, 90), io.BytesIO()
        Image.open(self.paths[index]).save(file, "JPEG", quality=quality)
        return np.array(Image.open(io.BytesIO(file.getvalue())))


class WritesAndReads(Photos):
    def __getitem__(self, index):
        np.save(scratch := f"{self.paths[0]}.npy", np.random.rand(9))
        return np.load(scratch), read(self.paths[index])


@pytest.mark.parametrize("make", [Compresses, WritesAndReads])
def test_what_a_sample_has_just_written_is_not_kept(make, paths):
    assert_same(epochs(DataLoader, cache := cached(make(paths))), epochs(torch.utils.data.DataLoader, make(paths)))
    assert cache.stats().entries == COUNT


def test_a_full_cache_says_how_large_it_would_be_and_stays_within_its_budget(paths):
    cache = cached(Mosaic(paths), memory=5 * PIXELS)
    with pytest.warns(EpochlessWarning, match="is full.*decoded files"):
        assert_same(epochs(DataLoader, cache), epochs(torch.utils.data.DataLoader, Mosaic(paths)))
    assert 0 < cache.stats().bytes <= 5 * PIXELS


class Canvas(Photos):
    def __getitem__(self, index):
        canvas = np.zeros((2048, 2048, 3), np.uint8)
        canvas[:96, :128] = read(random.choice(self.paths))
        return canvas[:99, :99].copy()


def test_a_blank_canvas_is_not_kept(paths):
    assert_same(epochs(DataLoader, cache := cached(Canvas(paths))), epochs(torch.utils.data.DataLoader, Canvas(paths)))
    assert cache.stats().bytes <= 1.2 * COUNT * PIXELS


def test_the_files_go_with_the_last_cache_that_has_used_them(paths):
    gc.collect()
    unrelated, before = cached(range(3)), shared_bytes()
    epochs(DataLoader, cache := cached(Mosaic(paths)))
    assert shared_bytes() - before > COUNT * PIXELS
    del cache
    gc.collect()
    assert shared_bytes() - before < PIXELS
    assert unrelated[2] == 2


class Large(Photos):
    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]).resize((600, 512)))


def test_the_first_epoch_tells_the_whole_size_and_the_line_that_shrinks_it(paths):
    with pytest.warns(EpochlessWarning, match=r"(?s)all would take about 22\.1 MB.*v2\.Resize\(256\)"):
        epochs(DataLoader, cached(Large(paths), memory="3MB"), 1)


FETCHES = collections.Counter()


class Slow(Photos):
    def __getitem__(self, index):
        FETCHES[index] += not in_a_check()
        time.sleep(0.02)  # the storage's delay
        image = Image.open(io.BytesIO(Path(self.paths[index]).read_bytes())).convert("RGB")
        return np.array(image)[random.randrange(9)]


def test_on_slow_storage_files_are_kept_where_pixels_would_not_fit(tmp_path):
    paths = formats.written("rgb.jpg", tmp_path, 40)
    files = sum(map(os.path.getsize, paths))
    assert 2 * files < 40 * PIXELS / 2
    cache = cached(Slow(paths), memory=2 * files, ignore="FETCHES")
    FETCHES.clear()
    batches = epochs(DataLoader, cache)
    assert dict.fromkeys(range(40), 1) == +FETCHES
    assert_same(batches[0][:1], epochs(torch.utils.data.DataLoader, Slow(paths), 1)[0])
    assert cache.stats().bytes <= 2 * files


class Tokens:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 32

    def __getitem__(self, index):
        tokens = np.memmap(self.path, np.uint16, "r")
        start = random.randrange(len(tokens) - 8)
        return tokens[start : start + 8].astype(np.int64)


def test_a_mapped_file_is_not_copied_and_no_hit_is_claimed(tmp_path):
    np.arange(200_000).astype(np.uint16).tofile(path := tmp_path / "tokens")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader_batches = epochs(DataLoader, cache := cached(Tokens(path)))
    assert_same(loader_batches, epochs(torch.utils.data.DataLoader, Tokens(path)))
    assert (cache.stats().hits, cache.stats().bytes) == (0, 0)
    assert "Level: plain, because its loads only map a file" in cache.explain()


class Downloads(Photos):
    def __getitem__(self, index):
        with open(self.paths[index], "rb", buffering=0) as file:
            data = file.read()
        top = random.randrange(9)
        return np.array(Image.open(io.BytesIO(data)))[top]


@pytest.mark.filterwarnings("ignore:The cache of Downloads is full")
def test_pixels_never_take_the_room_of_what_a_cut_holds(tmp_path):
    paths = formats.written("rgb.jpg", tmp_path, 40)
    cache = cached(Downloads(paths), memory=2 * sum(map(os.path.getsize, paths)))
    assert_same(epochs(DataLoader, cache), epochs(torch.utils.data.DataLoader, Downloads(paths)))
    assert cache.stats().misses == 40
    assert cache.stats().entries > 40


class Cheap:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"text": [None] * 20_000}


def test_a_cut_that_is_slower_than_loading_is_dropped(monkeypatch):
    monkeypatch.setattr("epochless._cache.gains._LEAST_HITS", 64)
    monkeypatch.setattr("epochless._cache.gains._QUICK", 1)
    loader = DataLoader(cache := cached(Cheap()), 4, collate_fn=len)
    assert [sum(loader) for _ in range(4)] == [64] * 4
    assert cache.stats().bytes == 0
    assert "Level: plain, because its samples are made as fast as the cache gives them" in cache.explain()


@pytest.mark.parametrize("use", [lambda image: image.size, lambda image: image.resize((4, 4)).size])
def test_one_item_of_a_stream_keeps_few_images_open(paths, use):
    class Choosy(IterableDataset):
        def __iter__(self):
            seen = [weakref.ref(image) for path in paths * 10 if use(image := Image.open(path))]
            yield sum(each() is not None for each in seen), read(paths[0])

    cache = cached(Choosy())
    gc.disable()
    try:
        assert max(next(iter(cache))[0] for _ in range(3)) <= 20
    finally:
        gc.enable()


def test_many_frames_that_are_opened_before_any_is_used_are_served(paths, decodes):
    class Clips(Photos):
        def __getitem__(self, index):
            frames = [Image.open(path) for path in random.sample(self.paths, COUNT)]
            crops = [frame.convert("RGB").crop for frame in frames]
            return [np.array(crop((-2, 0, 9, 9))) for crop in crops]

    cache, results = cached(Clips(paths)), []
    for dataset in Clips(paths), cache:
        random.seed(0)
        results.append([dataset[index] for index in range(6)])
    assert_same(*results)
    assert cache.stats().hits == 5


def test_a_process_that_a_load_forks_is_not_profiled():
    class Probe:
        def __getitem__(self, index):
            return sys.getprofile() is None

    class Nested(IterableDataset):
        def __iter__(self):
            yield from torch.utils.data.DataLoader(Probe(), None, sampler=[0], num_workers=1)

    list(Nested())  # an import would end the exploring
    assert list(cached(Nested())) == [True]
