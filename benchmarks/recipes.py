"""torchvision datasets and pipelines as people write them, over generated files."""

import dataclasses
import pickle
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from . import files
from .harness import scratch_folder

NAMES = ("train", "val", "cifar", "train-v2", "own-class", "randaugment")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOS = 1_536  # ten times as many take 6 GB decoded
TILES = 20_480


class Photos(Dataset):
    def __init__(self, paths, labels, transform=None):
        self.paths = paths
        self.labels = labels
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, self.labels[index]


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    dataset: Dataset
    labels: list[int]
    batch_size: int
    side: int  # of a delivered image
    pixel_bytes: int  # of all images as uint8, after the steps that are the same in every epoch

    def __len__(self):
        return len(self.labels)

    def check_labels(self, labels):
        if sorted(labels) != sorted(self.labels):
            raise AssertionError("a pass does not hold each sample once")
        if labels == self.labels:
            raise AssertionError("a pass is not shuffled")

    def check_images(self, images):
        """Peers draw and resize in their own ways, so a batch is only required to look like the dataset's."""
        if images.shape != (self.batch_size, 3, self.side, self.side) or images.dtype != torch.float32:
            raise AssertionError(f"a batch has the shape {tuple(images.shape)} and the dtype {images.dtype}")
        indices = random.Random(0).sample(range(len(self)), self.batch_size)
        plain = torch.stack([self.dataset[index][0] for index in indices])
        if abs(images.mean() - plain.mean()) > 0.75 or abs(images.std() - plain.std()) > 0.5:
            raise AssertionError("a batch is not normalised as the dataset's samples are")


def pipeline(name):
    train = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    end = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    match name:
        case "train" | "own-class":
            return transforms.Compose([*train, *end])
        case "randaugment":
            return transforms.Compose([*train, transforms.RandAugment(), *end])
        case "val":
            return transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *end])
        case "cifar":
            return transforms.Compose([transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *end])
        case "train-v2":
            steps = [v2.ToImage(), v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()]
            return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    raise ValueError(f"there is no recipe {name!r}")


def image_folder(shapes, transform):
    root = scratch_folder()
    for index, path in enumerate(map(Path, files.generate("photos", ".jpg", shapes, files.jpeg))):
        path.read_bytes()  # so that no contender waits for the disk
        link = root / f"class{index % 100:02d}" / path.name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path.resolve())
    return datasets.ImageFolder(root, transform)


def cifar10(count, transform):
    """torchvision's own class, told to expect one generated batch file and no checksums."""
    photos = np.stack([files.photograph(name).resize((128, 128)) for name in files.PHOTOGRAPHS])
    windows = np.lib.stride_tricks.sliding_window_view(photos, (32, 32), axis=(1, 2))
    tiles = windows[tuple(np.random.default_rng(0).integers(windows.shape[:3], size=(count, 3)).T)]
    folder = scratch_folder() / datasets.CIFAR10.base_folder
    folder.mkdir()
    batch = {"data": tiles.reshape(count, -1), "labels": [index % 10 for index in range(count)]}
    (folder / "data_batch_1").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))
    datasets.CIFAR10.train_list, datasets.CIFAR10.test_list = [["data_batch_1", None]], []
    datasets.CIFAR10.meta["md5"] = None
    return datasets.CIFAR10(folder.parent, transform=transform)


def make(name, scale, times=1):
    """A recipe of whole batches. It changes class attributes of CIFAR10, so call it in a case's own process."""

    def count(samples, batch_size):
        return times * max(2, round(samples * scale / batch_size)) * batch_size

    if name == "cifar":
        dataset = cifar10(count(TILES, 128), pipeline(name))
        return Recipe(name, dataset, dataset.targets, 128, 32, dataset.data.nbytes)
    sizes = random.Random(0)
    shapes = [(sizes.randint(260, 400), sizes.randint(300, 500), 3) for _ in range(count(PHOTOS, 64))]
    folder = image_folder(shapes, pipeline(name))
    paths = [path for path, _ in folder.samples]
    dataset = Photos(paths, folder.targets, folder.transform) if name == "own-class" else folder
    pixels = len(shapes) * 224 * 224 if name == "val" else sum(height * width for height, width, _ in shapes)
    return Recipe(name, dataset, folder.targets, 64, 224, 3 * pixels)
