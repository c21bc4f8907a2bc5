"""`cached`: a map-style dataset whose samples are loaded once for all processes."""

import array
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from epochless._warnings import warn
from epochless.cache import lifting, looks, warming
from epochless.cache.keeper import Keeper, Options
from epochless.cache.keys import canonical, listed_indices
from epochless.cache.lifting import Lifter
from epochless.cache.probes import Probes, RandomSourceError
from epochless.cache.shelf import Gathered, Shelf
from epochless.cache.stats import CacheStats
from epochless.cache.storage import Directory, Storage
from epochless.codec.gather import Allocate
from epochless.store.memory import Key
from epochless.store.sizes import Size
from epochless.watch.digest import NotPortable, digest
from epochless.watch.walk import Excluded

_VECTORISED_FROM = 8  # indices; fewer are looked up faster one by one
_SELECTIONS = slice, list, range, np.ndarray, torch.Tensor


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
    """What `cached` returns. Attributes other than its own are read from and written to `dataset`."""

    dataset: Any
    after: Callable[..., Any] | None
    _epochless_options: Options
    _epochless_probes: Probes
    _epochless_keeper: Keeper | None  # None in a worker, which is told of edits and never looks for them
    _epochless_shelf: Shelf | None
    _epochless_lifts: bool
    _epochless_closed: bool
    _epochless_edits: tuple[tuple[int, str, int], ...]  # owner's id, name, and the number of the look that found it

    def __init__(self, dataset: Any, after: Callable[..., Any] | None, options: Options) -> None:
        self.dataset, self.after = dataset, after
        self._epochless_options, self._epochless_probes = options, Probes(options.allow_random)
        self._epochless_closed, self._epochless_edits = False, ()
        self._epochless_lifts = bool(lifting.lifted_names(dataset))
        self._epochless_shelf = self._keep(Keeper(dataset, options)).open(dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._read([index], batched=False)[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        return list(self._read(indices, batched=True))

    def __len__(self) -> int:
        length, keeper = len(self.dataset), self._epochless_keeper
        if keeper is not None and keeper.can_afford_a_look():  # a loop over the indices is about to start
            self._epochless_refresh_(new_pass=False)
        return length

    def stats(self) -> CacheStats:
        """Hits, misses, entries and bytes, over all processes."""
        shelf, keeper = self._epochless_shelf, self._epochless_keeper
        return (
            keeper.stats()
            if keeper and (self._owner() or self._epochless_closed)
            else shelf.stats()
            if shelf
            else CacheStats(0, 0, 0, 0)
        )

    def warm(self, num_workers: int | None = None, progress: bool = True) -> CacheStats:
        """Load every sample now, with one worker per core by default. Stops early when the cache is full."""
        self._epochless_refresh_(new_pass=False)
        warming.warm(self, num_workers, progress)
        return self.stats()

    def invalidate(self, indices: Any = None) -> None:
        """Forget one sample, several, or all, in every process and tier: say, after their files changed."""
        self._epochless_refresh_(new_pass=False)
        shelf = self._epochless_shelf
        if shelf is None:
            return
        if indices is None:
            return shelf.invalidate(None)
        keys = [_key(self._normalised(index), shelf.store.dense) for index in listed_indices(indices, self.dataset)]
        if None in keys:
            raise TypeError(f"invalidate() takes an index, several, a slice or a mask, not {indices!r}.")
        return shelf.invalidate([key for key in keys if key is not None])

    def close(self) -> None:
        """Give the memory back, unless other processes share it by name. Later reads go to the source."""
        keeper = self._owner()
        self._epochless_closed, self._epochless_shelf = True, None
        if keeper is not None:
            keeper.close()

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
        looks.before_copying(self)
        keeper = self._epochless_keeper
        own = {
            "_epochless_keeper": keeper.past if keeper else (0, 0),
            "_epochless_shelf": copy.copy(self._epochless_shelf),
        }
        return vars(self) | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _epochless_keeper=None)
        if get_worker_info() is None:
            self._keep(Keeper(self.dataset, self._epochless_options, self._epochless_shelf, state["_epochless_keeper"]))

    def _epochless_parts_(self) -> tuple[str, ...]:
        return "dataset", "after", "_epochless_shelf", "_epochless_lifts", "_epochless_edits"

    def _epochless_refresh_(self, new_pass: bool) -> None:
        """Look for edits, and move to a new shelf if there are any."""
        keeper = self._owner()
        if keeper is None:
            return
        with keeper.identity.mutex:
            self._epochless_shelf = None  # if the look fails or is interrupted, nothing is served until one succeeds
            if edits := keeper.look(self.dataset, new_pass):
                found = {(owner, name): look for owner, name, look in self._epochless_edits}
                look = max(found.values(), default=0) + 1
                found.update({(id(edit.owner), edit.name): look for edit in edits})
                self._epochless_edits = tuple((*edit, look) for edit, look in found.items())
                self._epochless_lifts = bool(lifting.lifted_names(self.dataset))
            self._epochless_shelf, warning = keeper.move(self.dataset)
        if warning:
            warn(warning)

    def _epochless_batch_(
        self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate
    ) -> tuple[Any, bool]:
        """The loader's way in, for when `collate` is torch's default: gathers the batch directly if it can.
        Also tells whether it did so from memory, in which case none of the user's code has run."""
        result = self._read(indices, batched=True, allocate=allocate)
        return (result.batch, result.warm) if isinstance(result, Gathered) else (collate(result), False)

    def _epochless_fill_(self, indices: Sequence[int]) -> bool:
        """Load these into the cache. False once it has no room."""
        self._read(indices, batched=True, finish=False)
        shelf = self._epochless_shelf
        return shelf is not None and (
            shelf.storage.tiers is not None or (shelf.store.admitting and not shelf.store.full)
        )

    def _owner(self) -> Keeper | None:
        keeper = self._epochless_keeper
        if keeper is None or self._epochless_closed:
            return None
        return keeper if keeper.in_worker or get_worker_info() is None else None

    def _keep(self, keeper: Keeper) -> Keeper:
        self._epochless_keeper = keeper
        looks.caches[id(self)] = self
        if keeper.options.storage.portable:
            weakref.finalize(self, keeper.settle)
        return keeper

    def _current_shelf(self, keeper: Keeper | None) -> Shelf | None:
        if keeper is None:
            return self._epochless_shelf
        looks.before_reading(self)
        while (shelf := self._epochless_shelf) is None or shelf.store.retired or keeper.identity.rebound(self.dataset):
            with keeper.identity.mutex:
                if self._epochless_shelf is shelf:  # or another thread has just looked
                    self._epochless_refresh_(new_pass=False)
                    return self._epochless_shelf
        return shelf

    def _read(
        self, indices: Sequence[Any], batched: bool, allocate: Allocate | None = None, finish: bool = True
    ) -> Any:
        keeper = self._owner()
        shelf, options = self._current_shelf(keeper), self._epochless_options
        lifter = Lifter(self.dataset, options.encoded) if self._epochless_lifts else None
        indices, keys = self._keys(indices, shelf.store.dense if shelf else 0)
        samples: Iterable[Any] | Gathered
        if shelf is None or keys is None or not indices:
            if shelf is not None and indices:
                shelf.warn_once(
                    "selection",
                    f"{shelf.label} was indexed with something that is not one key, such as a slice or a list. "
                    "Such reads are not cached.",
                )
            samples, lifter = _fetch(self.dataset, batched, indices), None
        else:
            if allocate is not None and not (self.after is None and (lifter is None or lifter.idle(indices))):
                allocate = None
            originals = None if isinstance(keys, np.ndarray) else dict(zip(keys, indices, strict=True))
            load = functools.partial(self._load, shelf, lifter, batched, originals)
            try:
                samples = shelf.read(keys, load, allocate)
            except RandomSourceError:
                shelf.invalidate(None)  # samples that passed by luck are frozen too
                raise
        if isinstance(samples, Gathered) or not finish:
            return samples
        if lifter is not None and batched and lifter.finishes_batches():
            samples = lifter.finish_batch(list(samples))
        elif lifter is not None:  # lazily: a sample's transform and its `after` draw in turn, whatever the batch
            samples = (lifter.finish(index, sample) for index, sample in zip(indices, samples, strict=True))
        if (after := self.after) is not None and options.with_index:
            samples = (after(sample, index) for sample, index in zip(samples, indices, strict=True))
        elif after is not None:
            samples = (after(sample) for sample in samples)
        return list(samples)

    def _keys(self, indices: Sequence[Any], dense: int) -> tuple[list[Any], Any]:
        """The indices in their one spelling, and their keys, or None if one of them has none."""
        if isinstance(indices, np.ndarray | torch.Tensor) and indices.ndim == 1:
            indices = indices.tolist()
        indices = list(indices)
        if len(indices) >= _VECTORISED_FROM and set(map(type, indices)) == {int}:
            with contextlib.suppress(OverflowError):
                packed = array.array("q", indices)
                unsigned = np.frombuffer(packed, np.uint64)  # so that a negative index is too large
                if unsigned.item(unsigned.argmax()) < dense:
                    return indices, unsigned.view(np.int64)
        indices = [index if type(index) is int and index >= 0 else self._normalised(index) for index in indices]
        keys = [_key(index, dense) for index in indices]
        return indices, None if None in keys else keys

    def _normalised(self, index: Any) -> Any:
        index, source = canonical(index), self.dataset
        if type(index) is int and index < 0 and hasattr(source, "__len__") and not isinstance(source, Mapping):
            return index + len(source) if -index <= len(source) else index
        return index

    def _load(
        self, shelf: Shelf, lifter: Lifter | None, batched: bool, originals: dict[Key, Any] | None, keys: list[Key]
    ) -> Iterator[Any]:
        source, probes = self.dataset, self._epochless_probes
        indices = keys if originals is None else [originals[key] for key in keys]
        together = batched and lifter is None and bool(getattr(source, "__getitems__", None))
        load_one = lifter.load if lifter else source.__getitem__

        def fetch(some: list[Any]) -> list[Any]:
            return _fetch(source, True, some) if together else [load_one(index) for index in some]

        keeper, active = self._owner(), True
        if keeper is not None and shelf.storage.portable:
            keeper.unverified += keys
        with keeper.identity.loading() if keeper else contextlib.nullcontext():
            if together:
                yield from (
                    probes.fetch(source, fetch, indices, shelf.segment)
                    if probes.active(shelf.segment)
                    else fetch(indices)
                )
            for index in () if together else indices:
                active = active and probes.active(shelf.segment)
                yield probes.fetch(source, fetch, [index], shelf.segment)[0] if active else load_one(index)


def _is_own(name: str) -> bool:
    return name in ("dataset", "after") or name.startswith("_epochless_")


def _key(index: Any, dense: int) -> Key | None:
    if type(index) is int and 0 <= index < dense:
        return index
    try:
        return None if isinstance(index, _SELECTIONS) else digest(index)
    except NotPortable:
        return None


def _fetch(source: Any, batched: bool, indices: list[Any]) -> list[Any]:
    if not (batched and getattr(source, "__getitems__", None)):
        return [source[index] for index in indices]
    samples = source.__getitems__(indices)
    if not isinstance(samples, list | np.ndarray | torch.Tensor) or len(samples) != len(indices):
        raise TypeError(
            f"{type(source).__name__}.__getitems__ returned a {type(samples).__name__}, not a list with one sample for "
            "each index, so its samples cannot be cached one by one. Return such a list, and collate in collate_fn."
        )
    return list(samples)
