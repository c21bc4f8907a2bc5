"""One cache for all DataLoader workers, and a DataLoader that follows edits, runs endlessly and resumes exactly."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "epochless needs POSIX shared memory and locks, which Windows lacks. Use WSL: run `wsl --install`, "
        "then install epochless inside it."
    )

from epochless._api import fork as _fork
from epochless._api import stored as _stored
from epochless._api.containers import SharedDict, SharedList
from epochless._api.dataset import CachedDataset, cached
from epochless._api.memoize import memoize
from epochless._check.report import check
from epochless._loader.dataloader import DataLoader
from epochless._loader.schedule.mixed import MixedSampler
from epochless._system.warnings import EpochlessWarning

_fork.register()
_stored.register()

__all__ = [
    "CachedDataset",
    "DataLoader",
    "EpochlessWarning",
    "MixedSampler",
    "SharedDict",
    "SharedList",
    "cached",
    "check",
    "memoize",
]
