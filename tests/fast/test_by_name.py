"""Albumentations' `Normalize` and `ToTensorV2` as one table, wherever their result goes."""

import sys

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from drawn import noise, outcome

from epochless import DataLoader, cached

COUNT = 6


class Subscript:
    def __init__(self, transform, mode="RGB", dtype=np.uint8):
        self.images = [noise(30 + at, 40, mode, at) for at in range(COUNT)]
        self.transform, self.dtype = transform, dtype

    def __len__(self):
        return COUNT

    def read(self, index):
        return np.array(self.images[index], self.dtype)

    def __getitem__(self, index):
        return self.transform(image=self.read(index))["image"], index


class WithMask(Subscript):
    def __getitem__(self, index):
        image = self.read(index)
        mask = image[..., 0] // 64
        if self.transform is not None:
            augmented = self.transform(image=image, mask=mask)
            image = augmented["image"]
            mask = augmented["mask"].long()
        return {"image": image, "mask": mask}


class Whole(Subscript):
    def __getitem__(self, index):
        return self.transform(image=self.read(index)), index


class Looks(Subscript):
    def __getitem__(self, index):
        augmented = self.transform(image=self.read(index))
        strides = [value.stride() for value in augmented.values()]
        return augmented["image"], torch.tensor(strides)


class Twice(Subscript):
    def __getitem__(self, index):
        augmented = self.transform(image=self.read(index))
        augmented["image"].mul_(2)
        return augmented["image"]


class EditsItsArray(Subscript):
    def __getitem__(self, index):
        array = self.read(index)[:24, :24].copy()
        image = self.transform(image=array)["image"]
        array[:] = 0
        return image


class DrawsFirst(Subscript):
    def __getitem__(self, index):
        return self.transform(image=self.read(torch.randint(COUNT, ()).item()))["image"]


def pipeline(*first, last=None, **options):
    steps = [*first, A.RandomCrop(24, 24), A.HorizontalFlip(), last or A.Normalize(), ToTensorV2()]
    return A.Compose(steps, seed=0, **options)


def compare(make, kernel_calls, between=lambda dataset: None):
    """Returns how many images of the last epoch went through the table, and how many of those straight into a batch."""
    plain, source = make(), make()
    ours = cached(source)
    for seed in range(3):
        if seed == 2:
            between(plain), between(source)
        assert outcome(ours.__getitem__, 1, seed=seed) == outcome(plain.__getitem__, 1, seed=seed)
        kernel_calls.clear()
        expected = outcome(list, torch.utils.data.DataLoader(plain, 3), seed=seed)
        assert expected[0] != "raised"
        assert outcome(list, DataLoader(ours, 3), seed=seed) == expected
    return kernel_calls["paint"] + kernel_calls["paint pixels"], kernel_calls["paint"]


@pytest.mark.parametrize("first", [[], [A.Resize(28, 28)]], ids=["random first", "fixed first"])
@pytest.mark.parametrize("style", [Subscript, WithMask, Whole, Looks, Twice])
def test_it_is_made_in_the_batch_only_if_no_code_sees_it(style, first, kernel_calls):
    fast, deferred = compare(lambda: style(pipeline(*first)), kernel_calls)
    assert fast >= COUNT - 2
    assert bool(deferred) == (style in (Subscript, WithMask))


def test_an_array_that_is_edited_afterwards(kernel_calls):
    assert compare(
        lambda: EditsItsArray(A.Compose([A.Rotate(p=0.1), A.Normalize(), ToTensorV2()], seed=0)), kernel_calls
    )[1]


def test_a_dataset_that_draws_first_gives_the_plain_batches(kernel_calls):
    with pytest.warns(match="draw"):
        compare(lambda: DrawsFirst(pipeline()), kernel_calls)


class Brighter(A.Normalize):
    def apply(self, img, **params):
        return super().apply(img, **params) + img.mean()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Subscript(pipeline(last=A.Normalize(normalization="min_max"))),
        lambda: Subscript(pipeline(last=A.Normalize(p=0.5)), dtype=np.float32),
        lambda: Subscript(pipeline(last=Brighter())),
        lambda: Subscript(pipeline(), dtype=np.float32),
        lambda: Subscript(pipeline(last=A.Normalize(0.5, 0.2)), mode="L"),
    ],
    ids=["by image", "by chance", "subclass", "floats", "grey"],
)
def test_what_is_no_table_of_bytes_runs_as_it_is(make, kernel_calls):
    assert compare(make, kernel_calls) == (0, 0)


def halving(real):
    def patched(*args, **kwargs):
        result = real(*args, **kwargs)
        return result / 2 if isinstance(result, np.ndarray) else result | {"image": result["image"] / 2}

    return patched


@pytest.mark.parametrize("name", ["__call__", "postprocess", "normalize"])
def test_a_patch_of_the_library_runs(name, kernel_calls, monkeypatch):
    assert compare(lambda: Subscript(pipeline()), kernel_calls)[1]
    owner = sys.modules[A.Normalize.__module__] if name == "normalize" else A.Compose
    monkeypatch.setattr(owner, name, halving(getattr(owner, name)))
    assert compare(lambda: Subscript(pipeline()), kernel_calls) == (0, 0)


def test_a_patch_of_one_pipeline_runs(kernel_calls):
    def patch(dataset):
        dataset.transform.postprocess = halving(lambda data: data)

    assert compare(lambda: Subscript(pipeline()), kernel_calls, patch) == (0, 0)


def test_an_edit_of_its_numbers_shows(kernel_calls):
    def edit(dataset):
        dataset.transform.transforms[-2].mean_np[0] = 7

    assert compare(lambda: Subscript(pipeline()), kernel_calls, edit)[1]
