"""Exact forms of operations: their arithmetic at full size, and that they are reached from any caller."""

import functools
import os
import random

import drawn
import numpy as np
import pytest
import torch
from drawn import outcome
from PIL import Image, ImageEnhance, ImageFilter
from torch.utils.data import Subset
from torchvision import datasets, transforms
from torchvision.transforms import functional, v2

from epochless import DataLoader, cached
from epochless._calls import following, serving
from epochless._codec import images
from epochless._fast import catalogue, checks, operations, passes

ROUNDS = int(os.environ.get("PIPELINES", 120)) // 12

pytestmark = [pytest.mark.skipif(not passes.ROUNDS_AS_WE_DO, reason="x86-64 only"), pytest.mark.timeout(180 + ROUNDS)]


def waiting(image):
    return images.waiting_image(images.Array(images.pixels_of(image)), image.mode, image.size, dict(image.info))


def test_every_operation_agrees_with_the_installed_pillow_and_torchvision():
    names = [name for name in operations._BY_NAME if "gaussian" not in name]
    assert [name for name in names if not operations.check(name)] == []
    assert len(names) > 20


def test_the_hue_of_every_colour(kernel_calls):
    colours = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    image = Image.fromarray(colours.copy())
    assert serving.call(functional.adjust_hue, image, -0.13).tobytes() == functional.adjust_hue(image, -0.13).tobytes()
    assert kernel_calls["turn_hue"]


@pytest.mark.parametrize("T", [transforms, v2], ids=["v1", "v2"])
def test_the_grey_of_every_colour_in_a_tensor(T, kernel_calls):
    colours = torch.arange(2**24, dtype=torch.int32).view(torch.uint8).view(4096, 4096, 4).permute(2, 0, 1)[:3]
    image, adjust = colours.contiguous(), T.functional.adjust_saturation
    assert torch.equal(serving.call(adjust, image, 0.0), adjust(image, 0.0))
    assert kernel_calls["tensor mix"]


def affine(T, interpolation):
    return T.RandomAffine(180, (0.4, 0.4), (0.3, 3), (-40, 40, -40, 40), interpolation, (9, 8, 7))


def on_bytes(T, *steps):
    """In both layouts."""
    return T.Compose([T.PILToTensor(), T.RandomApply([torch.Tensor.contiguous]), *steps])


STEPS = {
    "blur": lambda T: lambda image: image.filter(ImageFilter.GaussianBlur(random.choice([2, 9]) * random.random())),
    "blend": lambda T: T.ColorJitter(1, 1, 1),
    "smooth": lambda T: lambda image: ImageEnhance.Sharpness(image).enhance(3 * random.random()),
    "histogram": lambda T: T.RandomEqualize(1),
    "warp_nearest": lambda T: affine(T, T.InterpolationMode.NEAREST),
    "warp": lambda T: T.RandomChoice([affine(T, each) for each in drawn.FILTERS[2:4]]),
    "tensor turn_hue": lambda T: T.Compose([T.PILToTensor(), T.ColorJitter(hue=0.5)]),
    "tensor mix": lambda T: on_bytes(T, T.ColorJitter(1, 1, 1), T.RandomAdjustSharpness(1.7)),
    "paint": lambda T: on_bytes(
        T, T.RandomSolarize(99.5), T.ColorJitter(0.9), T.RandomAutocontrast(), T.RandomEqualize()
    ),
    "tensor normalize": lambda T: (
        lambda image: T.functional.normalize(functional.to_tensor(image), [0.4] * 3, (0.2, 0.3, 1))
    ),
    "tensor blur": lambda T: T.Compose([T.Resize((96, 80)), T.GaussianBlur(23, (0.1, 5))]),
}


@pytest.mark.parametrize("T", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("kernel", STEPS)
def test_at_full_size(kernel, T, kernel_calls):
    step, draw = STEPS[kernel](T), random.Random(0)
    for seed in range(ROUNDS):
        image = drawn.noise(draw.randint(30, 400), draw.randint(30, 400), seed=seed)
        assert outcome(serving.call, step, waiting(image), seed=seed) == outcome(step, image, seed=seed)
    assert kernel_calls[kernel] >= ROUNDS // 2 or (kernel == "tensor blur" and not torch.backends.mkldnn.is_available())


def test_a_convolution_in_another_order_is_left_alone(monkeypatch, kernel_calls):
    image, blur = functional.pil_to_tensor(drawn.noise(70, 71)), v2.GaussianBlur(9, 2.0)
    serving.call(blur, image[:, 1:].contiguous())
    real = v2.functional._misc.conv2d
    monkeypatch.setattr(
        v2.functional._misc, "conv2d", lambda x, w, groups: real(x.double(), w.double(), groups=groups).float()
    )
    kernel_calls.clear()
    assert all(torch.equal(serving.call(blur, image), blur(image)) for _ in range(3))
    assert not kernel_calls["tensor blur"]


def test_an_operation_that_the_library_does_otherwise_is_left_alone(monkeypatch):
    monkeypatch.setattr(operations, "_agrees", {}), monkeypatch.setattr(following, "_forms", {})
    monkeypatch.setattr(catalogue, "_known", catalogue._Catalogue())
    monkeypatch.setattr(Image.core, "blend", lambda first, second, alpha: second.copy())
    step, image = transforms.ColorJitter(0.5), drawn.noise(30, 30)
    assert outcome(serving.call, step, waiting(image)) == outcome(step, image)


def jitter(T=transforms):
    return T.Compose([T.RandomResizedCrop(24), T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.9), T.ToTensor()])


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image) for _ in range(2)], type(image) is Image.Image


