"""Files that a load depends on without opening them in Python and in its own thread.

Each program runs twice, then a file changes, and it runs again. Every run must equal the plain dataset.
"""

import asyncio
import contextlib
import functools
import glob
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from cv2 import imread as picture
from PIL import Image
from servers import redis_server  # noqa: F401
from support import assert_same, with_workers
from tiers_support import in_child
from torch.utils.data import Subset
from torchvision import datasets, io, transforms

from epochless import DataLoader, EpochlessWarning, SharedDict, cached, memoize
from epochless._store.shm.dict_store import FullError

COUNT, CHANGED = 12, 9


def draw(path, seed):
    """Bitmaps of one shape have one size."""
    cv2.imwrite(str(path), np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8))


def write(root):
    for name in "images", "labels":
        (root / name).mkdir(parents=True)
    for index in range(COUNT):
        draw(root / "images" / f"{index}.bmp", index)
        draw(root / "images" / f"{index}.png", index)
    return root


def replace(root):
    for kind in "bmp", "png":
        draw(root / "images" / f"{CHANGED}.{kind}", 99)


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "data")


def one_pass(dataset, workers=0):
    torch.manual_seed(0)
    return list(DataLoader(dataset, 4, collate_fn=list, **with_workers(workers)))


@pytest.fixture
def run(root, tmp_path):
    """The number of loads in a new run."""

    def run(make, workers=0, at=root, **options):
        cache = cached(make(at), directory=tmp_path / "cache", **options)
        assert_same(one_pass(cache, workers), one_pass(make(at), workers))
        return cache.stats().misses

    return run


class Files:
    def __init__(self, root, transform=None):
        self.root, self.transform = str(root), transform
        self.paths = [f"{root}/images/{index}.bmp" for index in range(COUNT)]

    def __len__(self):
        return COUNT


def reading(read, **options):
    """A dataset whose `__getitem__` is this function."""
    return functools.partial(type("Reads", (Files,), {"__getitem__": read}), **options)


class OpenCV(Files):
    def __getitem__(self, index):
        return cv2.imread(self.paths[index])


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][::-1].copy()


class Batches(OpenCV):
    def __getitems__(self, indices):
        return [cv2.imread(self.paths[index]) for index in indices]


def passing_on(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def nested(self, index):
    def get(name):
        return cv2.imread(os.path.join(self.root, "images", name))

    return get(f"{index}.bmp")


class LoadImage:
    def __call__(self, path):
        return cv2.imread(path)


class ByMethod(Files):
    def path(self, index):
        return self.paths[index]

    def __getitem__(self, index):
        return cv2.imread(self.path(index))


class ByParts(Files):
    @property
    def folder(self):
        return self.root + "/images"

    def name(self, index):
        return str(index)

    def __getitem__(self, index):
        return np.stack([cv2.imread(f"{self.folder}/{self.name(index)}.{self.name(kind)}") for kind in ("png", "bmp")])


class FromAFrame(Files):
    def __init__(self, root):
        self.root, self.frame = Path(root), pd.DataFrame({"id": range(COUNT)})

    def __getitem__(self, index):
        return cv2.cvtColor(
            cv2.imread(str(self.root / "images" / f"{self.frame.iloc[index]['id']}.bmp")),
            cv2.COLOR_BGR2RGB,
        )


def in_a_loop(self, index):
    images = []
    for path in self.paths[index], self.paths[0]:
        image = self.transform(path)
        images.append(image)
    return images


def composed(step):
    steps = transforms.Compose([step, transforms.ToTensor()])
    return reading(lambda self, index: self.transform(self.paths[index]), transform=steps)


IN_C = {
    "wrapper": lambda root: Wrapper(OpenCV(root)),
    "Subset in a wrapper": lambda root: Wrapper(Subset(OpenCV(root), range(COUNT)[::-1])),
    "decorator": reading(passing_on(OpenCV.__getitem__)),
    "nested def": reading(nested),
    "keyword": reading(lambda self, index: cv2.imread(filename=self.paths[index])),
    "map": reading(lambda self, index: list(map(cv2.imread, [self.paths[index]]))),
    "comprehension": reading(lambda self, index: [cv2.imread(path) for path in [self.paths[index]]]),
    "alias": reading(lambda self, index: picture(self.paths[index])),
    "partial": reading(in_a_loop, transform=functools.partial(cv2.imread, flags=cv2.IMREAD_COLOR)),
    "path from a method": lambda root: Wrapper(ByMethod(root)),
    "path from several calls": lambda root: Wrapper(ByParts(root)),
    "another program": reading(lambda self, index: subprocess.check_output(["cat", self.paths[index]])),
    "path from a DataFrame": lambda root: Wrapper(FromAFrame(root)),
    "class in a Compose": composed(LoadImage()),
    "itself in a Compose": composed(cv2.imread),
    "lambda in a Compose": composed(transforms.Lambda(lambda path: cv2.imread(path))),
    "partial in a Compose": composed(functools.partial(cv2.imread, flags=cv2.IMREAD_COLOR)),
    "torchvision": lambda root: Wrapper(
        reading(lambda self, i: io.read_image(f"{self.root}/images/{i}.png").numpy())(root)
    ),
    "loader of a folder": lambda root: Wrapper(
        reading(lambda self, index: self.transform[index][0])(
            root, transform=datasets.DatasetFolder(root, cv2.imread, (".bmp",), allow_empty=True)
        )
    ),
}


def in_an_executor(self, index):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda path: np.array(Image.open(path)), [self.paths[index]]))


