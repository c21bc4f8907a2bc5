"""Programs that store things, to be run with the first release and opened by every later one.

    PYTHONPATH=<the release's src>:tests python -c "import released_programs as p; p.write(); p.write_uncut()"

writes the samples into the current folder. Identities hold this module's name and code, so editing a class or
function here needs new samples in tests/samples/release-1.
"""

import json
import os
import pickle
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from epochless import DataLoader, SharedList, cached, memoize

RELEASE = "6409358"
SECRET = "a secret that only these tests use"
SCALE = 3
HERE = b"<the folder of the samples>"


def environment():
    """What a stored identity depends on, beside the program."""
    return {"python": list(sys.version_info[:2]), "torchvision": torchvision.__version__.partition("+")[0]}


def note_load():
    with open("loads", "a") as file:
        file.write("x")


class Own(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [{"path": f"{number}.jpg", "label": number % 2} for number in range(12)]
        self.table, self.handle = np.arange(12.0), None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        note_load()
        return {0: torch.full((2,), self.table[index]), 1: self.rows[index]["label"], 2: np.ones(1)}


class ReadsGlobal(Own):
    def __getitem__(self, index):
        note_load()
        return index * SCALE


class Scaler:
    def __init__(self):
        self.factor, self.unread = 2, "anything"

    def scale(self, value):
        return value * self.factor


class Holds(Own):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def __getitem__(self, index):
        note_load()
        return self.held(index) if callable(self.held) else self.held[index]


class Drawing(Own):
    def __init__(self):
        super().__init__()
        self.generators = [np.random.default_rng(0), random.Random(0)]

    def __getitem__(self, index):
        return index, torch.rand(()), self.generators[0].random(), self.generators[1].random()


def square(number, offset=1):
    note_load()
    return {number: torch.tensor(number * number + offset)}


def scaled(number):
    note_load()
    return number * SCALE


def double(sample):
    return sample[0] * 2


def open_photo(path):
    note_load()
    return Image.open(path).convert("RGB")


class Photos:
    def __init__(self, transform=None):
        self.paths, self.transform = sorted(map(str, Path("photos").rglob("*.png"))), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = open_photo(self.paths[index])
        if self.transform:
            image = self.transform(image)
        return image, index


class PhotosByMethod(Photos):
    def load(self, index):
        return self.transform(open_photo(self.paths[index]))

    def __getitem__(self, index):
        return self.load(index), index


class Tolerant(Photos):
    def __getitem__(self, index):
        try:
            return np.array(open_photo(self.paths[index]))
        except OSError:
            return None


class Noisy(Photos):
    def __getitem__(self, index):
        image = np.array(open_photo(self.paths[index]))
        if self.transform:
            image = image + np.random.rand()
        return image


class Applies:
    def __init__(self, transform=None):
        self.subset = torch.utils.data.Subset(torchvision.datasets.ImageFolder("photos", loader=open_photo), [3, 0, 1])
        self.transform = transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        image, label = self.subset[index]
        if self.transform:
            image = self.transform(image)
        return image, label


def fixed_steps():
    return transforms.Compose([transforms.Resize(4), transforms.ToTensor()])


def photos(**options):
    steps = transforms.Compose([transforms.Resize(4), transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    return torchvision.datasets.ImageFolder("photos", transform=steps, **options)


class Calls:
    """A memoized function, read like a dataset."""

    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.function(index)


def plain(source, **_):
    return source


# Each takes `cached` and `memoize`, or `plain` for both, and where to store.
SOURCES = {
    "own class": lambda cached, memoize, **where: cached(Own(), **where),
    "version and ignore": lambda cached, memoize, **where: cached(Own(), version="b", ignore="handle", **where),
    "ImageFolder": lambda cached, memoize, **where: cached(photos(), **where),
    "encoded": lambda cached, memoize, **where: cached(photos(), encoded=True, **where),
    "Subset": lambda cached, memoize, **where: cached(
        torch.utils.data.Subset(photos(loader=open_photo), [3, 1]), **where
    ),
    "holds a SharedList": lambda cached, memoize, **where: cached(Holds(SharedList(range(12))), **where),
    "holds a memoized": lambda cached, memoize, **where: cached(Holds(memoize(square)), **where),
    "holds a cache": lambda cached, memoize, **where: cached(Holds(cached(Own())), **where),
    "holds a method": lambda cached, memoize, **where: cached(Holds(Scaler().scale), **where),
    "memoize": lambda cached, memoize, **where: Calls(memoize(square, **where)),
    "reads a global": lambda cached, memoize, **where: cached(ReadsGlobal(), **where),
    "memoize reads a global": lambda cached, memoize, **where: Calls(memoize(scaled, **where)),
}

# What later versions could cut, and must leave whole where whole samples are stored. These are in a folder only.
UNCUT = {
    "fixed steps": lambda: Photos(fixed_steps()),
    "fixed steps in a method": lambda: PhotosByMethod(fixed_steps()),
    "fixed steps in a wrapper": lambda: Applies(fixed_steps()),
    "no transform": Photos,
    "no transform in a wrapper": Applies,
    "hides failures": Tolerant,
    "a draw that is switched off": Noisy,
}

LOADERS = {
    "unseeded": lambda: DataLoader(range(12), 2, shuffle=True),
    "seeded": lambda: DataLoader(Drawing(), 2, shuffle=True, seed=3, unwatched="handle", max_restarts=5),
    "cached": lambda: DataLoader(cached(Own(), after=double), 2, seed=3),
}


def read_all(source):
    torch.manual_seed(0)
    return [source[index] for index in range(len(source))]


def write_uncut():
    for make in UNCUT.values():
        read_all(cached(make(), directory="uncut"))
    os.remove("loads")


def write():
    from servers import Server

    for number in range(4):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.png")
    os.environ["EPOCHLESS_SECRET"] = SECRET
    with Server(tempfile.gettempdir()) as server:
        for make in SOURCES.values():
            read_all(make(cached, memoize, directory="folder", remote=server.url))
        values = {name.decode(): server.command("GET", name).hex() for name in sorted(server.command("KEYS", "*"))}
    Path("server.json").write_text(json.dumps(values, indent=0) + "\n")
    pickles = {}
    for name, make in LOADERS.items():
        loader = make()
        list(loader.steps(8))
        resumed = make()
        resumed.load_state_dict(state := loader.state_dict())
        pickles[name] = {"state": state, "loader": pickle.dumps(loader), "resumed": pickle.dumps(resumed)}
        pickles[name]["stats"] = pickle.dumps(loader.stats())
        pickles[name]["rest"] = list(loader.steps(9))
    kept = cached(Own(), after=double, ignore="handle", memory="1MB", directory="folder", version="pickled")
    read_all(kept)
    remote = cached(Own(), remote="redis://127.0.0.1:1")
    pickles["caches"] = [pickle.dumps(value) for value in (cached(photos()), remote, kept.stats())]
    pickles["kept"] = pickle.dumps(kept, 0).replace(os.fsencode(os.getcwd()), HERE)  # protocol 0 has no lengths
    torch.save(pickles, "pickles.pt")
    Path("environment.json").write_text(json.dumps(environment()) + "\n")
    os.remove("loads")
