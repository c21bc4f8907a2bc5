"""Programs that store things, to be run with the second release and opened by every later one.

    PYTHONPATH=<the release's src>:tests python -c "import programs_of_release_2 as p; p.write()"

writes the samples into the current folder. Identities hold this module's name and code, so editing a class or
function here needs new samples in tests/samples/release-2. All paths are relative, so that they hit wherever they lie.
"""

import functools
import json
import os
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from numpy.random import default_rng
from PIL import Image
from released_programs import HERE, SECRET, Calls, environment
from torchvision import transforms

from epochless import DataLoader, cached, memoize

RELEASE = "913eb5f"
COUNT = 12


def photo(number):
    return f"photos/{number % 2}/{number:02}.png"


def write_photo(number, seed):
    Path(photo(number)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)).save(photo(number))


def steps():
    return transforms.Compose([transforms.Resize(4), transforms.RandomHorizontalFlip(), transforms.ToTensor()])


def noise(image):
    return np.array(image) + random.random()


class Whole:
    def __init__(self, transform=None):
        self.paths, self.transform, self.labels = list(map(photo, range(COUNT))), transform, list(range(COUNT))

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]))


class Cut(Whole):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, self.labels[index]


class InAnExpression(Whole):
    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("L")), index


class InABranch(Whole):
    def __getitem__(self, index):
        wave = np.array(Image.open(self.paths[index])).ravel()
        if index % 3:
            wave = wave * 2
            wave = wave[random.randint(0, len(wave) - 8) :][:8]
        return wave


class InAMethod(Whole):
    def item(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image)

    def __getitem__(self, index):
        return self.item(index), self.labels[index]


class InAWith(Whole):
    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            image = Image.open(file)
            image = self.transform(image)
        return image


class InATry(Whole):
    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("RGB")
            image = self.transform(image)
        except OSError:
            return None
        return image


def or_blank(path):
    try:
        return Image.open(path).convert("RGB")
    except OSError:
        return Image.new("RGB", (8, 6))


class BehindAHelper(Whole):
    def __getitem__(self, index):
        image = or_blank(self.paths[index])
        return self.transform(image)


class Wraps(Whole):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, index):
        image, label = self.inner[index]
        return image, label + random.random()


@functools.cache
def table(path):
    return np.load(path)


class Keeps(Whole):
    def __init__(self):
        table.cache_clear()

    def __getitem__(self, index):
        return table("table.npy")[index]


def read_photo(number):
    return np.array(Image.open(photo(number)))


def folder(transform):
    return torchvision.datasets.ImageFolder("photos", transform)


# Each takes `cached` and `memoize`, or a stand-in for both, and where to store.
SOURCES = {
    "whole": lambda cached, memoize, **where: cached(Whole(), **where),
    "cut": lambda cached, memoize, **where: cached(Cut(noise), **where),
    "in an expression": lambda cached, memoize, **where: cached(InAnExpression(noise), **where),
    "in a branch": lambda cached, memoize, **where: cached(InABranch(), **where),
    "in a method": lambda cached, memoize, **where: cached(InAMethod(noise), **where),
    "in a with": lambda cached, memoize, **where: cached(InAWith(noise), **where),
    "in a try": lambda cached, memoize, **where: cached(InATry(noise), **where),
    "behind a helper": lambda cached, memoize, **where: cached(BehindAHelper(noise), **where),
    "in a wrapped dataset": lambda cached, memoize, **where: cached(Wraps(Cut(noise)), **where),
    "keeps a file": lambda cached, memoize, **where: cached(Keeps(), **where),
    "memoize": lambda cached, memoize, **where: Calls(memoize(read_photo, **where)),
    "fixed steps": lambda cached, memoize, **where: cached(Cut(steps()), **where),
    "wrapped folder": lambda cached, memoize, **where: cached(Wraps(folder(steps())), **where),
    "folder": lambda cached, memoize, **where: cached(folder(steps()), **where),
    "plain pixels": lambda cached, memoize, **where: cached(folder(transforms.RandomCrop(4)), **where),
}


class Frozen(Whole):
    """That release stored these samples with their noise."""

    def __getitem__(self, index):
        return index + (default_rng().random() if index == 7 else 0.0)


class FrozenBeforeACut(Whole):
    def __getitem__(self, index):
        value = index + (default_rng().random() if index == 7 else 0.0)
        return value, random.random()


LOADERS = {
    "seeded": lambda: DataLoader(Cut(noise), 2, shuffle=True, seed=3),
    "cached": lambda: DataLoader(cached(Cut(noise)), 2, shuffle=True, seed=3),
}


def read_all(source):
    torch.manual_seed(0), random.seed(0)
    return [source[index] for index in range(len(source))]


def write():
    from servers import Server

    for number in range(COUNT):
        write_photo(number, number)
    np.save("table.npy", np.arange(COUNT))
    os.environ["EPOCHLESS_SECRET"] = SECRET
    with Server(tempfile.gettempdir()) as server:
        for make in SOURCES.values():
            read_all(make(cached, memoize, directory="folder"))
            read_all(make(cached, memoize, remote=server.url))
        values = {name.decode(): server.command("GET", name).hex() for name in sorted(server.command("KEYS", "*:v:*"))}
    Path("server.json").write_text(json.dumps(values, indent=0) + "\n")
    for cls in Frozen, FrozenBeforeACut:
        cache = cached(cls(), directory="folder")
        assert read_all(cache) and cache.stats().entries == COUNT
    pickles = {}
    for name, make in LOADERS.items():
        loader = make()
        list(loader.steps(8))
        pickles[name] = {"state": loader.state_dict(), "loader": pickle.dumps(loader), "rest": list(loader.steps(9))}
    kept = cached(Cut(noise), memory="1MB", directory="folder", version="pickled")
    read_all(kept)
    pickles["kept"] = pickle.dumps(kept, 0).replace(os.fsencode(os.getcwd()), HERE)  # protocol 0 has no lengths
    pickles["stats"] = pickle.dumps(kept.stats())
    torch.save(pickles, "pickles.pt")
    for label in Path("folder").rglob("label"):  # without the path of this checkout
        label.write_text(label.read_text().partition("\n")[0])
    Path("environment.json").write_text(json.dumps(environment()) + "\n")
