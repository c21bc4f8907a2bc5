"""Datasets that draw before they read, and others that only a cache of files can help, over generated files."""

import io
import random
import tarfile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import functional

from . import files, recipes
from .harness import scratch_folder

RATE = 16_000


class Mosaic(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        canvas = Image.new("RGB", (224, 224))
        for at, other in enumerate([index, *random.sample(range(len(self)), 3)]):
            image = Image.open(self.paths[other]).convert("RGB")
            left, top = random.randint(0, image.width - 112), random.randint(0, image.height - 112)
            canvas.paste(image.crop((left, top, left + 112, top + 112)), (at % 2 * 112, at // 2 * 112))
        return functional.to_tensor(canvas), index


class Offsets(Mosaic):
    """Two seconds from anywhere in a recording of ten."""

    def __getitem__(self, index):
        import soundfile

        start = random.randrange(8 * RATE)
        return soundfile.read(self.paths[index], 2 * RATE, start, dtype="float32")[0], index


class Patches(Mosaic):
    def __len__(self):
        return 16 * len(self.paths)

    def __getitem__(self, index):
        import nibabel

        x, y, z = torch.randint(64, (3,)).tolist()
        patch = nibabel.load(random.choice(self.paths)).dataobj[x : x + 64, y : y + 64, z : z + 32]
        return np.ascontiguousarray(patch, np.float32), index


def flac(index, shape):
    import soundfile

    noise, file = np.random.default_rng(index).normal(0, 0.02, shape), io.BytesIO()
    soundfile.write(file, 0.3 * np.sin(np.arange(shape[0]) * (0.05 + index / 1e4)) + noise, RATE, format="FLAC")
    return file.getvalue()


def nifti(index, shape):
    import gzip

    import nibabel

    voxels = np.random.default_rng(index).normal(0, 8, shape).cumsum(0).astype(np.int16)
    return gzip.compress(nibabel.Nifti1Image(voxels, np.eye(4)).to_bytes(), 1)


def stream(paths):
    import webdataset

    shards = [str(scratch_folder() / "shard.tar") for _ in range(4)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w", dereference=True) as archive:
            for at, path in enumerate(paths[number::4]):
                archive.add(path, f"{at}.jpg")
    samples = webdataset.WebDataset(shards, shardshuffle=False).shuffle(64, rng=random).decode("pil").to_tuple("jpg")
    return samples.map_tuple(recipes.pipeline("train"))


def make(name, scale):
    """The dataset, and the bytes of all its decoded files."""
    if name == "sound":
        count = max(64, round(512 * scale))
        return Offsets(files.generate("sound", ".flac", [(10 * RATE,)] * count, flac)), count * 20 * RATE
    if name == "volumes":
        count = max(4, round(16 * scale))
        return Patches(files.generate("volumes", ".nii.gz", [(128, 128, 96)] * count, nifti)), count * 2 * 128**2 * 96
    recipe = recipes.make("train", scale)
    paths = [path for path, _ in recipe.dataset.samples]
    return {"mosaic": Mosaic, "stream": stream}.get(name, lambda _: recipe.dataset)(paths), recipe.pixel_bytes
