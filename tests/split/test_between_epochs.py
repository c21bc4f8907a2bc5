"""A file that is replaced between two epochs is loaded again, and no other is, in every tier."""

import contextlib
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import assert_same, with_workers
from test_unreported_files import CHANGED, COUNT, READERS, Files, Pillow, draw, folder, reading, replace, write

from epochless import DataLoader, cached, memoize
from epochless._files import folders
from epochless._store.disk import layout


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "data")


def epoch(loader):
    torch.manual_seed(0)
    return list(loader)


def plain(dataset):
    return epoch(torch.utils.data.DataLoader(dataset, 4, collate_fn=list))


def reloads(make, root, change, workers=0, loader_class=DataLoader, **options):
    cache = cached(make(root), **options)
    loader = loader_class(cache, 4, collate_fn=list, **with_workers(workers, persistent=True))
    for _ in range(3):
        epoch(loader)
    assert cache.stats().misses == COUNT
    change()
    for _ in range(2):
        assert_same(epoch(loader), plain(make(root)))
    return cache.stats().misses - COUNT


@pytest.mark.parametrize("name", READERS)
def test_every_way_of_reading(name, root):
    assert reloads(READERS[name], root, lambda: replace(root)) == 1


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("options", [{}, {"directory": "cache"}, {"directory": "cache", "memory": 0}], ids=str)
@pytest.mark.parametrize("make", [Pillow, folder])
def test_in_persistent_workers_and_every_tier(make, options, loader_class, root, monkeypatch):
    monkeypatch.chdir(root.parent)
    assert reloads(make, root, lambda: replace(root), 2, loader_class, **options) == 1


def in_a_renamed_folder(root):
    os.rename(root / "images", root / "before")
    (root / "images").mkdir()
    for path in (root / "before").iterdir():
        (root / "images" / path.name).write_bytes(path.read_bytes())
    replace(root)


def through_a_mapping(root, stack):
    with open(root / "images" / f"{CHANGED}.bmp", "r+b") as file:
        stack.enter_context(mmap.mmap(file.fileno(), 0))[-1] ^= 255


@pytest.mark.parametrize("way", ["symbolic link", "hard link", "renamed folder", "mapping", "no inotify"])
def test_writes_that_watching_a_folder_would_miss(way, root, monkeypatch):
    path, other = root / "images" / f"{CHANGED}.bmp", root / "other.bmp"
    if "link" in way:
        (os.symlink if way == "symbolic link" else os.link)(path.rename(other), path)
    if way == "no inotify":
        monkeypatch.setattr(folders, "_libc", None)
    with contextlib.ExitStack() as stack:
        changes = {
            "renamed folder": lambda: in_a_renamed_folder(root),
            "mapping": lambda: through_a_mapping(root, stack),
        }
        change = changes.get(way, lambda: draw(other if "link" in way else path, 99))
        # A copy still hits if its original was so new that it was stamped with its contents.
        assert 1 <= reloads(Pillow, root, change) <= (COUNT if way == "renamed folder" else 1)


def test_a_quiet_folder_costs_no_stat_for_each_hit(root, monkeypatch):
    try:
        folders.WatchedFolders().add(str(root / "any"))
    except OSError:
        pytest.skip("this system does not report writes to the temporary folder")
    cache, asked, stat = cached(Pillow(root), allow_random=True), [], os.stat  # so that no check reads a file
    loader = DataLoader(cache, 4)
    epoch(loader), epoch(loader)
    monkeypatch.setattr(os, "stat", lambda path, **options: asked.append(str(path)) or stat(path, **options))
    epoch(loader)
    assert [path for path in asked if path.startswith(str(root))] == [str(root / "images")]


def test_watch_files_false_asks_about_none(root):
    cache = cached(Pillow(root), watch_files=False, allow_random=True)
    before = plain(cache)
    replace(root)
    assert_same(plain(cache), before)
    with pytest.raises(ValueError, match="True or False"):
        cached(Pillow(root), watch_files="no")


def test_a_memoized_function(root):
    read = memoize(lambda path: os.path.getsize(path) and open(path, "rb").read())  # noqa: SIM115
    path = root / "images" / f"{CHANGED}.png"
    assert read(path) == read(path)
    replace(root)
    assert (read(path), read.cache_info().misses) == (path.read_bytes(), 2)


class Mapped(Files):
    def __init__(self, root):
        self.table = np.load(root / "table.npy", mmap_mode="r")

    def __getitem__(self, index):
        return self.table[index] * 2


@pytest.mark.filterwarnings("ignore:.*starts again empty")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_mapped_file_that_is_written_in_place(workers, root):
    np.save(root / "table.npy", np.zeros((COUNT, 4)))
    writer = np.load(root / "table.npy", mmap_mode="r+")
    assert reloads(Mapped, root, lambda: writer.__setitem__(CHANGED, 7), workers) == COUNT


@pytest.mark.parametrize("options", [{}, {"directory": "cache"}], ids=str)
def test_a_chunk_of_a_zarr_array(options, root, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.chdir(root.parent)
    array = zarr.open(root / "table.zarr", mode="w", shape=(COUNT, 4), chunks=(1, 4), dtype="f4")
    array[:] = 1

    def make(root):
        return reading(lambda self, index: self.transform[index])(
            root, transform=zarr.open(root / "table.zarr", mode="r")
        )

    assert reloads(make, root, lambda: array.__setitem__(CHANGED, 7), **options) == 1


@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
def test_a_folder_that_another_process_has_locked_never_raises(root):
    hold = "import sqlite3, sys; (c := sqlite3.connect(sys.argv[1])).execute('BEGIN IMMEDIATE'); input('\\n')"
    with contextlib.ExitStack() as stack:

        def change():
            replace(root)
            command = [sys.executable, "-c", hold, next((root / "cache").rglob(layout.INDEX))]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(holder.communicate, b"\n")
            holder.stdout.readline()

        assert reloads(Pillow, root, change, directory=root / "cache") == 1
