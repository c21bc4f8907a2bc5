"""The fast forms follow edits, step aside for patched code, and never show a torn entry."""

import multiprocessing
import sys
import threading

import drawn
import numpy as np
import pytest
import torch
from drawn import Known, Own, noise, outcome
from support import with_workers
from torchvision import models, transforms
from torchvision.transforms import functional, v2

from epochless import DataLoader, EpochlessWarning, cached
from epochless._fast import catalogue, draws, loading
from epochless._system import rng as _rng

every_style = pytest.mark.parametrize("style", [Known, Own])


def recipe(T=transforms):
    as_floats = [T.ToTensor()] if T is transforms else [T.ToImage(), T.ToDtype(torch.float32, scale=True)]
    return T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), *as_floats, T.Normalize([0.5] * 3, [0.2] * 3)])


def small_recipe():
    return transforms.Compose([transforms.RandomCrop(16, 2), transforms.RandomHorizontalFlip(), transforms.ToTensor()])


def photos(height=40, width=50):
    return [noise(height, width, seed=seed) for seed in range(12)]


def assert_as_plain(cache, **options):
    expected = outcome(list, torch.utils.data.DataLoader(cache.dataset, 4, **options))
    assert expected[0] != "raised"
    assert outcome(list, DataLoader(cache, 4, **options)) == expected


@every_style
@pytest.mark.parametrize("steps", [recipe, lambda: recipe(v2), small_recipe], ids=["v1", "v2", "small"])
def test_workers_give_torchs_batches(style, steps):
    cache = cached(style(photos(), steps()))
    for _ in range(2):
        assert_as_plain(cache, shuffle=True, num_workers=2)
    assert cache.stats().misses == 12


def test_spawned_workers_give_torchs_batches():
    cache = cached(torch.utils.data.ConcatDataset([Known(photos(), recipe()), Own(photos(), recipe(v2))]))
    expected = outcome(list, torch.utils.data.DataLoader(cache.dataset, 4, num_workers=1))
    assert outcome(list, DataLoader(cache, 4, **with_workers(1, "spawn"))) == expected


@every_style
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("options", [{}, {"interpolation": "random", "re_prob": 0.5, "auto_augment": "rand-m9"}])
def test_timms_transforms(style, training, options, kernel_calls):
    data = pytest.importorskip("timm.data")
    cache = cached(style(photos(), data.create_transform(24, is_training=training, **(options if training else {}))))
    for _ in range(2):
        kernel_calls.clear()
        assert_as_plain(cache)
    assert kernel_calls["paint"] >= 3
    assert kernel_calls["resize"] >= 11 * training


EDITS = {
    "size": lambda steps: setattr(steps[0], "size", (10, 14)),
    "scale": lambda steps: setattr(steps[0], "scale", (0.9, 1.0)),
    "filter": lambda steps: setattr(steps[0], "interpolation", transforms.InterpolationMode.BICUBIC),
    "probability": lambda steps: setattr(steps[1], "p", 1.0),
    "one mean in place": lambda steps: steps[-1].mean.__setitem__(1, 0.1),
    "a step less": lambda steps: steps.pop(1),
    "a step more": lambda steps: steps.insert(1, transforms.RandomVerticalFlip()),
}


