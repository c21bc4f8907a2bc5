"""One cache for all DataLoader workers, and a DataLoader that follows edits, runs endlessly and resumes exactly."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "epochless needs POSIX shared memory and locks, which Windows lacks. Use WSL: run `wsl --install`, "
        "then install epochless inside it."
    )

from epochless._warnings import EpochlessWarning
from epochless.cache.containers import SharedDict, SharedList
from epochless.cache.dataset import CachedDataset, cached
from epochless.cache.memoize import memoize
from epochless.loader.loader import DataLoader

__all__ = ["CachedDataset", "DataLoader", "EpochlessWarning", "SharedDict", "SharedList", "cached", "memoize"]