class WithMask(drawn.Own):
    def __getitem__(self, index):
        image, mask = self.images[index].convert("RGB"), self.images[index].convert("L")
        if self.transform is not None:
            return self.transform(image, mask)
        size = random.randint(20, 30)
        image, mask = (
            functional.resize(image, size),
            functional.resize(mask, size, functional.InterpolationMode.NEAREST),
        )
        image = functional.adjust_contrast(functional.center_crop(image, 16), random.random())
        return functional.to_tensor(image), np.array(functional.hflip(functional.center_crop(mask, 16)))


class BuildsItsSteps(drawn.Own):
    def __getitem__(self, index):
        image = self.images[index].copy()
        return transforms.Compose([transforms.RandomCrop(20), transforms.ColorJitter(0.3), transforms.ToTensor()])(
            image
        )


class Fold(drawn.Own):
    def __getitem__(self, index):
        image, label = self.images[index]
        return self.transform(image), label


class DrawsFirst(datasets.ImageFolder):
    def __getitem__(self, index):
        return self.transform(self.loader(random.choice(self.samples)[0]))


def with_transform(wrap, photos, root):
    library, steps = pytest.importorskip("datasets"), jitter()
    table = library.Dataset.from_dict({"image": photos})
    return wrap(table.with_transform(lambda rows: {"x": [steps(image.convert("RGB")) for image in rows["image"]]}))


def from_timm(wrap, photos, root):
    create = pytest.importorskip("timm.data").create_transform
    return wrap(
        datasets.ImageFolder(root, create(24, is_training=True, auto_augment="rand-m9-n9-mstd0.5-inc1", re_prob=0.5))
    )


def after(wrap, photos, root):
    steps = jitter()
    if wrap is cached:
        return cached(datasets.ImageFolder(root), after=lambda sample: (steps(sample[0]), sample[1]))
    return datasets.ImageFolder(root, steps)


JOINT = v2.Compose([v2.RandomResizedCrop(16), v2.ColorJitter(0.4), v2.PILToTensor()])
PLACES = {
    "a wrapper class": lambda wrap, photos, root: wrap(datasets.ImageFolder(root, TwoViews(jitter()))),
    "a partial": lambda wrap, photos, root: wrap(drawn.Own(photos, functools.partial(TwoViews(jitter())))),
    "functions, with a mask": lambda wrap, photos, root: wrap(WithMask(photos, None)),
    "v2, with a mask": lambda wrap, photos, root: wrap(WithMask(photos, JOINT)),
    "built in __getitem__": lambda wrap, photos, root: wrap(BuildsItsSteps(photos, None)),
    "around the cache": lambda wrap, photos, root: Subset(Fold(wrap(datasets.ImageFolder(root)), jitter()), range(6)),
    "behind a draw": lambda wrap, photos, root: wrap(DrawsFirst(root, jitter())),
    "with_transform": with_transform,
    "timm": from_timm,
    "after": after,
}


@pytest.mark.parametrize("place", PLACES)
def test_wherever_the_call_is_made(place, tmp_path, kernel_calls):
    photos = [drawn.noise(40, 50, seed=seed) for seed in range(6)]
    (tmp_path / "a").mkdir()
    for number, photo in enumerate(photos):
        photo.save(tmp_path / "a" / f"{number}.png")
    plain, ours = (PLACES[place](wrap, photos, tmp_path) for wrap in (lambda it: it, cached))
    for seed, workers in enumerate([0, 0, 1, 0]):
        kernel_calls.clear()
        expected = outcome(list, torch.utils.data.DataLoader(plain, 3, num_workers=workers), seed=seed)
        assert expected[0] != "raised"
        assert outcome(list, DataLoader(ours, 3, num_workers=workers), seed=seed) == expected
    assert kernel_calls["blend"] >= 3


def test_new_workers_do_not_work_out_again_what_earlier_ones_have(log, monkeypatch):
    def logged(module, name):
        real, trainer = getattr(module, name), os.getpid()
        monkeypatch.setattr(module, name, lambda *args: [os.getpid() == trainer or log.add(1), real(*args)][1])

    for module, name in (serving, "compiled"), (operations, "_pairs_of_images"), (checks, "checked_form"):
        logged(module, name)
    monkeypatch.setattr(serving, "copies", {}), monkeypatch.setattr(catalogue, "_known", catalogue._Catalogue())
    monkeypatch.setattr(operations, "_agrees", {}), monkeypatch.setattr(following, "_forms", {})
    monkeypatch.setattr(catalogue, "checked_steps", [])
    steps = TwoViews(v2.Compose([v2.RandomCrop(24), v2.ToImage(), v2.RandomAdjustSharpness(2, 1)]))
    dataset = Fold(cached(drawn.Known([drawn.noise(40, 50)] * 4, None)), steps)
    counts = []
    for _ in range(3):
        list(DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork"))
        counts.append(len(log.events()))
    assert counts[2] == counts[1] >= counts[0] > 5


def test_code_that_leads_to_no_operation_is_soon_left_alone(monkeypatch):
    def measure(image):
        return str(image.getbands())

    monkeypatch.setattr(following, "_PATIENCE", 3)
    assert [serving.with_images(measure, (drawn.noise(4, 4),), {}) is None for _ in range(5)] == [False] * 3 + [
        True
    ] * 2
