"""Datasets that spawned workers must be able to import without pytest."""

import os
import time
from pathlib import Path

import numpy as np
import torch
from support import Images, download, wait_until

from epochless import cached


class FirstThreeJobs:
    """All three in one dataset, so that one set of workers, which is slow to spawn, tests them all."""

    def __init__(self, length, fixed_log, variable_log, dict_log, url, shared):
        self.fixed = cached(Images(length, fixed_log))
        self.variable = cached(Images(length, variable_log, variable=True))
        self.log, self.url, self.shared = dict_log, url, shared

    def __len__(self):
        return len(self.fixed)

    def __getitem__(self, index):
        if index not in self.shared:
            self.log.add(index)
            self.shared[index] = np.full(index, index)
        pixel = download(f"{self.url}/{index % 8}").getpixel((0, 0))
        return self.fixed[index], self.variable[index], pixel, self.shared[index]


class Gated:
    """While `gated`, loading waits until `open()` has been called in any process."""

    def __init__(self, length, folder):
        self.length, self.folder, self.gated = length, Path(folder), False

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.gated:
            (self.folder / "arrived").touch()
            while not (self.folder / "open").exists():
                time.sleep(0.005)
        return index, torch.full((100, 100), index), os.getpid()

    def open(self):
        (self.folder / "open").touch()

    def wait_for_arrival(self, also=lambda: True):
        wait_until(lambda: (self.folder / "arrived").exists() and also())


class Collate:
    def __init__(self):
        self.tag = 0

    def __call__(self, samples):
        return os.getpid(), self.tag, samples


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor + 1


class Slotted:
    __slots__ = ("value",)


class Editable:
    """A sample shows everything that the dataset holds."""

    def __init__(self, number=1):
        from torchvision.transforms import Compose

        self.number, self.items, self.table, self.seen = number, [0, 0, 0], {"nested": []}, {0}
        self.pairs = [(str(index), index) for index in range(5000)]
        self.records = [{"label": index} for index in range(100)]
        self.objects = [Scale(1) for _ in range(4200)]
        self.array, self.tensor = np.zeros((200, 100)), torch.zeros(2)
        self.use_cache, self.slotted = False, Slotted()
        self.transform = Compose([Scale(2), Scale(3)])
        self.favourite = self.transform.transforms[0]
        self.settings = settings = {"offset": 0}
        self.offset, self.function = (lambda: settings["offset"]), int

    def set_use_cache(self, use_cache):
        self.use_cache = use_cache

    def read_number(self):
        return self.number

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return (
            *(self.number, self.items[index], self.table, sorted(self.seen), self.pairs[-1], self.records[-1]),
            *(self.objects[-1].factor, self.array[-1, -1], self.tensor, self.use_cache, getattr(self, "extra", None)),
            *(getattr(self.slotted, "value", None), self.transform(index), self.favourite(index)),
            *(self.offset(), self.function()),
        )


class Opening:
    """Opens its file lazily, and remembers what it has read."""

    def __init__(self, path, log):
        self.path, self.log, self.file, self.read = path, log, None, {}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path)  # noqa: SIM115
            self.log.add(self.path.name)
        self.file.seek(0)
        return self.read.setdefault(index, self.file.read())


class Sharded(torch.utils.data.IterableDataset):
    def __init__(self, length, in_place):
        self.items, self.in_place, self.offset = list(range(length)), in_place, 0

    def __iter__(self):
        return (item + self.offset for item in self.items)


def shard(worker_id):
    info = torch.utils.data.get_worker_info()
    share = info.dataset.items[worker_id :: info.num_workers]
    if info.dataset.in_place:
        info.dataset.items[:] = share
    else:
        info.dataset.items = share


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.values = np.zeros(4, int)

    def forward(self, index, value):
        self.values[index] = self.values[index] or value
        return self.values[index]


def remember(table, index, value):
    np.put(table, index, table[index] or value)
    return table[index]


class Memoizing:
    """Keeps its samples in a private cache, which it fills in one of several ways."""

    def __init__(self, way):
        self.way, self.scale, self.cache = way, 1, {}
        self.array, self.module, self.records = np.zeros(4, int), Table(), [{} for _ in range(5000)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        value, array = (index + 1) * self.scale, self.array
        if self.way == "alias":
            array[index] = array[index] or value
            return int(array[index])
        if self.way in ("helper", "module"):
            return int(remember(self.array, index, value) if self.way == "helper" else self.module(index, value))
        return (self.cache if self.way == "dict" else self.records[index]).setdefault(index, value)


class Owner:
    """Owns the transform and the collate function, and much that they do not read."""

    def __init__(self):
        self.scale, self.settings, self.model, self.batches = 1, Scale(0), torch.nn.Linear(2, 2), None

    @property
    def offset(self):
        return self.settings.factor

    def transform(self, value):
        return value * self.scale + self.offset

    def collate(self, samples):
        return os.getpid(), samples


class Transformed:
    def __init__(self, transform, log):
        self.transform, self.log = transform, log

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.log.add(index)
        return self.transform(index)


class Tidy:
    """Notes when it is finalized."""

    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.add("finalized")