def submitted(self, index):
    with ThreadPoolExecutor(2) as pool:
        return pool.submit(cv2.imread, self.paths[index]).result()


def in_a_pool(self, index):
    with ThreadPool(2) as pool:
        return pool.map(cv2.imread, [self.paths[index]])


def in_a_thread(self, index):
    found = []
    thread = threading.Thread(target=lambda: found.append(Path(self.paths[index]).read_bytes()))
    thread.start()
    thread.join()
    return found


IN_THREADS = {
    "executor": reading(in_an_executor),
    "submit": reading(submitted),
    "ThreadPool": reading(in_a_pool),
    "Thread": reading(in_a_thread),
    "asyncio": reading(lambda self, index: asyncio.run(asyncio.to_thread(cv2.imread, self.paths[index]))),
}
READERS = IN_C | IN_THREADS


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_only_the_sample_of_a_replaced_file_is_loaded_again(make, root, run):
    assert [run(make), run(make)] == [COUNT, 0]
    replace(root)
    assert run(make) == 1


@pytest.mark.parametrize("options", [{"workers": 2}, {"threads": 4}], ids=str)
@pytest.mark.parametrize("name", ["wrapper", "executor", "submit"])
def test_also_in_workers_and_in_threads(name, options, root, run):
    assert [run(READERS[name], **options), run(READERS[name], **options)] == [COUNT, 0]
    replace(root)
    assert run(READERS[name], **options) == 1


LATE = {
    "by name": (lambda self, path: cv2.imread(path), None),
    "alias": (lambda self, path: picture(path), None),
    "attribute": (lambda self, path: self.transform(path), cv2.imread),
    "partial": (lambda self, path: self.transform(path), functools.partial(cv2.imread, flags=1)),
    "Compose": (lambda self, path: self.transform(path), transforms.Compose([cv2.imread])),
    "table": (lambda self, path: self.transform["bmp"](path), {"bmp": cv2.imread}),
}


@pytest.mark.parametrize(("read", "transform"), LATE.values(), ids=LATE)
def test_a_reader_that_only_a_late_sample_uses(read, transform, root, run):
    def load(self, index):
        return read(self, self.paths[index]) if index == CHANGED else np.array(Image.open(self.paths[index]))

    def make(root):
        return Wrapper(reading(load)(root, transform=transform))

    assert run(make) == COUNT
    replace(root)
    assert run(make) == 1


def test_the_files_of_a_batch_count_for_that_batch(root, run):
    assert [run(Batches), run(Batches)] == [COUNT, 0]
    replace(root)
    assert run(Batches) == 4


@contextlib.contextmanager
def hooked(*names):
    """As under a debugger, coverage.py or a profiler."""
    before = {name: getattr(sys, "get" + name)() for name in ("trace", "profile")}
    for name in before:
        getattr(sys, "set" + name)((lambda *_: None) if name in names else None)
    try:
        yield
    finally:
        for name, hook in before.items():
            getattr(sys, "set" + name)(hook)


@pytest.mark.parametrize("name", ["wrapper", "map", "comprehension", "itself in a Compose", "submit", "partial"])
def test_under_a_debugger_and_a_profiler(name, root, run):
    with hooked("trace", "profile"):
        hooks = sys.gettrace(), sys.getprofile()
        assert (run(READERS[name]), (sys.gettrace(), sys.getprofile())) == (COUNT, hooks)
    replace(root)
    assert run(READERS[name]) == 1


