"""Filling a cache ahead of training."""

import os
from typing import Any

import torch
from tqdm.auto import tqdm

from epochless._codec import pickled
from epochless._transfer.pickler import WorkerPickler

_LARGEST_CHUNK = 64  # samples per task: few enough for a smooth bar and an even finish


class _Chunks:
    def __init__(self, cache: Any) -> None:
        self.cache = cache

    def __getitem__(self, chunk: range) -> tuple[int, bool]:
        return len(chunk), self.cache._epochless_fill_(chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        stream, buffers = WorkerPickler().ship(self.cache)  # so that lambdas reach spawned workers
        return _unship, (stream, [bytearray(buffer) for buffer in buffers])


def _unship(stream: bytes, buffers: list[bytearray]) -> _Chunks:
    return _Chunks(pickled.loads(stream, map(memoryview, buffers))[0])


def warm(cache: Any, num_workers: int | None, progress: bool) -> None:
    total = len(cache.dataset)
    if num_workers is None:
        num_workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = max(1, min(_LARGEST_CHUNK, total // (8 * max(1, num_workers))))
    chunks = [range(start, min(start + size, total)) for start in range(0, total, size)]
    loader: Any = torch.utils.data.DataLoader(
        _Chunks(cache),  # type: ignore[arg-type]
        batch_size=None,
        sampler=chunks,
        num_workers=min(num_workers, len(chunks)),
        generator=torch.Generator(),  # or it would draw from the program's
    )
    results = iter(loader)  # before the bar, which starts a thread
    with tqdm(total=total, desc="Warming the cache", unit=" samples", disable=not progress) as bar:
        for count, has_room in results:
            bar.update(count)
            if not has_room:
                break
