"""The names by which stored data refers to our code.

Pickles name functions and classes by module. The names here are part of the stored formats, and stay as they are
when the code moves. Apart from the package itself, none of these modules is a file.
"""

import sys
import types
from typing import Any

from epochless._api import containers, dataset, memoize
from epochless._cache import options, stats, tiered
from epochless._codec import arrays, classes, images
from epochless._loader import dataloader, pickling
from epochless._loader.schedule import cursor, mixed, samplers
from epochless._loader.stats import LoaderStats
from epochless._store import tiers
from epochless._store.remote import address
from epochless._store.shm import budget, segment
from epochless._verify import probes
from epochless._watch import paths

# What is written today.
_WRITTEN: dict[str, list[Any]] = {
    "epochless": [
        containers.SharedDict,
        containers.SharedList,
        dataloader.DataLoader,
        dataset.CachedDataset,
        mixed.MixedSampler,
    ],
    "epochless.stored": [
        LoaderStats,
        memoize.Memoized,
        memoize.memoized_by_name,
        options.restore_options,
        options.restore_storage,
        samplers.RandomSampler,
        samplers.SequentialSampler,
        segment.attach_segment,
        stats.CacheStats,
        tiered.attach_cache,
    ],
    "epochless.codec.arrays": [
        arrays.rebuild_tensor,
        arrays.rebuild_tensor_as,
        arrays.rebuild_array,
        arrays.rebuild_array_as,
    ],
    "epochless.codec.images": [images.rebuild_image, images.rebuild_unloaded_image],
    "epochless.codec.classes": [classes.rebuild_class],
}

# What pickles of format 1 name, which are only read.
_READ: dict[str, dict[str, Any]] = {
    "cache.containers": {"SharedDict": containers.SharedDict, "SharedList": containers.SharedList},
    "cache.dataset": {"CachedDataset": dataset.CachedDataset},
    "cache.keeper": {"Options": options.Options},
    "cache.memoize": {"Memoized": memoize.Memoized, "_by_name": memoize.memoized_by_name},
    "cache.probes": {"Probes": probes.ProbesOfFormat1},
    "cache.shelf": {"_attach": tiered.attach_cache},
    "cache.stats": {"CacheStats": stats.CacheStats},
    "cache.storage": {"Storage": options.Storage},
    "loader.cursor": {"Cursor": cursor.Cursor, "Opening": cursor.EpochStart, "Lane": cursor.ShardState},
    "loader.loader": {"DataLoader": dataloader.DataLoader},
    "loader.progress": {"Progress": pickling.StateOfFormat1, "LoaderStats": LoaderStats},
    "loader.samplers": {
        "RandomSampler": samplers.RandomSampler,
        "SequentialSampler": samplers.SequentialSampler,
    },
    "store.budget": {"Budget": budget.Budget},
    "store.client": {"Address": address.Address},
    "store.segment": {"Segment": segment.Segment},
    "store.tiers": {"TierOptions": tiers.TierOptions},
    "watch.walk": {"Excluded": paths.Excluded},
}


def register() -> None:
    for name, definitions in _WRITTEN.items():
        for definition in definitions:
            definition.__module__ = name
            setattr(_module(name), definition.__name__, definition)
    for name, members in _READ.items():
        vars(_module(f"epochless.{name}")).update(members)


def _module(name: str) -> types.ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
        setattr(_module(parent), child, module)
    return sys.modules[name]
