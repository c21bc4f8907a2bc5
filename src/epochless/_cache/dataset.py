"""`cached`: a map-style dataset whose samples are loaded once for all processes."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from epochless._cache import torch_hooks, transform_split
from epochless._cache import warm as warming
from epochless._cache.keys import key_of, listed_indices, normalised
from epochless._cache.options import Directory, Storage
from epochless._cache.owner import CacheOwner, Options
from epochless._cache.probes import Probes
from epochless._cache.read import Read
from epochless._cache.stats import CacheStats
from epochless._cache.tiered import TieredCache
from epochless._cache.transform_split import TransformSplitter
from epochless._codec.batch.gather import Allocate
from epochless._sizes import Size
from epochless._warnings import warn
from epochless._watch.walk import Excluded


def cached(
    dataset: Any,
    *,
    after: Callable[..., Any] | None = None,
    with_index: bool = False,
    encoded: bool = False,
    ignore: str | Iterable[str] = (),
    allow_random: bool = False,
    memory: Size | None = None,
    name: str | None = None,
    version: Any = None,
    directory: Directory | None = None,
    disk: Size | None = None,
    remote: str | None = None,
) -> "CachedDataset":
    """Wrap a map-style dataset so that each sample is loaded once, for all workers and passes.

    An edit to the dataset starts a new cache. Module globals, class attributes and the contents of files are
    not watched: change `version`, or call `invalidate()`, when they change.

    Args:
        after: runs on every read, so random augmentation goes here. The transforms of known torchvision
            and timm datasets run on every read anyway.
        with_index: call `after(sample, index)`.
        encoded: keep an image folder's files, not their pixels.
        ignore: attributes that do not affect the cached sample.
        allow_random: cache a dataset that draws random numbers, keeping one draw of each sample.
        memory: the budget. By default the cache fills while a quarter of the memory stays available.
        name: share the cache with this user's other processes on this machine.
        version: any plain value that is part of the source's identity.
        directory: keep samples on disk too, for later runs, within the budget `disk`.
        remote: keep samples on a Valkey or Redis server too, for other machines.
    """
    _check_source(dataset)
    storage = Storage.parse(memory, name, directory, disk, remote)
    options = Options(storage, Excluded.parse(ignore, "ignore"), version, encoded, with_index, allow_random)
    return CachedDataset(dataset, after, options)


def _check_source(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            f"{type(dataset).__name__} is an IterableDataset, whose samples have no index to be cached under. "
            "Put @memoize on the function that downloads or decodes one item instead."
        )
    if isinstance(dataset, type) or not hasattr(type(dataset), "__getitem__"):
        hint = " For a function, use @memoize." if callable(dataset) and not isinstance(dataset, type) else ""
        raise TypeError(f"cached() takes a dataset object with __getitem__, not {dataset!r}.{hint}")


class CachedDataset(Dataset[Any]):
    """What `cached` returns. Attributes other than its own are read from and written to `dataset`.

    Its private names have a prefix so that they hide none of the source's.
    """

    dataset: Any
    after: Callable[..., Any] | None
    _epochless_options: Options
    _epochless_probes: Probes
    _epochless_keeper: CacheOwner | None  # None in a worker, which is told of edits and never looks for them
    _epochless_shelf: TieredCache | None
    _epochless_lifts: bool
    _epochless_closed: bool
    _epochless_edits: tuple[tuple[int, str, int], ...]  # owner's id, name, and the number of the look that found it

    def __init__(self, dataset: Any, after: Callable[..., Any] | None, options: Options) -> None:
        self.dataset, self.after = dataset, after
        self._epochless_options, self._epochless_probes = options, Probes(options.allow_random)
        self._epochless_closed, self._epochless_edits = False, ()
        self._epochless_lifts = bool(transform_split.transform_attributes(dataset))
        self._epochless_shelf = self._epochless_keep_(CacheOwner(dataset, options)).open(dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._epochless_read_(batched=False).samples([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        return self._epochless_read_(batched=True).samples(indices)

    def __len__(self) -> int:
        length, owner = len(self.dataset), self._epochless_keeper
        if owner is not None and owner.can_afford_a_look() and not torch_hooks.our_loader_is_asking():
            self._epochless_refresh_(new_pass=False)  # a loop over the indices is about to start
        return length

    def stats(self) -> CacheStats:
        """Hits, misses, entries and bytes, over all processes."""
        tiered, owner = self._epochless_shelf, self._epochless_keeper
        if owner is not None and (tiered is None or tiered is owner.tiered):
            return owner.stats()
        return CacheStats(0, 0, 0, 0) if tiered is None else tiered.stats()

    def warm(self, num_workers: int | None = None, progress: bool = True) -> CacheStats:
        """Load every sample now, with one worker per core by default. Stops early when the cache is full."""
        self._epochless_refresh_(new_pass=False)
        warming.warm(self, num_workers, progress)
        return self.stats()

    def invalidate(self, indices: Any = None) -> None:
        """Forget one sample, several, or all, in every process and tier: say, after their files changed."""
        self._epochless_refresh_(new_pass=False)
        tiered = self._epochless_shelf
        if tiered is None:
            return
        if indices is None:
            return tiered.invalidate(None)
        keys = [
            key_of(normalised(index, self.dataset), tiered.store.dense)
            for index in listed_indices(indices, self.dataset)
        ]
        if None in keys:
            raise TypeError(f"invalidate() takes an index, several, a slice or a mask, not {indices!r}.")
        return tiered.invalidate([key for key in keys if key is not None])

    def close(self) -> None:
        """Give the memory back, unless other processes share it by name. Later reads go to the source."""
        owner = self._epochless_owner_()
        self._epochless_closed, self._epochless_shelf = True, None
        if owner is not None:
            owner.close()

    def __repr__(self) -> str:
        return f"cached({self.dataset!r})"

    def __getattr__(self, name: str) -> Any:
        if _is_own(name) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset":
            _check_source(value)
        elif name == "after" and value is not None and not callable(value):
            raise TypeError(f"after= takes a function of the sample, not {value!r}. Chain several with Compose.")
        vars(self).__setitem__(name, value) if _is_own(name) else setattr(self.dataset, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.dataset, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.dataset)})

    def __getstate__(self) -> dict[str, Any]:
        torch_hooks.before_copying(self)
        owner = self._epochless_keeper
        own = {
            "_epochless_keeper": owner.past if owner else (0, 0),
            "_epochless_shelf": copy.copy(self._epochless_shelf),
        }
        return vars(self) | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _epochless_keeper=None)
        if get_worker_info() is None:
            self._epochless_keep_(
                CacheOwner(self.dataset, self._epochless_options, self._epochless_shelf, state["_epochless_keeper"])
            )

    def _epochless_parts_(self) -> tuple[str, ...]:
        return "dataset", "after", "_epochless_shelf", "_epochless_lifts", "_epochless_edits"

    def _epochless_refresh_(self, new_pass: bool) -> None:
        """Look for edits, and move to a new shelf if there are any."""
        owner = self._epochless_owner_()
        if owner is None:
            return
        with owner.identity.mutex:
            self._epochless_shelf = None  # if the look fails or is interrupted, nothing is served until one succeeds
            if edits := owner.look(self.dataset, new_pass):
                found = {(owner, name): look for owner, name, look in self._epochless_edits}
                look = max(found.values(), default=0) + 1
                found.update({(id(edit.owner), edit.name): look for edit in edits})
                self._epochless_edits = tuple((*edit, look) for edit, look in found.items())
                self._epochless_lifts = bool(transform_split.transform_attributes(self.dataset))
            self._epochless_shelf, warning = owner.move(self.dataset)
        if warning:
            warn(warning)

    def _epochless_batch_(
        self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate
    ) -> tuple[Any, bool]:
        """The loader's way in, for when `collate` is torch's default: gathers the batch directly if it can.
        Also tells whether it did so from memory, in which case none of the user's code has run."""
        result = self._epochless_read_(batched=True).batch(indices, collate, allocate)
        return result.batch, result.warm

    def _epochless_fill_(self, indices: Sequence[int]) -> bool:
        """Load these into the cache. False once it has no room."""
        self._epochless_read_(batched=True).fill(indices)
        tiered = self._epochless_shelf
        return tiered is not None and (
            tiered.storage.tiers is not None or (tiered.store.admitting and not tiered.store.full)
        )

    def _epochless_owner_(self) -> CacheOwner | None:
        owner = self._epochless_keeper
        if owner is None or self._epochless_closed:
            return None
        return owner if owner.in_worker or get_worker_info() is None else None

    def _epochless_keep_(self, owner: CacheOwner) -> CacheOwner:
        self._epochless_keeper = owner
        torch_hooks.caches[id(self)] = self
        if owner.options.storage.portable:
            weakref.finalize(self, owner.settle)
        return owner

    def _epochless_current_shelf_(self, owner: CacheOwner) -> TieredCache | None:
        torch_hooks.before_reading(self)
        while (tiered := self._epochless_shelf) is None or tiered.store.retired or owner.identity.rebound(self.dataset):
            with owner.identity.mutex:
                if self._epochless_shelf is tiered:  # or another thread has just looked
                    self._epochless_refresh_(new_pass=False)
                    return self._epochless_shelf
        return tiered

    def _epochless_read_(self, batched: bool) -> Read:
        owner, options = self._epochless_owner_(), self._epochless_options
        tiered = self._epochless_shelf if owner is None else self._epochless_current_shelf_(owner)
        splitter = TransformSplitter(self.dataset, options.encoded) if self._epochless_lifts else None
        return Read(
            self.dataset, tiered, owner, self._epochless_probes, splitter, self.after, options.with_index, batched
        )


def _is_own(name: str) -> bool:
    return name in ("dataset", "after") or name.startswith("_epochless_")