def test_a_path_that_only_running_the_code_gives(root, run):
    def load(self, index):
        image = cv2.imread(self.paths[0])
        return image + cv2.imread(next(iter(self.paths[index:])))

    assert run(reading(load)) == COUNT
    replace(root)
    assert run(reading(load)) == 1


def test_a_path_is_worked_out_without_running_the_users_code_again(root):
    class Counting(Files):
        calls = 0

        @property
        def first(self):
            return self.path(0)

        def path(self, index):
            Counting.calls += 1
            return self.paths[index]

        def __getitem__(self, index):
            return cv2.imread(self.path(index)) + cv2.imread(self.first)

    one_pass(cached(Wrapper(Counting(root)), directory=root / "cache"))
    assert Counting.calls == 2 * COUNT


def label_if(exists):
    def load(self, index):
        path = f"{self.root}/labels/{index}.txt"
        return Path(path).read_text() if exists(path) else ""

    return reading(load)


def tries(self, index):
    try:
        return Path(f"{self.root}/labels/{index}.txt").read_text()
    except FileNotFoundError:
        return ""


def mask_or_nothing(self, index):
    mask = cv2.imread(f"{self.root}/labels/{index}.bmp")
    return 0 if mask is None else mask


ONE_NAME = {
    "exists": label_if(os.path.exists),
    "isfile": label_if(lambda path: os.path.isfile(path)),
    "Path.exists": label_if(lambda path: Path(path).exists()),
    "Path.is_file": label_if(lambda path: Path(path).is_file()),
    "access": label_if(lambda path: os.access(path, os.R_OK)),
    "only asks": reading(lambda self, index: os.path.exists(f"{self.root}/labels/{index}.txt")),
    "try": reading(tries),
    "imread gives None": reading(mask_or_nothing),
    "glob": reading(lambda self, index: sorted(glob.glob(f"{self.root}/labels/{index}.*"))),
    "Path.glob": reading(lambda self, index: len(list(Path(self.root, "labels").glob(f"{index}.*")))),
}
WHOLE_FOLDER = {
    "listdir": reading(lambda self, index: f"{index}.txt" in os.listdir(f"{self.root}/labels")),
    "iterdir": reading(
        lambda self, index: any(path.stem == str(index) for path in Path(self.root, "labels").iterdir())
    ),
    "walk": reading(lambda self, index: any(f"{index}.txt" in names for _, _, names in os.walk(self.root))),
    "rglob": reading(lambda self, index: len(list(Path(self.root).rglob(f"{index}.txt")))),
    "glob over folders": reading(lambda self, index: glob.glob(f"{self.root}/*/{index}.txt")),
}


@pytest.mark.parametrize("name", ONE_NAME | WHOLE_FOLDER)
def test_a_file_that_appears_or_goes_is_noticed(name, root, run):
    make, most = (ONE_NAME[name], 1) if name in ONE_NAME else (WHOLE_FOLDER[name], COUNT)
    for index in set(range(COUNT)) - {CHANGED}:
        (root / "labels" / f"{index}.txt").write_text("dog")
        draw(root / "labels" / f"{index}.bmp", index)
    assert run(make) == COUNT and run(make) <= 1  # a stand-in for a missing file may not be stored at all
    (root / "labels" / f"{CHANGED}.txt").write_text("cat")
    draw(root / "labels" / f"{CHANGED}.bmp", 99)
    assert 1 <= run(make) <= most and run(make) == 0
    for path in (root / "labels").glob("7.*"):
        path.unlink()
    assert 1 <= run(make) <= most


class Pillow(Files):
    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]))


def folder(root):
    return datasets.ImageFolder(root, np.array, is_valid_file=lambda path: path.endswith(".bmp"), allow_empty=True)


