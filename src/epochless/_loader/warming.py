"""Filling a cache ahead of training."""

from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from epochless._loader.cached import Access, access_to
from epochless._loader.dataloader import DataLoader
from epochless._loader.errors.ledger import SampleError, summary
from epochless._system.cores import usable_cores
from epochless._system.warnings import warn

_LARGEST_CHUNK = 64  # samples per task: few enough for a smooth bar and an even finish
_LOADS_PER_THREAD = 4  # in a task, so that the slowest holds the others up less
_MOST_ERRORS = 10_000  # or a tenth of the samples: more than that is a wrong path, not some bad files
_SHOWN = 5


class _Filling:
    """A dataset whose samples are whether the cache has room left once it has loaded them."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache

    def __len__(self) -> int:
        return len(self.cache.__wrapped__)

    def __getitems__(self, indices: Sequence[int]) -> list[bool]:
        return [_access(self.cache).fill(indices)] * len(indices)

    def _epochless_parts_(self) -> tuple[str, ...]:
        return ("cache",)


def warm(cache: Any, num_workers: int | None, progress: bool) -> list[SampleError]:
    """Returns the samples that failed."""
    total, workers = len(cache.__wrapped__), usable_cores() if num_workers is None else num_workers
    size = max(1, min(_LARGEST_CHUNK, total // (8 * max(1, workers))), _LOADS_PER_THREAD * _access(cache).threads)
    loader: DataLoader[Any] = DataLoader(
        _Filling(cache),  # type: ignore[arg-type]
        batch_size=size,
        num_workers=min(workers, -(-total // size)),
        collate_fn=list,
        generator=torch.Generator(),  # or it would draw from the program's
        in_order=False,
        max_errors=max(_MOST_ERRORS, total // 10),
    )
    tolerance = loader._runtime.tolerance
    tolerance.ledger.warns = tolerance.keeps_step = False
    with loader, _Bar(total=total, desc="Warming the cache", unit=" samples", disable=not progress) as bar:
        for has_room in loader:
            bar.update(len(has_room))
            if not all(has_room):
                break
    errors = sorted(loader.errors, key=lambda failed: failed.index)
    if errors and len(errors) == total:
        raise errors[0].error
    if errors:
        shown = "".join(f"\n  {summary(error)}" for _, error in errors[:_SHOWN])
        warn(
            f"warm() could not load {len(errors):,} of {total:,} samples, which its result lists in .errors. Repair "
            f"or remove them, or pass max_errors= to the DataLoader.{shown}"
        )
    return errors


def _access(cache: Any) -> Access:
    access = access_to(cache)
    assert access is not None
    return access


class _Bar(tqdm):  # type: ignore[type-arg]
    """Without the thread that tqdm would start before the workers are forked."""

    monitor_interval = 0
