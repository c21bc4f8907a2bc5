"""For demo.py: common recipes, loaded by torch and then with the two lines."""

import copy
import random
import time

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

from epochless import DataLoader, cached

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AS_FLOATS = transforms.ToTensor(), transforms.Normalize(MEAN, STD)
TRAIN = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *AS_FLOATS])
VALIDATION = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *AS_FLOATS])
CIFAR = transforms.Compose([transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *AS_FLOATS])
MODERN = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR),
        *AS_FLOATS,
        transforms.RandomErasing(0.1),
    ]
)
TRAIN_V2 = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
)


class Photos(torch.utils.data.Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, label


class Mosaics(Photos):
    """Draws three more files for each sample before it reads any."""

    def __getitem__(self, index):
        canvas = Image.new("RGB", (224, 224))
        for at, (path, _) in enumerate([self.samples[index], *random.choices(self.samples, k=3)]):
            image = Image.open(path).convert("RGB")
            left, top = (random.randint(0, max(0, side - 112)) for side in image.size)
            canvas.paste(image.crop((left, top, left + 112, top + 112)), (at % 2 * 112, at // 2 * 112))
        return self.transform(canvas), self.samples[index][1]


class Thumbnails(datasets.CIFAR10):
    """torchvision's CIFAR10, over a folder's images in place of the download."""

    def __init__(self, folder, transform, repeats=12):
        datasets.VisionDataset.__init__(self, folder.root, transform=transform)
        self.data = np.stack(
            [np.array(folder.loader(path).resize((32, 32), Image.Resampling.NEAREST)) for path, _ in folder.samples]
            * repeats
        )
        self.targets = folder.targets * repeats


def with_transform(folder, transform):
    folder = copy.copy(folder)
    folder.transform = transform
    return folder


def epoch(loader):
    """Samples a second, and a few values of each batch."""
    torch.manual_seed(0)
    start, values = time.perf_counter(), [images[:, :, ::31, ::31].clone() for images, _ in loader]
    return len(loader.dataset) / (time.perf_counter() - start), torch.cat(values)


def compare(folder, options):
    recipes = {
        "train": with_transform(folder, TRAIN),
        "validation": with_transform(folder, VALIDATION),
        "CIFAR": Thumbnails(folder, CIFAR),
        "train in v2": with_transform(folder, TRAIN_V2),
        "train, own class": Photos(folder.samples, TRAIN),
        "TrivialAugment": with_transform(folder, MODERN),
        "mosaic of four": Mosaics(folder.samples, transforms.PILToTensor()),
    }
    print(f"\n{'samples/s':<18}{'torch':>8}{'first epoch':>13}{'later epochs':>14}{'':>8}{'cache':>10}  batches")
    for name, dataset in recipes.items():
        settings = options | {"batch_size": options["batch_size"] * (2 if name == "CIFAR" else 1)}
        plain = torch.utils.data.DataLoader(dataset, **settings)
        expected, theirs = epoch(plain)[1], epoch(plain)[0]
        del plain
        cache = cached(dataset)
        with DataLoader(cache, **settings) as loader:
            (first, found), *later = (epoch(loader) for _ in range(4))
        ours, size = sorted(rate for rate, _ in later)[1], cache.stats().bytes / 1e6
        verdict = "the same" if torch.equal(found, expected) else "DIFFERENT"
        print(
            f"{name:<18}{theirs:>8,.0f}{first:>13,.0f}{ours:>14,.0f}{ours / theirs:>7.1f}x{size:>7,.0f} MB  {verdict}"
        )
        cache.close()
