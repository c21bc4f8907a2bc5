"""The samplers that `shard=` can be used with."""

import sys
from typing import Any

from torch.utils import data

from epochless._loader.schedule.mixed import MixedSampler
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.schedule.samplers import RandomSampler, SequentialSampler

_NEED_NO_SEED = data.BatchSampler, data.SequentialSampler, SequentialSampler, MixedSampler, list, tuple, range


def is_rebuilt_by_lightning() -> bool:
    """Whether Lightning or Fabric is calling the constructor, to put a DistributedSampler into a copy of the loader."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_reinstantiate_wrapped_cls":
        frame = frame.f_back
    return frame is not None


def without_lightnings_split(sampler: Any, dataset: Any, seeded: bool) -> Any:
    """The sampler that Lightning has wrapped or replaced. Without a seed, that was one which does not shuffle."""
    if type(sampler) is data.DistributedSampler:
        return (RandomSampler if sampler.shuffle and seeded else SequentialSampler)(dataset)
    return getattr(sampler.dataset, "_sampler", sampler) if isinstance(sampler, data.DistributedSampler) else sampler


def check(dataset: Any, sampler: Any, seeded: bool) -> None:
    """Raise unless every rank can draw the whole order, and the same one."""
    if isinstance(dataset, data.IterableDataset | data.MapDataPipe):
        raise ValueError(
            f"shard= deals out indices, and cannot split a {type(dataset).__name__}. Leave it out, and let the dataset "
            "yield only this rank's share, as with datasets.distributed.split_dataset_by_node or wds.split_by_node."
        )
    chain = SamplerChain(sampler, dataset)
    if (splitter := chain.splitter()) is not None:
        raise ValueError(
            f"{type(splitter).__name__} splits the samples among the ranks, and shard= would split them again. Leave "
            "out one of the two. shuffle=True, seed=0, shard=True takes the place of a DistributedSampler."
        )
    if not seeded and not all(type(member) in _NEED_NO_SEED for member in chain.members):
        raise ValueError(
            "shard= needs seed= with this sampler, so that every rank draws the same order. Pass the same number on "
            "all ranks, such as seed=0."
        )