@pytest.mark.parametrize("make", [Pillow, folder])
@pytest.mark.parametrize("way", ["in place", "renamed over"])
def test_another_file_of_the_same_size_and_time(way, make, root, run, monkeypatch):
    monkeypatch.setattr("epochless._files.stamps.TOO_RECENT", 0)  # or every file here would be hashed anyway
    path, other = root / "images" / f"{CHANGED}.bmp", root / "other.bmp"
    draw(other, 99)
    for each in other, *root.glob("images/*"):
        os.utime(each, (1, 1))
    assert run(make) == COUNT
    (shutil.copy2 if way == "in place" else os.replace)(other, path)
    assert run(make) == 1
    shutil.copytree(root.rename(root.with_name("old")), root)
    assert run(make) == 0


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="Linux only")
def test_data_in_dev_shm(run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        root = write(Path(name))
        assert [run(Pillow, at=root), run(Pillow, at=root)] == [COUNT, 0]
        replace(root)
        assert run(Pillow, at=root) == 1


class LazyNumber(Files):
    def __init__(self, root, unset):
        super().__init__(root)
        self.scale = self.unset = unset

    def __getitem__(self, index):
        if self.scale == self.unset:
            self.scale = float(Path(self.root, "scale.txt").read_text())
        return np.array(Image.open(self.paths[index])) * self.scale


@pytest.mark.parametrize("unset", [None, 0])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_number_that_one_load_reads_for_all(unset, workers, root, run):
    make = functools.partial(LazyNumber, unset=unset)
    (root / "scale.txt").write_text("2")
    assert [run(make, workers), run(make, workers)] == [COUNT, 0]
    (root / "scale.txt").write_text("3")
    assert run(make, workers) == COUNT


class SharedShards(Files):
    def __init__(self, root, shards):
        super().__init__(root)
        self.shards = shards

    def __getitem__(self, index):
        if "all" not in self.shards:
            self.shards["all"] = np.load(os.path.join(self.root, "all.npy"))
        return int(self.shards["all"][index])


@pytest.mark.parametrize("kind", ["Manager", "SharedDict"])
def test_a_shard_that_another_process_has_read(kind, root):
    def run():
        with multiprocessing.Manager() if kind == "Manager" else contextlib.nullcontext() as manager:
            source = SharedShards(root, manager.dict() if manager else SharedDict())
            cache = cached(source, directory=root / "cache", ignore=["shards"])
            first = in_child(cache.__getitem__, 0)
            return [first, *in_child(lambda: [cache[index] for index in range(1, COUNT)])], cache.stats().misses

    np.save(root / "all.npy", np.arange(COUNT))
    assert [run(), run()] == [(list(range(COUNT)), COUNT), (list(range(COUNT)), 0)]
    np.save(root / "all.npy", np.arange(COUNT) + 100)
    assert run() == (list(range(100, 100 + COUNT)), COUNT)


def test_a_shared_store_that_was_filled_beforehand_warns(root):
    np.save(root / "all.npy", np.arange(COUNT))
    source = SharedShards(root, SharedDict())
    source[0]
    with pytest.warns(EpochlessWarning, match="`shards` was filled before"):
        cached(source, directory=root / "cache", ignore=["shards"])[1]


def test_without_room_to_tell_the_other_workers_of_a_file_nothing_is_stored(root, monkeypatch):
    np.save(root / "all.npy", np.arange(COUNT))
    cache = cached(SharedShards(root, SharedDict()), directory=root / "cache", ignore=["shards"])
    monkeypatch.setattr("epochless._files.shared.SharedFiles.add", mock.Mock(side_effect=FullError(None)))
    assert (cache[1], cache.stats().not_stored) == (1, {"full": 1})


@pytest.mark.parametrize("fault", ["refused", "evicted", "silent"])
def test_an_entry_is_not_served_without_the_record_that_it_was_stored_with(fault, root, redis_server):  # noqa: F811
    def on(machine):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EpochlessWarning)  # of the server's errors
            cache = cached(Pillow(root), directory=root / machine, remote=redis_server.url)
            assert_same(one_pass(cache), one_pass(Pillow(root)))
        return cache.stats().misses

    def allow(*patterns):
        redis_server.command("ACL", "SETUSER", "default", "resetkeys", *patterns)

    without_records = [f"~epochless:1:{'?' * 32}:{kind}:*" for kind in "vl"]
    allow(*without_records if fault == "refused" else ["~*"])
    assert on("first") == COUNT
    allow(*without_records if fault == "silent" else ["~*"])
    assert len(redis_server.command("KEYS", "epochless:1:" + "?" * 32 + ":v:*")) == COUNT
    if fault == "evicted":
        redis_server.command("DEL", *redis_server.command("KEYS", "*:f:*"))
    replace(root)
    assert on("second") == COUNT
    allow("~*")
    assert on("second") == 0


def test_a_memoized_function_that_builds_its_path(root):
    def loads():
        read = memoize(directory=root / "cache")(lambda index: cv2.imread(f"{root}/images/{index}.bmp"))
        assert_same([read(index) for index in range(COUNT)], [OpenCV(root)[index] for index in range(COUNT)])
        return read.cache_info().misses

    assert [loads(), loads()] == [COUNT, 0]
    replace(root)
    assert loads() == 1
