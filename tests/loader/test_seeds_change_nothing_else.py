"""`seed=` keeps equal generators equal, and gives the same batches with and without a cache."""

import random

import numpy as np
import pytest
import torch
from support import assert_same, with_workers
from torch.utils.data import BatchSampler, ConcatDataset, Subset

from epochless import DataLoader, cached

pytestmark = pytest.mark.filterwarnings("ignore:.*draws random numbers")


class Draws:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        if isinstance(self.generator, torch.Generator):
            return torch.rand((), generator=self.generator).item()
        return self.generator.random()


class Seedable(Draws):
    def set_random_state(self, seed):
        self.generator = np.random.RandomState(seed)


class Three:
    """The first draws once more than its equal, so that their states part in every batch."""

    def __init__(self, make):
        self.steps, self.scale = [make(47), make(47), make(48)], 1

    def __len__(self):
        return 8

    def __getitem__(self, index):
        drawn = [step() * self.scale for step in self.steps]
        if index % 2:
            self.steps[0]()
        return torch.tensor(drawn)


MAKERS = {
    "RandomState": lambda seed: Draws(np.random.RandomState(seed)),
    "Generator": lambda seed: Draws(np.random.default_rng(seed)),
    "random": lambda seed: Draws(random.Random(seed)),
    "torch": lambda seed: Draws(torch.Generator().manual_seed(seed)),
    "a transform": lambda seed: Seedable(np.random.RandomState(seed)),
}


def epochs(dataset, edit=lambda: None, **options):
    with DataLoader(dataset, 2, seed=0, **options) as loader:
        return torch.cat([*loader, *(edit(), loader)[1]])


@pytest.mark.parametrize("name", MAKERS)
def test_equal_generators_stay_equal_also_after_an_edit(name):
    found = []
    for options in {}, with_workers(2, persistent=True):
        dataset = Three(MAKERS[name])
        found.append(epochs(dataset, lambda: setattr(dataset, "scale", 2), **options))  # noqa: B023
    assert_same(*found)
    first, second, third = found[0].T.tolist()
    assert (first == second, len({*first, *third})) == (True, 32)


@pytest.mark.parametrize("name", ["Generator", "a transform"])
@pytest.mark.parametrize("nest", [lambda it: it, lambda it: Subset(it, range(8)), lambda it: ConcatDataset([it])])
def test_a_cache_changes_no_seed(name, nest):
    expected = epochs(nest(Three(MAKERS[name])))
    assert_same(epochs(nest(cached(Three(MAKERS[name])))), expected)
    assert_same(epochs(cached(nest(Three(MAKERS[name])))), expected)


class Pairs:
    def __init__(self, path, for_image, for_mask=None):
        self.path, self.for_image, self.for_mask, self.rows = path, for_image, for_mask, 40

    def __len__(self):
        return 32

    def __getitem__(self, index):
        image = np.load(self.path)
        if self.for_mask is None:
            return self.for_image(image=image, mask=image[: self.rows])["image"]
        return np.stack([self.for_image(image=image)["image"], self.for_mask(image=image)["image"]])


@pytest.fixture
def albumentations(monkeypatch, tmp_path):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    np.save(tmp_path / "a.npy", np.arange(1600, dtype=np.float32).reshape(40, 40))
    return pytest.importorskip("albumentations")


def test_two_pipelines_from_one_seed_agree_while_their_steps_draw_apart(albumentations, tmp_path):
    def flips():
        return albumentations.Compose([albumentations.HorizontalFlip(), albumentations.VerticalFlip()], seed=1)

    found = epochs(Pairs(tmp_path / "a.npy", flips(), flips()))
    assert (torch.equal(found[:, 0], found[:, 1]), len(set(found[:, 0, 0, 0].tolist()))) == (True, 4)


def test_seeding_a_pipeline_is_no_edit_and_the_cache_hides_none_of_its_checks(albumentations, tmp_path):
    def make():
        steps = [albumentations.Resize(16, 16), albumentations.RandomCrop(8, 8)]
        return Pairs(tmp_path / "a.npy", albumentations.Compose(steps))

    assert_same(epochs(cache := cached(make())), epochs(make()))
    assert cache.stats().bytes < 32 * 4000
    (other := make()).rows = 30
    with pytest.raises(ValueError, match="Height and Width"):
        epochs(cached(other))


class Rebalancing(BatchSampler):
    def __init__(self, rank):
        super().__init__(range(rank, 8, 2), 2, False)
        self.rank = rank


class DealsNothing(BatchSampler):
    def __init__(self, inner):
        self.batch_sampler, self.process_index, self.num_processes = inner, 0, 1

    def __iter__(self):
        return iter(self.batch_sampler)


def test_ranks_draw_apart_where_an_inner_sampler_deals(monkeypatch):
    drawn = set()
    for rank in 0, 1:
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        loader = DataLoader(Three(MAKERS["random"]), batch_sampler=DealsNothing(Rebalancing(rank)), seed=0)
        drawn.add(next(iter(loader))[0, 0].item())
    assert len(drawn) == 2


def test_an_exact_resume_at_any_step_with_torchdatas_sampler_gives_no_warning():
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def build():
        return DataLoader(range(16), 2, sampler=samplers.StatefulDistributedSampler(range(16), 2, 0, seed=5))

    expected = list(build().steps(14))
    for cut in range(1, 14):
        found = list((first := build()).steps(cut))
        (second := build()).load_state_dict(first.state_dict())
        assert_same(found + list(second.steps(until=14)), expected)