@every_style
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_takes_effect_in_running_workers(style, edit):
    cache = cached(style(photos(), recipe()))
    with DataLoader(cache, 4, seed=0, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        edit(cache.transform.transforms)
        uncached = DataLoader(cache.dataset, 4, seed=0)
        list(uncached)
        assert drawn.described(list(loader)) == drawn.described(list(uncached))
    assert cache.stats().misses == 12


def test_a_setting_that_changes_with_each_sample_costs_few_checks(monkeypatch):
    class Sized(Own):
        def __getitem__(self, index):
            image = self.images[index % 12].copy()
            self.transform.transforms[0].size = (int(torch.randint(4, 300, ())), 5)
            return self.transform(image)

    monkeypatch.setattr(catalogue, "_LOOKUPS_PER_CHECK", 100)
    monkeypatch.setattr(catalogue, "_CHECKS_AT_ONCE", 8)
    monkeypatch.setattr(catalogue, "_known", catalogue._Catalogue())
    plain, cache = Sized(photos(), recipe()), cached(Sized(photos(), recipe()))
    for seed in range(100):
        assert outcome(cache.__getitem__, seed % 12, seed=seed) == outcome(plain.__getitem__, seed % 12, seed=seed)
    assert 8 <= len(catalogue._known.forms) <= 16


def rarely_black(self, image):
    return image.point(lambda value: 0) if torch.rand(1) < 0.1 else image


PATCHES = {
    "a method": lambda patch, steps: patch.setattr(transforms.RandomHorizontalFlip, "forward", rarely_black),
    "a function": lambda patch, steps: patch.setattr(functional, "hflip", lambda image: image.rotate(5)),
    "one library function for another": lambda patch, steps: patch.setattr(functional, "hflip", functional.vflip),
    "the draw": lambda patch, steps: patch.setattr(type(steps[0]), "get_params", staticmethod(lambda *_: (1, 2, 9, 9))),
    "an instance's method": lambda patch, steps: patch.setattr(steps[1], "forward", functional.vflip),
    "a hook": lambda patch, steps: steps[-1].register_forward_hook(lambda step, given, result: result.flip(1)),
    "not elementwise": lambda patch, steps: patch.setattr(functional, "normalize", lambda x, *_: x - x.mean()),
    "Compose": lambda patch, steps: patch.setattr(transforms.Compose, "__call__", lambda _, image: steps[2](image)),
    "the default dtype": lambda patch, steps: torch.set_default_dtype(torch.float64),
}


@every_style
@pytest.mark.parametrize("when", ["before", "after a pass"])
@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_changed_behaviour_is_followed(style, patch, when, monkeypatch):
    dataset = style(photos(), recipe())
    try:
        if when == "before":
            patch(monkeypatch, dataset.transform.transforms)
        cache = cached(dataset)
        assert_as_plain(cache)
        if when != "before":
            patch(monkeypatch, dataset.transform.transforms)
        assert_as_plain(cache)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_step_that_fails_its_check_runs_as_it_is_and_the_others_stay_fast(monkeypatch, kernel_calls):
    monkeypatch.setattr(functional, "hflip", functional.vflip)
    cache = cached(Known(photos(), recipe()))
    text = cache.explain()
    assert "8-bit image: RandomResizedCrop, ToTensor, Normalize." in text
    assert "hooks or code: RandomHorizontalFlip." in text
    kernel_calls.clear()
    assert_as_plain(cache)
    assert kernel_calls["resize"] == 12


def test_explain_says_what_numba_would_gain(without_numba):
    assert (
        "With Numba, RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize would"
        in cached(Own(photos(), recipe())).explain()
    )


def invalidate_until(cache, started, stop):
    while not stop.is_set():
        cache.invalidate([1, 6, 7]), cache.invalidate()
        started.set()


@pytest.mark.parametrize(("size", "steps"), [((160, 160), recipe), ((40, 40), small_recipe)], ids=["each", "together"])
def test_invalidating_during_reads_gives_no_wrong_pixel(size, steps):
    cache, fork = cached(Known(photos(*size), steps())), multiprocessing.get_context("fork")
    expected = outcome(list, torch.utils.data.DataLoader(cache.dataset, 12))
    started, stop = fork.Event(), fork.Event()
    process = fork.Process(target=invalidate_until, args=(cache, started, stop))
    process.start()
    try:
        assert started.wait(60)
        loader = DataLoader(cache, 12)
        while cache.stats().misses < 600:
            assert outcome(list, loader) == expected
    finally:
        stop.set()
        process.join()


@pytest.mark.parametrize("steps", [recipe, small_recipe], ids=["each", "together"])
def test_an_invalidation_between_finding_and_copying_draws_nothing_twice(steps, monkeypatch):
    cache = cached(Known(photos(), steps()))
    assert_as_plain(cache)
    store = cache._epochless_.tiered.store
    find, turns = store.find, iter(range(99))

    def find_and_lose(keys):
        found = find(keys)
        if next(turns) % 3 == 0:
            store.clear()
        return found

    monkeypatch.setattr(store, "find", find_and_lose)
    assert_as_plain(cache)
    assert cache.stats().misses > 12


def test_a_check_never_runs_beside_the_main_threads_draws():
    cache = cached(Known(photos(), recipe()))
    cache.transform.transforms[0].size = (11, 29)
    before, found = len(catalogue._known.forms), []
    thread = threading.Thread(target=lambda: found.append(cache[0][0].shape))
    thread.start(), thread.join()
    assert (found, len(catalogue._known.forms)) == ([(3, 11, 29)], before)


@every_style
def test_entries_serve_any_later_transform(style):
    cache = cached(style(photos(), recipe()))
    assert_as_plain(cache)
    for transform in None, lambda image: functional.to_tensor(functional.hflip(image)), recipe(v2):
        cache.transform = transform
        assert outcome(cache.__getitem__, 3) == outcome(cache.dataset.__getitem__, 3)
        assert outcome(list, DataLoader(cache, 4)) == outcome(list, torch.utils.data.DataLoader(cache.dataset, 4))
    assert cache.stats().misses == 12


def test_the_cache_holds_little_more_than_the_pixels():
    cache = cached(Known(photos(32, 32), small_recipe()))
    list(cache)
    assert cache.stats().bytes <= 1.1 * 12 * 32 * 32 * 3


def test_kept_batches_are_not_written_over():
    steps = transforms.Compose([transforms.RandomResizedCrop(300), transforms.ToTensor()])
    cache = cached(Known(photos() * 4, steps))
    torch.manual_seed(0)
    expected = [images[1, 1] for images, _ in torch.utils.data.DataLoader(cache.dataset, 4)][::3]
    torch.manual_seed(0)
    kept = [images[1, 1].numpy() for at, (images, _) in enumerate(DataLoader(cache, 4)) if at % 3 == 0]
    assert all((found == wanted.numpy()).all() for found, wanted in zip(kept, expected, strict=True))


@pytest.mark.parametrize("ratio", [(3 / 4, 4 / 3), (1, 1), [0.1, 0.2], (2, 7)])
def test_boxes_are_torchvisions(ratio):
    boxes, sizes = draws.Boxes((0.08, 1), ratio), np.random.default_rng(0).integers(10, 5000, (300, 2)).tolist()
    images = [torch.zeros(()).expand(3, *size) for size in sizes]
    expected = outcome(lambda: [transforms.RandomResizedCrop.get_params(image, (0.08, 1), ratio) for image in images])
    assert outcome(lambda: [boxes.draw(*size, draws.Draws()) for size in sizes]) == expected


@pytest.mark.parametrize("antialias", [True, None, False])
def test_bytes_that_shrink_a_lot(antialias):
    steps = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(64, antialias=antialias), v2.ToPureTensor()])
    assert_as_plain(cached(Known(photos(200, 300), steps)))


