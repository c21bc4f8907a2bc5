"""The fixed steps at the start of a `Compose` are cached too."""

import albumentations as A
import numpy as np
import pytest
import styles
import torch
from styles import COUNT
from support import assert_same, with_workers
from torchvision import datasets, transforms
from torchvision.transforms import v2

from epochless import DataLoader, cached
from epochless._cache import options
from epochless._plan.plan import make_plan

FULL = 24 * 32 * 3  # bytes of a decoded file


def v1_steps(size, random=True):
    flip = [transforms.RandomHorizontalFlip()] * random
    rest = [transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]
    return transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), *flip, *rest])


def v2_steps(size, random=True):
    flip = [v2.RandomHorizontalFlip()] * random
    return v2.Compose([v2.PILToTensor(), v2.Resize((size, size)), *flip, v2.ToDtype(torch.float32, scale=True)])


def albumentations_steps(size, random=True):
    return A.Compose([A.Resize(size, size), *[A.HorizontalFlip()] * random, A.Normalize()], seed=0)


def monai_steps(size, random=True):
    from monai import transforms as M

    steps = [M.LoadImaged("image"), M.CenterSpatialCropd("image", (size, 3)), *[M.RandFlipd("image", 0.5)] * random]
    return M.Compose([*steps, M.ToNumpyd("image")]).set_random_state(0)


def folder(root, transform):
    return datasets.ImageFolder(root / "images", transform)


PIPELINES = {
    "v1": (styles.OneLine, v1_steps),
    "v2": (styles.Method, v2_steps),
    "v1 in a folder": (folder, v1_steps),
    "v2 in a folder": (folder, v2_steps),
    "Albumentations": (styles.Masks, albumentations_steps),
    "MONAI": (styles.monai_dataset, monai_steps),
}
every_pipeline = pytest.mark.parametrize(("make", "steps"), PIPELINES.values(), ids=PIPELINES)


def one_pass(dataset):
    torch.manual_seed(0)
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("random", [True, False], ids=["training", "validation"])
@every_pipeline
def test_only_the_smaller_form_is_held(make, steps, random, root):
    plain, cache = make(root, steps(8, random)), cached(make(root, steps(8, random)))
    for _ in range(3):
        assert_same(one_pass(cache), one_pass(plain))
    assert (cache.stats().misses, cache.stats().hits) == (COUNT, 2 * COUNT)
    if steps is monai_steps:  # its metadata outweighs these arrays
        assert "CenterSpatialCropd" in cache.explain().partition("[cache]")[0]
    else:
        assert cache.stats().bytes < COUNT * FULL / 2


def test_a_step_that_makes_the_sample_larger_runs_on_every_read(root):
    cache = cached(styles.OneLine(root, v1_steps(64, random=False)))
    assert_same(one_pass(cache), one_pass(cache.dataset))
    assert cache.stats().bytes < COUNT * FULL * 1.5


@every_pipeline
def test_a_size_that_changes_every_epoch_costs_one_reload(make, steps, root):
    plain, cache = make(root, steps(8)), cached(make(root, steps(8)))
    for size in 8, 12, 16, 20, 8:
        plain.transform, cache.transform = steps(size), steps(size)
        assert_same(one_pass(cache), one_pass(plain))
    assert cache.stats().misses == 2 * COUNT


@pytest.mark.parametrize("make", [styles.OneLine, folder])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_that_is_edited_in_place_gives_no_old_sample(make, workers, root):
    cache = cached(make(root, v1_steps(8, random=False)))
    steps = cache.transform.transforms
    edits = [
        lambda: setattr(steps[1], "size", (4, 4)),
        lambda: steps.__setitem__(0, transforms.Resize(6)),
        lambda: steps.insert(0, transforms.Grayscale()),
        lambda: setattr(cache, "transform", transforms.PILToTensor()),
    ]
    with DataLoader(cache, 4, **with_workers(workers, persistent=True)) as loader:
        list(loader)
        for edit in edits:
            edit()
            assert_same(list(loader), list(torch.utils.data.DataLoader(cache.dataset, 4)))


