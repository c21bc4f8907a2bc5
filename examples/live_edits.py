"""Edits to a dataset reach the workers while they run. With torch's persistent workers they never arrive."""

import os

import torch

from epochless import DataLoader


class Labelled(torch.utils.data.Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.labels[index], os.getpid()


def main():
    dataset = Labelled([0] * 6)
    workers = set()

    def show(when, batches):
        seen = []
        for labels, pids in batches:
            seen += labels.tolist()
            workers.update(pids.tolist())
        print(f"{when}: {seen}")

    with DataLoader(dataset, batch_size=2, num_workers=2, persistent_workers=True) as loader:
        show("at the start", loader)

        dataset.labels = [1] * 6
        show("after dataset.labels = ...", loader)

        loader.dataset.labels = [2] * 6
        show("after loader.dataset.labels = ...", loader)

        dataset.labels[0] = 9
        show("after an edit in place", loader)

        show("the first batch of a pass", loader.steps(1))
        dataset.labels = [3] * 6
        loader.sync()  # without this line, the edit would wait for the next pass
        show("the rest, after an edit and sync()", loader.steps(2))

    print(f"{len(workers)} worker processes made all these batches")


if __name__ == "__main__":
    main()
