"""Datasets whose samples tell where they come from: [index, label, random draw, process]."""

import os
import signal

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

INDEX, LABEL, DRAW, PROCESS = range(4)


class _Toy:
    def __init__(self, length=24, fatal=None):
        """The first worker to load sample `fatal` is killed."""
        self.length, self.fatal, self.label = length, fatal, 0

    def sample(self, index):
        if index == self.fatal and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor([index, self.label, torch.randint(10**6, ()), os.getpid()])


class Rows(_Toy, Dataset):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class Stream(_Toy, IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return map(self.sample, range(info.id, self.length, info.num_workers) if info else range(self.length))


def column(batches, which):
    return [row[which] for batch in batches for row in torch.as_tensor(batch).tolist()]


def content(batches, draws=True):
    """What must be equal in two runs."""
    return [torch.as_tensor(batch)[:, : PROCESS if draws else DRAW].tolist() for batch in batches]
