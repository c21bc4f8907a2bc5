"""Samples of different sizes, loaded once and shared by all workers. This replaces a `Manager().dict()`."""

import time

import torch
from torch.nn.utils.rnn import pad_sequence

from epochless import DataLoader, SharedDict, cached


class Recordings(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(0.005)  # stands for reading and decoding a file
        return torch.linspace(0, 1, 100 + 7 * index)


class SelfCachingRecordings(Recordings):
    """Written for `multiprocessing.Manager().dict()`; a `SharedDict` fits in the same place."""

    def __init__(self, store):
        self.store = store

    def __getitem__(self, index):
        if index not in self.store:
            self.store[index] = super().__getitem__(index)
        return self.store[index]


def pad(recordings):
    return pad_sequence(recordings, batch_first=True)


def main():
    options = {"batch_size": 8, "shuffle": True, "num_workers": 2, "persistent_workers": True, "collate_fn": pad}

    dataset = cached(Recordings())
    with DataLoader(dataset, **options) as loader:
        for epoch in range(3):
            samples = sum(len(batch) for batch in loader)
            print(f"pass {epoch}: {samples} samples delivered, {dataset.stats().misses} loaded so far")

    store = SharedDict()
    with DataLoader(SelfCachingRecordings(store), **options) as loader:
        for _ in loader:
            pass
    lengths = [len(recording) for recording in store.values()]
    print(f"the workers put {len(store)} samples in the SharedDict, {min(lengths)} to {max(lengths)} long")


if __name__ == "__main__":
    main()
