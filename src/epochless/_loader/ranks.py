"""Which rank this is, what `shard=` asks for, and whether the ranks of a sharded loader draw one order."""

import collections
import numbers
import os
from typing import Any, NamedTuple

import numpy as np
import torch

from epochless._system.signals import ignoring_failure
from epochless._system.torch_compat import default_store

_compared: collections.Counter[str] = collections.Counter()


class Part(NamedTuple):
    """One of `world` shares of the data."""

    rank: int
    world: int


def place_in_job() -> Part:
    """Asked anew for each pass, since a loader is often built before the process group."""
    if _has_group():
        return Part(int(torch.distributed.get_rank()), int(torch.distributed.get_world_size()))
    # SLURM_NTASKS is also set for a lone process that sbatch starts without srun.
    return Part(_variable("RANK", "SLURM_PROCID") or 0, _variable("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1)


def parse_shard(shard: Any) -> Part | None:
    """The share that `shard=` stands for."""
    shard = bool(shard) if isinstance(shard, np.bool_) else shard
    if shard is False or shard is None:
        return None
    if shard is True:
        part = place_in_job()
        if part.rank >= part.world:
            raise ValueError(
                f"shard=True finds that this is rank {part.rank}, but not how many ranks there are. Call "
                "torch.distributed.init_process_group() first, set WORLD_SIZE, or pass shard=(rank, world)."
            )
        return part
    pair = tuple(shard) if isinstance(shard, tuple | list) else ()
    if len(pair) != 2 or not all(isinstance(number, numbers.Integral) for number in pair):
        raise TypeError(f"shard must be True, False or two whole numbers (rank, world), not {shard!r}.")
    if not 0 <= pair[0] < pair[1]:
        raise ValueError(f"shard={shard!r} must be (rank, world), with the rank from 0 up to world - 1.")
    return Part(int(pair[0]), int(pair[1]))


def others_agree(subject: str, value: str) -> bool:
    """Whether the first rank to get here found the same value. Nobody waits, so a rank may also never come."""
    _compared[subject] += 1
    if _has_group():
        with ignoring_failure():  # not every kind of store can do this
            first = default_store().compare_set(f"epochless/{subject}/{_compared[subject]}", "", value)
            return bool(first == value.encode())
    return True


def _has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _variable(*names: str) -> int | None:
    text = next(filter(None, map(os.environ.get, names)), "")
    return int(text) if text.isdigit() else None
