"""Datasets whose two halves are tied together in a way that a careless cut would break."""

import random

import albumentations as A
import numpy as np
import pytest
import styles
import torch
from PIL import Image
from styles import COUNT
from support import assert_same, with_workers
from torch.utils.data import ConcatDataset, get_worker_info
from torchvision import transforms

from epochless import DataLoader, EpochlessWarning, cached


class Points:
    def __init__(self, root):
        self.paths, self.size, self.step, self.seed = styles.array_paths(root), 20, 0, None
        self.images, self.transform = styles.image_paths(root), styles.flips()

    def __len__(self):
        return COUNT


class SameDrawsForTheMask(Points):
    def __getitem__(self, i):
        image, mask = Image.open(self.images[i]), Image.open(self.images[i]).convert("L")
        state = torch.get_rng_state()
        image = self.transform(image)
        torch.set_rng_state(state)
        return image, self.transform(mask)


class SameCropForTheMask(Points):
    def __getitem__(self, i):
        image, mask = Image.open(self.images[i]), Image.open(self.images[i]).convert("L")
        box = transforms.RandomCrop.get_params(image, (8, 8))
        return [np.array(transforms.functional.crop(each, *box)) for each in (image, mask)]


class TwoNames(Points):
    def __getitem__(self, i):
        points = np.load(self.paths[i])
        target = {"points": points}
        points += np.random.rand()
        return target


class WarmsUp(Points):
    def __getitem__(self, i):
        self.step += 1
        points = np.load(self.paths[i])
        strength = min(1, self.step / 20)
        return points + strength * np.random.rand()


class SeededByTheWorker(Points):
    def __getitem__(self, i):
        points = np.load(self.paths[i])
        return points + np.random.RandomState((torch.initial_seed() + i) % 2**32).rand()


class SeededByWorkerInfo(Points):
    def __getitem__(self, i):
        points, info = np.load(self.paths[i]), get_worker_info()
        return points + np.random.default_rng(info.seed + i if info else i).random()


class MaskFollowsADraw(Points):
    def read_mask(self, i):
        return np.load(self.paths[i]) * self.sign

    def __getitem__(self, i):
        points = np.load(self.paths[i])
        self.sign = random.choice([-1, 1])
        mask = self.read_mask(i)
        return points * self.sign, mask


class View(Points):
    def __getitem__(self, i):
        points = np.load(self.paths[i])
        xy = points[..., :2]
        if random.random() < 0.2:
            xy *= -1
        return points


class SeedsFirst(Points):
    def __getitem__(self, i):
        np.random.seed((torch.initial_seed() + i) % 2**32)
        return np.random.rand()


class SeedOfTheWorker(Points):
    def __getitem__(self, i):
        return np.random.default_rng(get_worker_info().seed + i).random()


class TakesTurns(Points):
    def __getitem__(self, i):
        self.step = (self.step + 5) % 7
        return np.load(self.paths[self.step])


class Seeded(Points):
    def __getitem__(self, i):
        np.random.seed(i)
        return np.random.rand()


class Unsplit(Points):
    def __getitem__(self, i):
        return np.random.rand()


def three_epochs(dataset, loader_class, workers):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=3 * COUNT)
    loader = loader_class(dataset, 4, sampler=sampler, **with_workers(workers))
    return [*loader, *loader, *loader]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        SameDrawsForTheMask,
        SameCropForTheMask,
        TwoNames,
        WarmsUp,
        SeededByTheWorker,
        SeededByWorkerInfo,
        MaskFollowsADraw,
    ],
)
def test_these_are_cached_and_right(make, workers, root):
    cache = cached(make(root))
    assert_same(
        three_epochs(cache, DataLoader, workers), three_epochs(make(root), torch.utils.data.DataLoader, workers)
    )
    assert cache.stats().misses == COUNT


@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
@pytest.mark.parametrize("make", [View, SeedsFirst, SeedOfTheWorker, TakesTurns, Unsplit])
def test_these_are_uncached_and_right(make, root, without_calls):
    cache = cached(make(root))
    assert_same(three_epochs(cache, DataLoader, 2), three_epochs(make(root), torch.utils.data.DataLoader, 2))
    assert cache.stats().entries == 0


def test_the_warning_names_the_variables_that_share_memory(root, without_calls):
    with pytest.warns(EpochlessWarning, match="points and xy share memory"):
        cached(View(root))[0]


class SeedOfNone(Points):
    def __getitem__(self, i):
        return np.random.default_rng(self.seed).random()


class InAHelper(Points):
    def pick(self):
        return np.random.default_rng().random()

    def __getitem__(self, i):
        return self.pick()


@pytest.mark.filterwarnings("ignore:.* draws random numbers")
@pytest.mark.parametrize("make", [SeedOfNone, InAHelper, lambda root: ConcatDataset([Seeded(root), Unsplit(root)])])
def test_other_draws_are_not_frozen(make, root):
    cache = cached(make(root))
    list(DataLoader(cache, 4))
    assert cache[-1] != cache[-1]


class ThroughAPrivateMethod(Points):
    def __load(self, i):
        return np.load(self.paths[i])[0, : self.size]

    def __getitem__(self, i):
        points = self.__load(i)
        return points[random.randrange(self.size) :].sum(), len(points)


class ThroughAnAttribute(Points):
    def __init__(self, root):
        super().__init__(root)
        self.loader = self.from_npy

    def from_npy(self, i):
        return np.load(self.paths[i])[0, : self.size]

    def __getitem__(self, i):
        points = self.loader(i)
        return points[random.randrange(self.size) :].sum(), len(points)


class Inner(Points):
    def __getitem__(self, i):
        points = np.load(self.paths[i])
        return points[0, random.randrange(self.size)].sum()


class Outer(Points):
    def __init__(self, root):
        self.base = Inner(root)

    def __getitem__(self, i):
        size = int(self.base.size)
        return self.base[i], size


@pytest.mark.filterwarnings("ignore:.*changed, so its cache")
@pytest.mark.parametrize("make", [ThroughAPrivateMethod, ThroughAnAttribute, Outer])
def test_an_attribute_that_both_halves_read_is_part_of_the_identity(make, root):
    cache = cached(make(root))
    assert (cache[0][1], cache[0][1], cache.stats().hits) == (20, 20, 1)
    getattr(cache.dataset, "base", cache.dataset).size = 7
    assert cache[0][1] == 7


@pytest.mark.parametrize("steps", [lambda: [A.Resize(8, 8), A.Normalize()], lambda: [A.HorizontalFlip()]])
def test_albumentations_hits_in_the_next_run(steps, root, tmp_path):
    for misses in COUNT, 0:
        cache = cached(styles.Masks(root, A.Compose(steps())), directory=tmp_path / "cache")
        list(DataLoader(cache, 4))
        assert cache.stats().misses == misses
