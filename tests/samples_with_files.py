"""Programs whose folder has records of files and values from a cut, to be opened as hits by every later version.

    cd tests/samples/files-v1 && PYTHONPATH=../.. python -c "import samples_with_files as p; p.write()"

writes the sample. Identities hold this module's name and code, so editing a class or function here needs a new one.
All paths are relative, so that the sample hits wherever it lies.
"""

import functools
import json
from pathlib import Path

import numpy as np
import torchvision
from PIL import Image
from released_programs import environment, read_all
from torchvision import transforms

from epochless import cached

COUNT = 4


def steps():
    return transforms.Compose([transforms.Resize(4), transforms.RandomHorizontalFlip(), transforms.ToTensor()])


class Whole:
    def __init__(self):
        self.paths = [f"photos/{number % 2}/{number}.png" for number in range(COUNT)]

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]))


class Cut(Whole):
    def __init__(self):
        super().__init__()
        self.transform = steps()

    def __getitem__(self, index):
        image, label = Image.open(self.paths[index]).convert("RGB"), index % 2
        return self.transform(image), label


@functools.cache
def table(path):
    return np.load(path)


class Keeps(Whole):
    def __init__(self):
        table.cache_clear()

    def __getitem__(self, index):
        return table("table.npy")[index]


SOURCES = {
    "whole": Whole,
    "cut": Cut,
    "folder": lambda: torchvision.datasets.ImageFolder("photos", steps()),
    "keeps a file": Keeps,
    "plain pixels": lambda: torchvision.datasets.ImageFolder("photos", transforms.RandomCrop(4)),
}


def write_photo(number, seed):
    Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.png")


def write():
    for number in range(COUNT):
        write_photo(number, number)
    np.save("table.npy", np.arange(COUNT))
    for make in SOURCES.values():
        read_all(cached(make(), directory="folder"))
    for label in Path("folder").rglob("label"):  # without the path of this checkout
        label.write_text(label.read_text().partition("\n")[0])
    Path("environment.json").write_text(json.dumps(environment()) + "\n")
