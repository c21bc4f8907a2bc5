"""Files that change between runs, and files that cannot be read."""

import collections
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import styles
import torch
from PIL import Image
from styles import COUNT, image_paths, pixels
from support import assert_same, with_workers
from torchvision import datasets, transforms

from epochless import DataLoader, cached, memoize
from epochless.cli import main


def folder(root, **options):
    return datasets.ImageFolder(root / "images", transforms.RandomHorizontalFlip(), **options)


class Whole(styles.Paths):
    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]))


class InC(styles.Paths):
    def read(self, index):
        return styles.cv2.imread(self.paths[index])

    def __getitem__(self, index):
        return self.read(index)


SOURCES = {
    "OpenCV in a helper": lambda root: InC(root, None),
    "ImageFolder": folder,
    "Subset of a folder": lambda root: torch.utils.data.Subset(folder(root), range(COUNT)[::-1]),
    "split": lambda root: styles.Frame(root, styles.flips()),
    "whole": lambda root: Whole(root, None),
}


def one_pass(dataset, workers=0):
    torch.manual_seed(0)
    return list(DataLoader(dataset, 4, collate_fn=list, **with_workers(workers)))


@pytest.fixture
def run(tmp_path):
    """The number of loads in a new run, which must give the plain dataset's samples."""

    def run(source, workers=0, **options):
        cache = cached(source, directory=tmp_path / "cache", **options)
        assert_same(one_pass(cache, workers), one_pass(source, workers))
        return cache.stats().misses

    return run


@pytest.fixture
def old_files(monkeypatch):
    """A file that was written a moment before its load is hashed and recorded once more in the next run."""
    monkeypatch.setattr("epochless._files.stamps.TOO_RECENT", 0)


def stored_bytes(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "cache").rglob("values"))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_replaced_file_is_loaded_again_and_no_other(make, workers, root, run):
    assert [run(make(root), workers), run(make(root), workers)] == [COUNT, 0]
    Image.fromarray(pixels(99)).save(image_paths(root)[3])
    assert [run(make(root), workers), run(make(root), workers)] == [1, 0]


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_copy_with_equal_contents_hits(make, root, run):
    run(make(root))
    shutil.copytree(root.rename(root.with_name("old")), root, copy_function=shutil.copy)
    assert run(make(root)) == 0


def test_a_folder_hits_under_another_path(root, run):
    run(folder(root))
    assert run(folder(root.rename(root.with_name("moved")))) == 0


def test_adding_or_deleting_a_file_moves_no_other(root, run, tmp_path, old_files):
    run(folder(root))
    before = stored_bytes(tmp_path)
    Image.fromarray(pixels(99)).save(root / "images" / "0" / "00a.png")
    assert run(folder(root)) == 1
    os.remove(image_paths(root)[0])
    assert run(folder(root)) == 0
    assert stored_bytes(tmp_path) < before * (1 + 2 / COUNT)


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_each_file_is_compared_once_an_epoch(make, root, run, tmp_path, monkeypatch, old_files):
    run(make(root))
    cache, looked, stat = cached(make(root), directory=tmp_path / "cache", memory=0), [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looked.append(str(path)) or stat(path, **options))
    for _ in range(3):
        one_pass(cache)
    counts = collections.Counter(path for path in looked if path.endswith(".png"))
    assert counts.keys() == set(image_paths(root)) and min(counts.values()) >= 3
    assert counts.total() <= 3 * len(counts) + 5 * cache.stats().checks


@pytest.mark.parametrize("kind", [str, Path])
def test_a_memoized_function_follows_its_path_arguments(kind, root, tmp_path):
    def loads():
        read = memoize(directory=tmp_path / "cache")(lambda path: styles.cv2.imread(str(path)))
        for path in map(kind, image_paths(root)):
            assert_same(read(path), styles.cv2.imread(str(path)))
        return read.cache_info().misses

    assert [loads(), loads()] == [COUNT, 0]
    Image.fromarray(pixels(99)).save(image_paths(root)[3])
    assert [loads(), loads()] == [1, 0]


def test_cache_invalidate_forgets_one_call(tmp_path):
    square = memoize(directory=tmp_path)(lambda number, offset=0: number**2 + offset)
    square(2), square(3)
    square.cache_invalidate(number=2, offset=0)
    assert (square(2), square(3), square.cache_info().misses) == (4, 9, 3)


class GivesNone(styles.Paths):
    def __getitem__(self, index):
        try:
            return np.array(Image.open(self.paths[index]))
        except OSError:
            return None


class GivesZeros(styles.Paths):
    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("RGB")
        except Exception:
            image = Image.new("RGB", (32, 24))
        return self.transform(image)


class GivesANeighbour(styles.Paths):
    def __getitem__(self, index):
        image = styles.cv2.imread(self.paths[index])
        if image is None:
            return self[(index + 1) % len(self)]
        return image


class Loops(styles.Paths):
    def __getitem__(self, index):
        while True:
            try:
                return np.array(Image.open(self.paths[index]))
            except OSError:
                index = (index + 1) % len(self)


class SkipsInAFolder(datasets.ImageFolder):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except OSError:
            return self.__getitem__(index + 1)


