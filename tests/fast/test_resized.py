"""A `Resize` behind the cache runs once for each image that comes straight from it."""

import random

import pytest
import torch
from drawn import noise, outcome
from torchvision import datasets, transforms
from torchvision.transforms import v2

from epochless import DataLoader, cached
from epochless._store.shm.segment import DIRTY

COUNT, PIXELS, RESIZED = 8, 90 * 120 * 3, 30 * 40 * 3


@pytest.fixture
def root(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(COUNT):
        noise(90, 120, seed=number).save(tmp_path / "a" / f"{number}.png")
    return tmp_path


def evaluation(*first, T=transforms):
    return T.Compose([*first, T.Resize(30), T.CenterCrop(24), T.PILToTensor()])


class Fold:
    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image, label = self.dataset[index]
        return self.transform(image), label


def with_transform(wrap, root, steps):
    library = pytest.importorskip("datasets")
    images = [{"bytes": path.read_bytes(), "path": None} for path in sorted(root.glob("a/*"))]
    table = library.Dataset.from_dict({"image": images}).cast_column("image", library.Image())
    return wrap(table.with_transform(lambda rows: {"x": [steps(image.convert("RGB")) for image in rows["image"]]}))


PLACES = {
    "around the cache": lambda wrap, root, steps: Fold(wrap(datasets.ImageFolder(root)), steps),
    "with_transform": with_transform,
}


def epochs(plain, ours, kernel_calls, count=3, workers=0):
    """Returns the resizes of the last one."""
    for seed in range(count):
        kernel_calls.clear()
        expected = outcome(list, torch.utils.data.DataLoader(plain, 4, num_workers=workers), seed=seed)
        assert expected[0] != "raised"
        assert outcome(list, DataLoader(ours, 4, num_workers=workers), seed=seed) == expected
    return kernel_calls["resize"]


@pytest.mark.parametrize("T", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("place", PLACES)
def test_wherever_it_is_called(place, T, root, kernel_calls):
    plain, ours = (PLACES[place](wrap, root, evaluation(T=T)) for wrap in (lambda it: it, cached))
    epochs(plain, ours, kernel_calls, workers=1)
    assert epochs(plain, ours, kernel_calls, count=2) <= 2  # checks


def test_a_new_file_and_a_new_size_show(root, kernel_calls):
    steps = evaluation()
    plain, ours = Fold(datasets.ImageFolder(root), steps), Fold(cached(datasets.ImageFolder(root)), steps)
    epochs(plain, ours, kernel_calls)
    noise(90, 120, seed=99).save(root / "a" / "3.png")
    epochs(plain, ours, kernel_calls)
    steps.transforms[0].size = 26
    assert epochs(plain, ours, kernel_calls) <= 2


@pytest.mark.parametrize(
    "first",
    [transforms.RandomCrop(80), transforms.ColorJitter(0.5), lambda image: image.rotate(random.random() * 90)],
    ids=["crop", "jitter", "own"],
)
def test_an_image_that_has_been_changed_is_not_kept(first, root, kernel_calls):
    steps, cache = evaluation(first), cached(datasets.ImageFolder(root))
    assert epochs(Fold(datasets.ImageFolder(root), steps), Fold(cache, steps), kernel_calls) == COUNT
    assert cache.stats().bytes < COUNT * PIXELS + RESIZED


def test_sizes_that_are_drawn_do_not_fill_the_memory(root, kernel_calls):
    def steps(image):
        return transforms.Compose([transforms.Resize(random.randint(24, 36)), *evaluation().transforms[1:]])(image)

    cache = cached(datasets.ImageFolder(root))
    epochs(Fold(datasets.ImageFolder(root), steps), Fold(cache, steps), kernel_calls, count=12)
    assert RESIZED < cache.stats().bytes - COUNT * PIXELS < 3 * COUNT * 36 * 48 * 3


def test_the_results_are_no_entries_and_go_with_those(root, kernel_calls):
    plain, cache, steps = datasets.ImageFolder(root), cached(datasets.ImageFolder(root)), evaluation()
    epochs(Fold(plain, steps), Fold(cache, steps), kernel_calls)
    cache._epochless_.tiered.segment.words[DIRTY] = 1  # as after a kill, so that they are counted anew
    assert (cache.stats().entries, cache.stats().bytes > COUNT * (PIXELS + RESIZED)) == (COUNT, True)
    cache.invalidate()
    assert cache.stats().bytes == 0
    assert epochs(Fold(plain, steps), Fold(cache, steps), kernel_calls, count=1) == COUNT


def test_files_that_keep_changing_leave_a_bounded_rest(root, kernel_calls):
    steps = transforms.Compose([transforms.Resize(80), transforms.PILToTensor()])
    plain, cache = datasets.ImageFolder(root), cached(datasets.ImageFolder(root))
    for turn in range(1, 5):
        for number in range(COUNT):
            noise(90, 120, seed=turn * COUNT + number).save(root / "a" / f"{number}.png")
        epochs(Fold(plain, steps), Fold(cache, steps), kernel_calls, count=2)
    assert COUNT * PIXELS < cache.stats().bytes < 2.1 * COUNT * PIXELS


def test_it_takes_only_spare_room_and_warns_of_nothing(root, kernel_calls):
    budget = COUNT * (PIXELS + 1000) + 3 * RESIZED
    cache, steps = cached(datasets.ImageFolder(root), memory=budget), evaluation()
    assert epochs(Fold(datasets.ImageFolder(root), steps), Fold(cache, steps), kernel_calls) > 2
    assert cache.stats().misses == COUNT
    assert COUNT * PIXELS < cache.stats().bytes <= budget
