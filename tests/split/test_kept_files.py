"""Files that are opened once and serve many samples. After one is replaced, no run may serve an old sample."""

import functools
import io
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import threading
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from servers import redis_server  # noqa: F401
from support import with_workers

from epochless import DataLoader, cached, memoize

COUNT, SHARD = 12, 4
SHARDS = COUNT // SHARD


def write(root, start):
    """Sample `index` is `start + index`, in each of several forms."""
    root.mkdir(exist_ok=True)
    for path in root.iterdir():
        if path.name[0] != "_":
            path.unlink()
    values = np.arange(start, start + COUNT, dtype=np.uint8)
    np.save(root / "all.npy", values)
    (root / "all.bin").write_bytes(values.tobytes())
    with h5py.File(root / "all.h5", "w") as file:
        file["x"] = values
    with zipfile.ZipFile(root / "all.zip", "w") as archive:
        archive.writestr("x", values.tobytes())
    database = sqlite3.connect(root / "all.db")
    database.executescript("CREATE TABLE t (x);" + "".join(f"INSERT INTO t VALUES ({x});" for x in values))
    database.close()
    for number in range(SHARDS):
        np.save(root / f"{number}.npy", values[number * SHARD :][:SHARD])
    for index in range(COUNT):
        if not (root / f"_{index}.npy").exists():
            np.save(root / f"_{index}.npy", 0)


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "data", 0)
    return tmp_path / "data"


class Base:
    def __init__(self, root):
        self.root, self.held, self.shards = str(root), None, {}

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        """Each sample has a file of its own too."""
        return int(self.value(index) + np.load(f"{self.root}/_{index}.npy"))


@functools.lru_cache(2)
def shard(path):
    return np.load(path)


class LruCache(Base):
    def value(self, index):
        return shard(f"{self.root}/{index // SHARD}.npy")[index % SHARD]


class WarmLruCache(LruCache):
    def __init__(self, root):
        super().__init__(root)
        self.sizes = [len(shard(f"{root}/{number}.npy")) for number in (1, 0)]


@functools.cache
def column(path):
    with h5py.File(path) as file:
        return file["x"][:]


class LruCacheOverC(Base):
    def value(self, index):
        return column(f"{self.root}/all.h5")[index]