class SkipsInAHelper(styles.Paths):
    def load(self, index):
        try:
            return Image.open(self.paths[index]).convert("RGB")
        except OSError:
            return self.load(index + 1)

    def __getitem__(self, index):
        return self.transform(self.load(index))


class BlankAfterOpenCV(styles.Paths):
    def __getitem__(self, index):
        image = styles.cv2.imread(self.paths[index])
        if image is None:
            image = np.zeros((24, 32, 3), np.uint8)
        return image


def timm_folder(root, transform):
    return pytest.importorskip("timm.data").ImageDataset(str(root / "images"), transform=transform)


FAILING = {
    "None": GivesNone,
    "zeros": GivesZeros,
    "neighbour": styles.Tries,
    "neighbour after cv2": GivesANeighbour,
    "loop": Loops,
    "helper": SkipsInAHelper,
    "blank after cv2": BlankAfterOpenCV,
    "folder": lambda root, transform: SkipsInAFolder(root / "images", transform),
    "timm": timm_folder,
}


def truncate(path):
    whole = Path(path).read_bytes()
    Path(path).write_bytes(whole[: len(whole) // 2])
    return lambda: Path(path).write_bytes(whole)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", FAILING.values(), ids=FAILING)
def test_what_stands_in_for_a_bad_file_is_not_kept(make, workers, root, without_calls):
    repair, source = truncate(image_paths(root)[4]), make(root, styles.flips())
    cache = cached(source)
    assert_same(one_pass(cache, workers), one_pass(source, workers))
    repair()
    assert_same(one_pass(cache, workers), one_pass(source, workers))
    assert cache.stats().entries == COUNT


class ChecksFirst(styles.Paths):
    def __getitem__(self, index):
        if not os.path.exists(self.paths[index]):
            return pixels(99)
        return np.array(Image.open(self.paths[index]))


class StartsBlank(styles.Paths):
    def __getitem__(self, index):
        image = pixels(99)
        if os.path.exists(self.paths[index]):
            image = np.array(Image.open(self.paths[index]))
        return image


class EndsBlank(styles.Paths):
    def __getitem__(self, index):
        if os.path.isfile(self.paths[index]):
            return np.array(Image.open(self.paths[index]))
        return pixels(99)


@pytest.mark.parametrize("cls", [ChecksFirst, StartsBlank, EndsBlank])
def test_a_blank_for_a_missing_file_is_not_kept(root, cls):
    cache = cached(cls(root, None))
    os.rename(cache.paths[0], root / "away")
    assert_same(cache[0], pixels(99))
    os.rename(root / "away", cache.paths[0])
    assert_same(cache[0], pixels(0))


class Unloaded(styles.Paths):
    def __getitem__(self, index):
        return Image.open(self.paths[index])


@pytest.mark.parametrize("way", ["unloaded", "encoded", "memoize"])
def test_a_truncated_image_is_not_kept(way, root):
    repair = truncate(image_paths(root)[0])
    whole, files = cached(Unloaded(root, None)), cached(datasets.ImageFolder(root / "images"), encoded=True)
    opened = memoize(lambda path: Image.open(path))
    read = {"unloaded": lambda: whole[0], "encoded": lambda: files[0][0], "memoize": lambda: opened(whole.paths[0])}[
        way
    ]
    with pytest.raises(OSError, match="truncated"):
        read().load()
    repair()
    assert_same(np.array(read()), pixels(0))


def test_ls_shows_origins_and_clear_removes_one_or_the_unused(root, run, tmp_path, capsys):
    def command(*arguments):
        assert main([arguments[0], str(tmp_path / "cache"), *arguments[1:]]) == 0
        return capsys.readouterr().out

    def names():
        return sorted(line.split()[0] for line in command("ls").splitlines()[1:])

    for name in "ImageFolder", "split", "whole":
        run(SOURCES[name](root))
    assert names() == ["Frame", "ImageFolder", "Whole", "decoded"]
    assert command("ls").count(time.strftime("%Y-")) >= 3 and "MADE BY" in command("ls")
    assert "not recorded" not in command("ls")
    assert command("clear", "Whole").startswith(f"Removed {COUNT} entries")
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (1, 1))
    assert run(folder(root)) == 0
    command("clear", "--unused", "30 days")
    assert names() == ["ImageFolder"]
    assert main(["clear", str(tmp_path / "cache"), "Nothing"]) == 1
    assert "no source is called 'Nothing'" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["clear", str(tmp_path / "cache"), "--unused", "3m"])


def test_ls_shows_how_sources_of_one_name_differ(root, tmp_path, capsys):
    def store(size, version, token="first"):
        source = styles.OneLine(root, transforms.Compose([transforms.Resize(size), transforms.RandomCrop(4)]))
        source.token = token
        cache = cached(source, directory=tmp_path / "cache", version=version)
        cache[0]
        cache.close()

    store(8, "a"), store(9, "a"), store(9, "b", "hunter2")
    assert main(["ls", str(tmp_path / "cache")]) == 0
    head, *rows = capsys.readouterr().out.splitlines()
    assert sorted(row[head.index("DIFFERS IN") :].partition(", token=#")[0] for row in rows if "OneLine" in row) == [
        "version='a', Resize.size=8",
        "version='a', Resize.size=9",
        "version='b', Resize.size=9",
    ]
    assert "hunter2" not in "".join(rows)