@every_pipeline
def test_other_random_steps_keep_the_cache(make, steps, root):
    cache = cached(make(root, steps(8)))
    one_pass(cache)
    cache.transform = steps(8, random=False)
    assert_same(one_pass(cache), one_pass(make(root, steps(8, random=False))))
    assert cache.stats().misses == COUNT


def test_an_attribute_that_only_the_uncached_part_reads_is_no_part_of_the_identity(root, tmp_path):
    first = cached(styles.OneLine(root, styles.flips()), directory=tmp_path / "cache")
    one_pass(first)
    first.labels[3], first.labels = 70, list(np.array(first.labels) * 2)
    assert (first[3][1], first[4][1], first.stats().misses) == (6, 8, COUNT)
    second = cached(first.dataset, directory=tmp_path / "cache")
    assert_same(one_pass(second), one_pass(first.dataset))
    assert second.stats().misses == 0


def test_explain_names_the_stages_the_reason_and_the_size(root):
    before, text = torch.get_rng_state(), cached(styles.Frame(root, v1_steps(8)), memory="1MB").explain()
    once, every_time = text.split("[cache]")
    assert 'Image.open(row.path).convert("RGB")' in once and "self.tfms: Resize, CenterCrop" in once
    assert "in front of RandomHorizontalFlip, which may be random" in every_time
    assert "self.tfms: RandomHorizontalFlip, ToTensor, Normalize" in every_time
    assert "for 12 samples" in text and "It fits in the budget of 1 MB" in text
    assert torch.equal(torch.get_rng_state(), before)
    text = cached(folder(root, v1_steps(20, random=False)), memory="8kB").explain()
    assert "in front of ToTensor, which would make the sample larger" in text and "% of it fits" in text


class Preset:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, image):
        return self.steps(image)


@pytest.mark.parametrize("make", [styles.OneLine, folder])
def test_a_pipeline_inside_a_preset_is_cached_as_a_bare_one_is(make, root):
    plain, cache = make(root, Preset(v1_steps(8))), cached(make(root, Preset(v1_steps(8))))
    for _ in range(2):
        assert_same(one_pass(cache), one_pass(plain))
    assert cache.stats().bytes < COUNT * FULL / 2
    plain.transform.steps, cache.transform.steps = v1_steps(12), v1_steps(12)
    assert_same(one_pass(cache), one_pass(plain))


@pytest.mark.parametrize("make", [styles.OneLine, folder])
def test_entries_that_have_not_been_through_a_presets_steps_still_hit(make, root, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("epochless._fast.presets.opened", lambda value: value)
        one_pass(cached(make(root, Preset(v1_steps(8))), directory=tmp_path / "cache"))
    cache = cached(make(root, Preset(v1_steps(8))), directory=tmp_path / "cache")
    assert_same(one_pass(cache), one_pass(cache.dataset))
    assert cache.stats().misses == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_a_costly_step_is_cached_though_it_makes_the_sample_larger(workers, tmp_path):
    from monai import data
    from monai import transforms as M

    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(np.random.rand(40, 40, 40).astype("f4"), np.eye(4)), path := tmp_path / "a.nii.gz")

    def make():
        steps = [M.LoadImaged("x"), M.EnsureChannelFirstd("x"), M.CropForegroundd("x", "x"), M.Spacingd("x", [0.9] * 3)]
        return data.Dataset([{"x": path}] * 3, M.Compose([*steps, M.RandFlipd("x", 1, 0), M.ToNumpyd("x")]))

    loader = DataLoader(cache := cached(make()), 3, num_workers=workers)
    for _ in range(3):
        assert_same(next(iter(loader))["x"][0].numpy(), make()[0]["x"])
    assert cache.stats().misses == 3
    assert cache.stats().bytes > 3 * 4 * 44**3


@every_pipeline
def test_nothing_is_planned_again_unless_something_has_changed(make, steps, root, monkeypatch):
    loader, plans = DataLoader(cache := cached(make(root, steps(8, random=False))), 4, collate_fn=list), []
    list(loader)
    monkeypatch.setattr(options, "make_plan", lambda *args: plans.append(args) or make_plan(*args))
    list(loader), list(loader)
    assert not plans
    cache.transform = steps(8)
    list(loader)
    assert plans
