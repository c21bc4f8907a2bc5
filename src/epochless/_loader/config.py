"""A loader's attributes as they are when a pass opens. Frameworks assign some of them after construction."""

import multiprocessing
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from epochless._loader.arguments import as_count_or_share
from epochless._loader.ranks import Part, parse_shard, place_in_job
from epochless._system.signals import pass_on_interruption
from epochless._system.torch_compat import reported_length
from epochless._watch.paths import Excluded

if TYPE_CHECKING:
    from epochless._loader.dataloader import DataLoader
    from epochless._loader.errors.suspects import Suspects

NO_ERRORS_IN_STREAMS = (
    "max_errors= needs a map-style dataset, since an iterator that has raised cannot go on. In an IterableDataset, "
    "put try and except around the loading of one item."
)


@dataclass(frozen=True)
class LoaderConfig:
    """All that the schedule and the executors know of a loader."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    sampler: Any  # of batches if `batched`, otherwise of single indices
    batched: bool
    batch_size: int | None
    drop_last: bool
    workers: int
    prefetch: int
    persistent: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    pin_memory_device: str
    context: Any
    worker_init_fn: Callable[[int], Any] | None
    generator: torch.Generator | None
    seed: int | None
    rank: int  # among those that load different data
    rank_was_given: bool
    world: int
    shard: Part | None
    max_restarts: int
    max_errors: int | float  # a count, or a share
    suspects: "Suspects"
    unwatched: Excluded
    reported_length: int | None

    @classmethod
    def of(cls, loader: "DataLoader[Any]") -> "LoaderConfig":
        batched = loader.batch_sampler is not None
        shard = parse_shard(loader.shard) if loader._shard_is_ours else None
        rank, world = shard or place_in_job()
        return cls(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            sampler=loader.batch_sampler if batched else loader.sampler,
            batched=batched,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            workers=loader.num_workers,
            prefetch=2 if loader.prefetch_factor is None else loader.prefetch_factor,
            persistent=loader.persistent_workers,
            in_order=loader.in_order,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            context=loader.multiprocessing_context or multiprocessing,
            worker_init_fn=loader.worker_init_fn,
            generator=loader.generator,
            seed=int(loader.seed) if loader._seed_is_ours and loader.seed is not None else None,
            rank=rank if loader._given_rank is None else loader._given_rank,
            rank_was_given=loader._given_rank is not None or shard is not None,
            world=world,
            shard=shard,
            max_restarts=loader.max_restarts,
            max_errors=as_count_or_share(loader.max_errors, "max_errors")
            if loader._max_errors_is_ours and loader.max_errors
            else 0,
            suspects=loader._runtime.tolerance.suspects,
            unwatched=Excluded.parse(loader.unwatched, "unwatched"),
            reported_length=reported_length(loader),
        )

    def check(self) -> None:
        """torch finds these only when a pass starts, and raises this type."""
        if self.timeout and not self.workers:
            raise AssertionError("A timeout needs workers to wait for: use timeout=0 with num_workers=0.")
        if self.workers and self.prefetch <= 0:
            raise AssertionError("prefetch_factor must be at least 1 when there are workers.")
        if self.max_errors and self.stream:
            raise ValueError(NO_ERRORS_IN_STREAMS)
        if self.pin_memory and self.pin_memory_device:
            message = f"pin_memory_device is deprecated, and {self.pin_memory_device!r} is ignored"
            warnings.warn(f"{message}: memory is pinned for the current accelerator.", stacklevel=2)

    @property
    def stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def forks(self) -> bool:
        return bool(self.context.get_start_method() == "fork")

    def samples_in(self, indices: Any) -> list[Any]:
        """Of what the sampler gave for one batch."""
        return list(indices) if self.batched else [indices]

    def dataset_length(self) -> int | None:
        return length_of(self.dataset)

    def same_workers(self, other: "LoaderConfig") -> bool:
        """Whether workers that were started for `other` can serve this."""
        names = "workers", "context", "worker_init_fn", "unwatched", "seed", "pin_memory", "shard"
        return all(getattr(self, name) == getattr(other, name) for name in names)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception as error:
        pass_on_interruption(error)
        return None
