"""Samples of one shape. This replaces a `multiprocessing.Array`, with no size to work out and no flag to flip."""

import time

import torch

from epochless import DataLoader, cached


class Thumbnails(torch.utils.data.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        time.sleep(0.002)  # stands for reading and decoding a file
        return torch.full((3, 32, 32), index % 256, dtype=torch.uint8), index % 10


def main():
    dataset = cached(Thumbnails())
    with DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2, persistent_workers=True) as loader:
        for epoch in range(3):
            start = time.perf_counter()
            samples = sum(len(images) for images, _labels in loader)
            elapsed = 1000 * (time.perf_counter() - start)
            print(
                f"pass {epoch}: {samples} samples delivered, {dataset.stats().misses} loaded so far, {elapsed:.0f} ms"
            )
    print(dataset.stats())


if __name__ == "__main__":
    main()