class OwnDict(Base):
    def value(self, index):
        if index // SHARD not in self.shards:
            self.shards[index // SHARD] = np.load(f"{self.root}/{index // SHARD}.npy")
        return self.shards[index // SHARD][index % SHARD]


class DictUnderAnotherName(Base):
    def value(self, index):
        shards, number = self.shards, index // SHARD
        if number not in shards:
            shards[number] = np.load(f"{self.root}/{number}.npy")
        return shards[number][index % SHARD]


TABLES, TABLE = {}, None


class GlobalDict(Base):
    def value(self, index):
        if index // SHARD not in TABLES:
            TABLES[index // SHARD] = np.load(f"{self.root}/{index // SHARD}.npy")
        return TABLES[index // SHARD][index % SHARD]


class LazyGlobal(Base):
    def value(self, index):
        global TABLE
        if TABLE is None:
            TABLE = np.load(f"{self.root}/all.npy")
        return TABLE[index]


def remembering(function):
    results = {}

    @functools.wraps(function)
    def wrapper(path):
        if path not in results:
            results[path] = function(path)
        return results[path]

    return wrapper


@remembering
def table(path):
    return np.load(path)


class OwnDecorator(Base):
    def value(self, index):
        return table(f"{self.root}/all.npy")[index]


class CurrentShard(Base):
    number = -1

    def value(self, index):
        if index // SHARD != self.number:
            self.number, self.held = index // SHARD, np.load(f"{self.root}/{index // SHARD}.npy")
        return self.held[index % SHARD]


class CachedProperty(Base):
    @functools.cached_property
    def table(self):
        return np.load(f"{self.root}/all.npy")

    def value(self, index):
        return self.table[index]


def mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


HANDLES = {
    "h5py": (lambda root: h5py.File(name=f"{root}/all.h5"), lambda file, index: file["x"][index]),
    "memmap": (lambda root: np.load(f"{root}/all.npy", mmap_mode="r"), lambda array, index: array[index]),
    "mmap": (lambda root: mapped(f"{root}/all.bin"), lambda data, index: data[index]),
    "open": (lambda root: io.FileIO(f"{root}/all.bin"), lambda file, index: os.pread(file.fileno(), 1, index)[0]),
    "zip": (lambda root: zipfile.ZipFile(f"{root}/all.zip"), lambda archive, index: archive.read("x")[index]),
    "sqlite": (
        lambda root: sqlite3.connect(f"{root}/all.db"),
        lambda database, index: database.execute("SELECT x FROM t").fetchall()[index][0],
    ),
}


class Lazy(Base):
    def __init__(self, root, kind):
        super().__init__(root)
        self.connect, self.take = HANDLES[kind]

    def value(self, index):
        if self.held is None:
            self.held = self.connect(self.root)
        return self.take(self.held, index)


class Eager(Lazy):
    def __init__(self, root, kind):
        super().__init__(root, kind)
        self.held = self.connect(root)

    def value(self, index):
        return self.take(self.held, index)


def peeked(root):
    dataset = Lazy(root, "h5py")
    dataset[0]
    return dataset


KEEPERS = LruCache, WarmLruCache, OwnDict, DictUnderAnotherName, GlobalDict, LazyGlobal, OwnDecorator, CurrentShard
SOURCES = {
    **{make.__name__: make for make in (*KEEPERS, LruCacheOverC, CachedProperty, peeked)},
    **{f"{cls.__name__} {kind}": functools.partial(cls, kind=kind) for cls in (Lazy, Eager) for kind in HANDLES},
}


def in_a_new_process(function, *arguments, **options):
    """So that each run starts with empty globals."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments, **options).result()


def read_all(make, root, workers=0, **options):
    cache = cached(make(root), ignore=["held", "shards"], **({"directory": root.with_name("cache")} | options))
    return list(DataLoader(cache, None, **with_workers(workers))), cache.stats().misses


def loads(make, root, start, *arguments, **options):
    """In a run that must give the samples from `start` on."""
    samples, misses = in_a_new_process(read_all, make, root, *arguments, **options)
    assert samples == list(range(start, start + COUNT))
    return misses


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_samples_hit_until_their_shared_file_is_replaced(make, root):
    assert [loads(make, root, 0), loads(make, root, 0)] == [COUNT, 0]
    write(root, 100)
    assert loads(make, root, 100) == COUNT


@pytest.mark.parametrize("name", ["LruCache", "Lazy h5py", "Eager memmap"])
def test_in_workers_and_after_a_copy(name, root):
    assert loads(SOURCES[name], root, 0, 2) == COUNT
    shutil.copytree(root.rename(root.with_name("old")), root, copy_function=shutil.copy)
    assert loads(SOURCES[name], root, 0, 2) == 0
    write(root, 100)
    assert loads(SOURCES[name], root, 100, 2) == COUNT


class Counts(Base):
    """It keeps notes of its loads, and nothing that it has read."""

    def __init__(self, root):
        super().__init__(root)
        self.held, self.calls = [], 0

    def value(self, index):
        self.calls += 1
        self.last = f"sample {index}"
        self.held.append(index)
        return index


@pytest.mark.parametrize("make", [Counts, LruCache, SOURCES["Lazy h5py"], SOURCES["Eager memmap"]])
def test_a_file_that_was_not_kept_costs_only_its_sample(make, root):
    loads(make, root, 0)
    np.save(root / "_5.npy", 0.0)
    assert [loads(make, root, 0), loads(make, root, 0)] == [1, 0]


def two_caches_in_turn(root):
    caches = [cached(LruCache(root), directory=root.with_name("cache"), version=name) for name in "ab"]
    return [cache[index] for index in range(COUNT) for cache in caches][1::2]


def in_threads(root):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(cached(LruCache(root), directory=root.with_name("cache")).__getitem__, range(COUNT)))


def memoized_function(root):
    read = memoize(directory=root.with_name("cache"))(lambda index: LruCache.value(Base(root), index))
    return [read(index) for index in range(COUNT)]


def memoized_method(root):
    class Reader(Eager):
        @memoize(key=lambda self, index: index, directory=root.with_name("cache"))
        def value(self, index):
            return self.held["x"][index]

    reader = Reader(root, "h5py")
    return [reader.value(index) for index in range(COUNT)]


@pytest.mark.parametrize("program", [two_caches_in_turn, in_threads, memoized_function, memoized_method])
def test_other_ways_to_share_a_file(program, root):
    assert in_a_new_process(program, root) == list(range(COUNT))
    write(root, 100)
    assert in_a_new_process(program, root) == list(range(100, 100 + COUNT))


def overtaken(root):
    """One thread has missed the `lru_cache`, and not yet opened the file, when another finishes a load."""
    missed, go_on = threading.Event(), threading.Event()

    @functools.cache
    def slow(name):
        missed.set()
        go_on.wait()
        return np.load(f"{root}/{name}.npy")

    class Shared(Base):
        def value(self, index):
            return slow("all")[index] if index else 0

    cache = cached(Shared(root), directory=root.with_name("cache"))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cache.__getitem__, 1)
        first.add_done_callback(lambda _: missed.set())
        missed.wait()
        cache[0], go_on.set()
        return first.result(), cache[2]


def test_a_load_that_another_thread_overtakes_still_keeps_its_file(root):
    assert in_a_new_process(overtaken, root) == (1, 2)
    write(root, 100)
    assert in_a_new_process(overtaken, root) == (101, 102)


def replaced_after_opening(root):
    dataset = Eager(root, "memmap")
    write(root, 100)
    return dataset


@pytest.mark.parametrize("too_recent", [0, 10**9])
def test_a_handle_to_a_file_that_has_been_replaced_vouches_for_nothing(root, too_recent, monkeypatch):
    monkeypatch.setattr("epochless._files.stamps.TOO_RECENT", too_recent)
    loads(replaced_after_opening, root, 0)
    loads(SOURCES["Eager memmap"], root, 100)


def test_entries_from_a_server_are_checked_like_the_folders_own(root, tmp_path, redis_server):  # noqa: F811
    def on(machine, start):
        return loads(LruCache, root, start, directory=tmp_path / machine, remote=redis_server.url)

    assert [on("first", 0), on("second", 0)] == [COUNT, 0]
    np.save(root / "_5.npy", 0.0)
    assert [on("second", 0), on("third", 0)] == [1, 0]
    write(root, 100)
    assert [on("fourth", 100), on("third", 100)] == [COUNT, COUNT]
