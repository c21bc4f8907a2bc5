"""What is loaded. Every sample carries its own index, as its label or first token, so that a pass can be checked."""

import dataclasses
import mmap
import random
import re
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from . import files
from .timing import fields

NAMES = ("small", "large", "variable", "tokens")
CROP = 224

# Marked by every load from a file, in forked workers too. It shows from outside what a cache really holds.
loaded = mmap.mmap(-1, 2**16)


class Source(Dataset):
    """A dataset in two halves, for the peers that store bare arrays: `load` is costly, `sample` is not."""

    dtype = np.uint8

    def __getitem__(self, index):
        return self.sample(torch.from_numpy(self.load(index)), index)

    @staticmethod
    def sample(tensor, index):
        return tensor, index


class Jpegs(Source):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def load(self, index):
        loaded[index % 2**16] = 1
        with Image.open(self.paths[index]) as image:
            return np.array(image.convert("RGB"))


class Documents(Source):
    """Text files, split into words that are looked up in a vocabulary."""

    dtype = np.int64

    def __init__(self, paths):
        self.paths = paths
        self.vocabulary = {word: token for token, word in enumerate(files.words(), start=1)}

    def __len__(self):
        return len(self.paths)

    def load(self, index):
        loaded[index % 2**16] = 1
        with open(self.paths[index], encoding="utf-8") as file:
            words = re.findall(r"\w+|[^\w\s]", file.read().lower())
        return np.array([index, *(self.vocabulary[word] for word in words)], self.dtype)

    @staticmethod
    def sample(tensor, index):
        return tensor


class Patterns(Source):
    """Samples that cost next to nothing to make, for the cases that need very many."""

    def __init__(self, count, shape):
        self.count = count
        self.shape = shape

    def __len__(self):
        return self.count

    def load(self, index):
        return np.full(self.shape, index % 251, self.dtype)


class InMemory(Source):
    def __init__(self, count, shape):
        self.tensors = list(torch.randint(256, (count, *shape), dtype=torch.uint8))

    def __len__(self):
        return len(self.tensors)

    def __getitem__(self, index):
        return self.tensors[index], index

    def load(self, index):
        return self.tensors[index].numpy()


def random_window(image):
    top, left = random.randint(0, image.shape[0] - CROP), random.randint(0, image.shape[1] - CROP)
    return image[top : top + CROP, left : left + CROP]


def random_crop(sample):
    image, label = sample
    return random_window(image), label


def pad(sequences):
    return pad_sequence(sequences, batch_first=True)


@dataclasses.dataclass(frozen=True)
class Workload:
    source: Source
    shapes: list[tuple[int, ...]]
    batch_size: int
    after: Callable | None = None
    collate: Callable = default_collate

    def __len__(self):
        return len(self.shapes)

    @property
    def one_shape(self):
        return len(set(self.shapes)) == 1

    def check(self, loader):
        """Runs a pass, which must be shuffled and hold each sample once. Compares two of each batch with the source."""
        order = []
        for batch in loader:
            data, *labels = fields(batch)
            indices = (labels[0] if labels else data[:, 0]).tolist()
            order += indices
            if len(data) not in (self.batch_size, len(self) % self.batch_size) or data.dtype != self.source.dtype:
                raise AssertionError(f"a batch has the shape {data.shape} and the dtype {data.dtype}")
            for row in (0, -1):
                if not self._matches(data[row], self.source.load(indices[row])):
                    raise AssertionError(f"sample {indices[row]} differs from its source")
        if sorted(order) != list(range(len(self))):
            raise AssertionError("a pass does not hold each sample once")
        if order == sorted(order):
            raise AssertionError("a pass is not shuffled")

    def _matches(self, delivered, expected):
        if self.after is random_crop:
            windows = np.lib.stride_tricks.sliding_window_view(expected, (CROP, CROP, 3))[:, :, 0]
            possible = np.ones(windows.shape[:2], bool)
            for step in range(0, CROP, 8):
                possible &= windows[:, :, step, step, 0] == delivered[step, step, 0]
            return any(np.array_equal(windows[top, left], delivered) for top, left in np.argwhere(possible))
        if self.collate is pad:
            return np.array_equal(delivered[: len(expected)], expected) and not delivered[len(expected) :].any()
        return np.array_equal(delivered, expected)


def scaled(count, scale):
    return max(32, round(count * scale))


def patterns(count, shape=(32, 32, 3), batch_size=256):
    return Workload(Patterns(count, shape), [shape] * count, batch_size)


def make(name, scale):
    def jpegs(shapes):
        return Jpegs(files.generate(name, ".jpg", shapes, files.jpeg)), shapes

    sizes = random.Random(0)
    match name:
        case "small":
            return Workload(*jpegs([(32, 32, 3)] * scaled(20_000, scale)), 256)
        case "large":
            return Workload(*jpegs([(224, 224, 3)] * scaled(3_000, scale)), 64)
        case "variable":
            shapes = [(sizes.randint(260, 400), sizes.randint(300, 500), 3) for _ in range(scaled(2_000, scale))]
            return Workload(*jpegs(shapes), 64, after=random_crop)
        case "tokens":
            shapes = [(sizes.randint(32, 512),) for _ in range(scaled(20_000, scale))]
            return Workload(Documents(files.generate(name, ".txt", shapes, files.document)), shapes, 128, collate=pad)
        case "small-tensors":
            count = scaled(20_000, scale)
            return Workload(InMemory(count, (32, 32, 3)), [(32, 32, 3)] * count, 256)
        case "large-tensors":
            count = scaled(3_000, scale)
            return Workload(InMemory(count, (224, 224, 3)), [(224, 224, 3)] * count, 64)
    raise ValueError(f"there is no workload {name!r}")