@every_style
@pytest.mark.parametrize("weights", ["ResNet50_Weights", "EfficientNet_B0_Weights"])
def test_a_models_own_preset(style, weights, kernel_calls):
    preset = getattr(models, weights).DEFAULT.transforms(crop_size=20, resize_size=23)
    cache = cached(style([*photos(), noise(90, 11), noise(30, 30).convert("L").convert("RGB")], preset))
    for size in [20], [26]:
        preset.crop_size = size
        assert_as_plain(cache)
        kernel_calls.clear()
        assert_as_plain(cache)
        assert kernel_calls["paint"] + kernel_calls["resize"] >= 14


def test_a_pipeline_that_is_chosen_by_a_key(kernel_calls):
    class Phases(Own):
        phase = "train"

        def __getitem__(self, index):
            image = self.images[index].copy()
            return self.transform[self.phase](image)

    cache = cached(Phases(photos(), {"train": recipe(), "other": lambda image: torch.tensor(image.size)}))
    assert_as_plain(cache)
    kernel_calls.clear()
    assert_as_plain(cache)
    assert kernel_calls["resize"] >= 11
    cache.phase = "other"
    assert_as_plain(cache)


def test_a_step_that_edits_a_later_one():
    crop = transforms.CenterCrop(8)

    def choose_a_size(image):
        crop.size = (int(torch.randint(3, 9, ())), 5)
        return image

    plain = Known(photos(), transforms.Compose([choose_a_size, crop, transforms.ToTensor()]))
    cache = cached(plain)
    for seed in range(12):
        assert outcome(cache.__getitem__, 0, seed=seed) == outcome(plain.__getitem__, 0, seed=seed)


def test_a_check_leaves_the_global_generators_to_other_threads(monkeypatch):
    monkeypatch.setattr(catalogue, "_known", catalogue._Catalogue())
    monkeypatch.delattr(_rng, "set_state")
    before = _rng.mark(_rng.GLOBAL)
    steps = [
        *recipe().transforms,
        *recipe(v2).transforms,
        transforms.RandomCrop(7, 2),
        v2.RandomErasing(1, value="random"),
    ]
    assert all(map(catalogue.fast_form, steps))
    assert _rng.mark(_rng.GLOBAL) == before


def test_a_broken_numba_costs_a_warning(monkeypatch):
    monkeypatch.delattr("numba.config")
    monkeypatch.setattr(loading, "_state", loading._State())
    with pytest.warns(EpochlessWarning, match="Numba could not be loaded"):
        assert not loading.has_kernels()


def test_a_child_that_was_forked_during_the_import_does_without(monkeypatch):
    monkeypatch.setattr(loading, "_state", loading._State())
    loading._state.is_importing = True
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(7 + loading.has_kernels(wait=True)))
    child.start(), child.join()
    assert child.exitcode == 7
