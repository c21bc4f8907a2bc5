"""The names and keys in pickles of format 1, which are only read."""

from typing import Any

# By module under `epochless`, each name with where it is today.
NAMES = {
    "cache.containers": {"SharedDict": "_api.containers.SharedDict", "SharedList": "_api.containers.SharedList"},
    "cache.dataset": {"CachedDataset": "_api.dataset.CachedDataset"},
    "cache.keeper": {"Options": "_cache.options.Options"},
    "cache.memoize": {"Memoized": "_api.memoize.Memoized", "_by_name": "_api.memoize.memoized_by_name"},
    "cache.probes": {"Probes": "_compat.pickles.Attributes"},
    "cache.shelf": {"_attach": "_cache.tiered.attach_cache"},
    "cache.stats": {"CacheStats": "_cache.stats.CacheStats"},
    "cache.storage": {"Storage": "_cache.options.Storage"},
    "loader.cursor": {
        "Cursor": "_loader.schedule.cursor.Cursor",
        "Opening": "_loader.schedule.cursor.EpochStart",
        "Lane": "_loader.schedule.cursor.ShardState",
    },
    "loader.loader": {"DataLoader": "_loader.dataloader.DataLoader"},
    "loader.progress": {"Progress": "_compat.pickles.Attributes", "LoaderStats": "_loader.stats.LoaderStats"},
    "loader.samplers": {
        "RandomSampler": "_loader.schedule.samplers.RandomSampler",
        "SequentialSampler": "_loader.schedule.samplers.SequentialSampler",
    },
    "store.budget": {"Budget": "_store.shm.budget.Budget"},
    "store.client": {"Address": "_store.remote.address.Address"},
    "store.segment": {"Segment": "_store.shm.segment.Segment"},
    "store.tiers": {"TierOptions": "_store.tiers.TierOptions"},
    "stored": {"CacheStats": "_cache.stats.CacheStats", "LoaderStats": "_loader.stats.LoaderStats"},  # of format 2
    "watch.walk": {"Excluded": "_watch.paths.Excluded"},
}

_KEYS_OF_A_CACHE = {
    "dataset": "dataset",
    "after": "after",
    "options": "_epochless_options",
    "store": "_epochless_shelf",
    "closed": "_epochless_closed",
    "retired_stats": "_epochless_keeper",
}


class Attributes:
    """Stands for a class that is gone, and holds what its object held."""

    def __init__(self, *ignored: Any) -> None:
        pass


def state_of_a_cache(state: dict[str, Any]) -> dict[str, Any]:
    return state if "format" in state else {"format": 1} | {key: state[old] for key, old in _KEYS_OF_A_CACHE.items()}


def state_of_a_function(state: dict[str, Any]) -> dict[str, Any]:
    earlier: dict[str, Any] = {"_tiered": state.get("_shelf"), "_captured": [], "_has_version": True}
    return earlier | {name: value for name, value in state.items() if name != "_shelf"}
