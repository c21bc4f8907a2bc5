"""Datasets as people write them. Each maker takes a folder from `write_files` and a transform."""

import os
import random

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision import datasets, transforms

COUNT = 12


def pixels(seed, shape=(24, 32, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def write_files(root):
    for index in range(COUNT):
        folder = root / "images" / str(index % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(index)).save(folder / f"{index:02}.png")
        Image.fromarray(pixels(index, (24, 32))).save(root / f"mask{index:02}.png")
        np.save(root / f"{index:02}.npy", np.random.default_rng(index).random((1, 40, 3), np.float32))
    return root


def image_paths(root):
    return [str(root / "images" / str(index % 2) / f"{index:02}.png") for index in range(COUNT)]


def array_paths(root):
    return [str(root / f"{index:02}.npy") for index in range(COUNT)]


def flips():
    return transforms.Compose([transforms.RandomCrop(16), transforms.RandomHorizontalFlip(), transforms.ToTensor()])


def jitters():
    return transforms.Compose([transforms.RandomCrop(12), transforms.ColorJitter(0.5), transforms.ToTensor()])


class Paths(Dataset):
    def __init__(self, root, transform):
        self.paths, self.labels, self.transform = image_paths(root), list(range(COUNT)), transform

    def __len__(self):
        return len(self.paths)


class Frame(Dataset):
    def __init__(self, root, transform):
        self.df = pd.DataFrame({"path": image_paths(root), "label": range(COUNT)})
        self.tfms = transform

    def __len__(self):
        return len(self.df)

    def __getitem__(self, idx):
        row = self.df.iloc[idx]
        image = Image.open(row.path).convert("RGB")
        if self.tfms:
            image = self.tfms(image)
        return image, torch.tensor(row["label"])


class OneLine(Paths):
    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i])), self.labels[i]


class Masks(Paths):
    def __init__(self, root, transform):
        super().__init__(root, transform)
        self.root = str(root)

    def __getitem__(self, i):
        image = cv2.cvtColor(cv2.imread(self.paths[i]), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(os.path.join(self.root, f"mask{i:02}.png"), 0)
        if self.transform is not None:
            augmented = self.transform(image=image, mask=mask)
            image, mask = augmented["image"], augmented["mask"]
        image = image.transpose(2, 0, 1)
        return {"image": torch.tensor(image.copy(), dtype=torch.float), "mask": torch.tensor(mask.copy())}


class WithPaths(datasets.ImageFolder):
    def __getitem__(self, index):
        original = super().__getitem__(index)
        return (*original, self.imgs[index][0])


class Applies(Dataset):
    def __init__(self, subset, transform=None):
        self.subset, self.transform = subset, transform

    def __getitem__(self, index):
        x, y = self.subset[index]
        if self.transform:
            x = self.transform(x)
        return x, y

    def __len__(self):
        return len(self.subset)


class Method(Paths):
    def load_item(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image)

    def __getitem__(self, index):
        return self.load_item(index), self.labels[index]


def read_and_augment(path, augment=None):
    image = Image.open(path).convert("RGB")
    if augment is not None:
        image = augment(image)
    return image


class Helper(Paths):
    def __getitem__(self, index):
        image = read_and_augment(self.paths[index], augment=self.transform)
        return image, self.labels[index]


class TwoViews(Paths):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), self.transform(image)


class Waveform(Dataset):
    def __init__(self, root, transform):
        self.paths, self.length = array_paths(root), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        wave = np.load(self.paths[index]).reshape(-1)
        if len(wave) > self.length:
            start = random.randint(0, len(wave) - self.length)
            wave = wave[start : start + self.length]
        return torch.from_numpy(wave), index


script_transform = flips()


class ScriptLevel(Paths):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return script_transform(image), index


class WithOpen(Paths):
    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            image = Image.open(file)
            image = self.transform(image)
        return image, index


class Tries(Paths):
    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("RGB")
            image = self.transform(image)
        except OSError:
            return self.__getitem__((index + 1) % len(self))
        return image, index


def albumentations(size=16):
    return A.Compose([A.RandomCrop(size, size), A.HorizontalFlip(), A.RandomBrightnessContrast()], seed=size)


def monai_steps(size=8):
    from monai import transforms as M

    steps = [M.LoadImaged("image"), M.ScaleIntensityd("image"), M.RandSpatialCropd("image", (size, 2))]
    return M.Compose([*steps, M.RandFlipd("image", 0.5), M.ToNumpyd("image")]).set_random_state(size)


def monai_dataset(root, transform):
    from monai.data import Dataset

    return Dataset([{"image": path} for path in array_paths(root)], transform)


def jitter_points(amount=0.1):
    from torch_geometric.transforms import RandomJitter

    return RandomJitter(amount)


def graphs(root, transform):
    from pyg_dataset import Graphs

    return Graphs(array_paths(root), transform)


def in_a_subset(root, transform):
    return Applies(Subset(datasets.ImageFolder(root / "images"), list(range(COUNT))[::-1]), transform)


def tries(root, transform):
    """From files that no test hides, since it gives another sample for a missing one."""
    own = root.with_name("always there")
    return Tries(own if own.exists() else write_files(own), transform)


# The maker, the name of the transform, and makers of two transforms that differ only in random steps.
STYLES = {
    "DataFrame": (Frame, "tfms", flips, jitters),
    "one expression": (OneLine, "transform", flips, jitters),
    "Albumentations": (Masks, "transform", albumentations, lambda: albumentations(12)),
    "subclass": (lambda root, transform: WithPaths(root / "images", transform), "transform", flips, jitters),
    "wrapper": (in_a_subset, "transform", flips, jitters),
    "method": (Method, "transform", flips, jitters),
    "helper": (Helper, "transform", flips, jitters),
    "two views": (TwoViews, "transform", flips, jitters),
    "inline crop": (Waveform, "length", lambda: 50, lambda: 30),
    "script level": (ScriptLevel, "script_transform", flips, jitters),
    "with": (WithOpen, "transform", flips, jitters),
    "try": (tries, "transform", flips, jitters),
    "MONAI": (monai_dataset, "transform", monai_steps, lambda: monai_steps(6)),
    "PyG": (graphs, "transform", jitter_points, lambda: jitter_points(5.0)),
}
