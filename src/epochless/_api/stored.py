"""The names by which stored data refers to our code.

Pickles name functions and classes by module. The names here are part of the stored formats, and stay as they are
when the code moves. Apart from the package itself, none of these modules is a file.
"""

import pkgutil
import sys
import types
from typing import Any

from epochless._api import containers, dataset, memoize, stream
from epochless._cache import decoded, options, stats, tiered
from epochless._codec import arrays, classes, images
from epochless._compat import format_1, format_2, pickles
from epochless._loader import dataloader
from epochless._loader.schedule import mixed, samplers
from epochless._loader.stats import LoaderStats
from epochless._store.shm import segment
from epochless._system import warnings

# What is written today.
_WRITTEN: dict[str, list[Any]] = {
    # Each of these stands for one file, in which `inspect` then finds the class.
    "epochless.cache.containers": [containers.SharedDict, containers.SharedList],
    "epochless.cache.dataset": [dataset.CachedDataset],
    "epochless.cache.stats": [stats.CacheStats],
    "epochless.cache.stream": [stream.CachedStream],
    "epochless.loader.loader": [dataloader.DataLoader],
    "epochless.loader.mixed": [mixed.MixedSampler],
    "epochless.loader.progress": [LoaderStats],
    "epochless.warnings": [warnings.EpochlessWarning],
    "epochless.stored": [
        decoded.FileStore,
        format_1.EntriesOfFormat1,
        format_2.EntriesOfFormat2,
        memoize.Memoized,
        memoize.memoized_by_name,
        options.restore_options,
        options.restore_storage,
        samplers.RandomSampler,
        samplers.SequentialSampler,
        segment.attach_segment,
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


def register() -> None:
    for name, definitions in _WRITTEN.items():
        for definition in definitions:
            line = vars(definition).get("__firstlineno__")  # which a class loses with its module
            if isinstance(definition, type) and name != "epochless.stored":
                _module(name).__file__ = sys.modules[definition.__module__].__file__
            definition.__module__ = name
            if line is not None:
                definition.__firstlineno__ = line
            setattr(_module(name), definition.__name__, definition)
    for name, members in pickles.NAMES.items():
        for member, place in members.items():
            setattr(_module(f"epochless.{name}"), member, pkgutil.resolve_name(f"epochless.{place}"))


def _module(name: str) -> types.ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
        setattr(_module(parent), child, module)
    return sys.modules[name]
