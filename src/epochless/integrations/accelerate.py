"""Accelerate: `prepare(accelerator, loader)` in place of `accelerator.prepare(loader)`."""

import dataclasses
from typing import Any

from accelerate import Accelerator
from torch.utils import data

from epochless._loader.dataloader import DataLoader
from epochless.integrations._prepared import PreparedLoader, share_of, share_seeds

__all__ = ["PreparedLoader", "prepare"]


def prepare(accelerator: Accelerator, loader: data.DataLoader[Any]) -> PreparedLoader:
    """Shard the loader and place its batches as Accelerate does, keeping live edits, worker recovery and resume.

    Use the result from here on: it shares the dataset with `loader`, but not the position. Its position is
    part of `accelerator.save_state` and `load_state`.
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if getattr(loader, "_is_accelerate_prepared", False) or hasattr(loader, "base_dataloader"):
        raise ValueError("Accelerate has already prepared this loader. Leave it out of accelerator.prepare(...).")
    _check_shard(accelerator, loader)
    ours: DataLoader[Any] = DataLoader.from_loader(loader, shard=False)  # Accelerate deals the batches out
    adapter = _adapt(accelerator, ours)
    if accelerator.num_processes > 1 and not PreparedLoader.dispatches(adapter):
        names = "seed", "max_restarts", "max_errors", "unwatched", "in_order"
        ours = DataLoader.from_loader(adapter.base_dataloader, **{name: getattr(ours, name) for name in names})
    share_seeds(accelerator, ours)
    prepared = PreparedLoader(adapter, ours)
    # Not as one of its stateful loaders: all ranks would write one file at once, each with a state of its own.
    accelerator.register_for_checkpointing(prepared)
    return prepared


def _check_shard(accelerator: Accelerator, loader: Any) -> None:
    """Accelerate's split takes the place of ours, so a share that is spelled out must be the same one."""
    if isinstance(loader, DataLoader) and loader._shard_is_ours and isinstance(loader.shard, tuple | list):
        theirs = tuple(share_of(accelerator))
        if tuple(loader.shard) != theirs:
            raise ValueError(
                f"The loader has shard={loader.shard}, but Accelerate would give this process the share {theirs}. "
                "Leave out shard=, or use the loader without prepare() and move its batches to the device yourself."
            )


def _adapt(accelerator: Accelerator, loader: DataLoader[Any]) -> Any:
    """Accelerate's wrapper for the loader. With `seed=` the order is ours, and the same on all ranks already."""
    config, seeded = accelerator.dataloader_config, loader.seed is not None
    samplers = [getattr(outer, "sampler", None) for outer in (loader.batch_sampler, loader.sampler)]
    unseeded: list[Any] = [sampler for sampler in samplers if getattr(sampler, "generator", False) is None]
    accelerator.dataloader_config = dataclasses.replace(
        config, use_stateful_dataloader=False, use_seedable_sampler=config.use_seedable_sampler and not seeded
    )
    try:
        adapter = accelerator.prepare_data_loader(loader)
    finally:
        accelerator.dataloader_config = config
    for sampler in unseeded if seeded else ():
        if sampler.generator is not None:
            sampler.generator = adapter.synchronized_generator = None
            adapter.rng_types = [kind for kind in adapter.rng_types or () if kind != "generator"]
    return adapter
