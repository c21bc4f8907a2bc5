"""Filling a cache ahead of training."""

import functools
import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from tqdm.auto import tqdm

from epochless._codec import pickled
from epochless._transfer.pickler import WorkerPickler
from epochless._watch import assignments
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

_LARGEST_CHUNK = 64  # samples per task: few enough for a smooth bar and an even finish
_LOADS_PER_THREAD = 4  # in a task, so that the slowest holds the others up less


class _Fillable(Protocol):
    """What warming needs of a cached dataset."""

    dataset: Any

    def _epochless_fill_(self, indices: Sequence[int]) -> bool: ...


class _Chunks:
    """A dataset for torch's loader, whose keys are ranges of the cache's."""

    def __init__(self, cache: _Fillable) -> None:
        self.cache = cache

    def __getitem__(self, chunk: range) -> tuple[int, bool]:
        return len(chunk), self.cache._epochless_fill_(chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that lambdas and the values of globals reach spawned workers."""
        variables = assignments.for_new_process(Graph(Roots(dataset=self.cache.dataset)))
        shipped = *variables, WorkerPickler().ship(self.cache)
        return _unship, tuple((stream, list(map(bytearray, buffers))) for stream, buffers in shipped)


def _unship(*shipped: tuple[bytes, list[bytearray]]) -> _Chunks:
    def load(stream: bytes, buffers: list[bytearray]) -> Any:
        return pickled.loads(stream, map(memoryview, buffers))[0]

    for variable in shipped[:-1]:
        assignments.take_on_start(functools.partial(load, *variable))
    return _Chunks(load(*shipped[-1]))


def warm(cache: _Fillable, num_workers: int | None, threads: int, progress: bool) -> None:
    total = len(cache.dataset)
    if num_workers is None:
        num_workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = max(1, min(_LARGEST_CHUNK, total // (8 * max(1, num_workers))), _LOADS_PER_THREAD * threads)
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
