"""torchvision datasets and pipelines as people write them, over generated files."""

import dataclasses
import io
import os
import pickle
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import Dataset, default_collate
from torchvision import datasets, transforms
from torchvision.transforms import functional, v2

from . import files
from .harness import scratch_folder

MODERN = ("jitter", "randaugment", "trivial", "timm", "two-views", "simclr", "masks", "albumentations")
NAMES = ("train", "val", "cifar", "train-v2", "own-class", *MODERN)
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


class Preset:
    def __init__(self, steps):
        self.transforms = transforms.Compose(steps)

    def __call__(self, image):
        return self.transforms(image)


class Blur:
    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2.0)))


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


class Masks(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        mask = Image.open(self.transform[index])
        size = random.randint(230, 320)
        image = functional.resize(image, size)
        mask = functional.resize(mask, size, interpolation=transforms.InterpolationMode.NEAREST)
        box = transforms.RandomCrop.get_params(image, (224, 224))
        image, mask = functional.crop(image, *box), functional.crop(mask, *box)
        if random.random() < 0.5:
            image, mask = functional.hflip(image), functional.hflip(mask)
        image = functional.normalize(functional.to_tensor(image), MEAN, STD)
        return image, self.labels[index], torch.as_tensor(np.array(mask), dtype=torch.int64)


class Kaggle(Photos):
    def __getitem__(self, index):
        import cv2

        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], self.labels[index]


def albumentations_steps():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as library
    from albumentations.pytorch import ToTensorV2

    optional = (
        library.ShiftScaleRotate,
        library.HueSaturationValue,
        library.RandomBrightnessContrast,
        library.CoarseDropout,
    )
    steps = [library.RandomResizedCrop((224, 224)), library.HorizontalFlip(), *(step(p=0.5) for step in optional)]
    return library.Compose([*steps, library.Normalize(MEAN, STD), ToTensorV2()], seed=0)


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
        images = images[0] if type(images) is list else images
        if images.shape != (self.batch_size, 3, self.side, self.side) or images.dtype != torch.float32:
            raise AssertionError(f"a batch has the shape {tuple(images.shape)} and the dtype {images.dtype}")
        indices = random.Random(0).sample(range(len(self)), self.batch_size)
        plain = default_collate([self.dataset[index][0] for index in indices])
        plain = plain[0] if type(plain) is list else plain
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
        case "jitter":
            return transforms.Compose([*train, transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), *end])
        case "trivial":
            trivial = transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR)
            return Preset([*train, trivial, *end, transforms.RandomErasing(0.1)])
        case "timm":
            from timm.data import create_transform

            options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25}
            return create_transform(224, is_training=True, re_mode="pixel", **options)
        case "two-views" | "simclr":
            jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
            blur = transforms.RandomApply([Blur() if name == "two-views" else transforms.GaussianBlur(23)], 0.5)
            return TwoViews(transforms.Compose([*train, jitter, transforms.RandomGrayscale(0.2), blur, *end]))
        case "masks":
            return None
        case "albumentations":
            return albumentations_steps()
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
    own = {"own-class": Photos, "albumentations": Kaggle, "masks": Masks}.get(name)
    dataset = (
        own(paths, folder.targets, masks_for(paths, shapes) if own is Masks else folder.transform) if own else folder
    )
    pixels = len(shapes) * 224 * 224 if name == "val" else sum(height * width for height, width, _ in shapes)
    return Recipe(name, dataset, folder.targets, 64, 224, (3 + (own is Masks)) * pixels)


def masks_for(paths, shapes):
    def png(index, shape):
        classes = np.random.default_rng(index).integers(21, size=(6, 8), dtype=np.uint8)
        Image.fromarray(classes).resize(shape[1::-1], Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    masks = files.generate("masks", ".png", shapes, png)
    return [masks[int(Path(path).stem)] for path in paths]
