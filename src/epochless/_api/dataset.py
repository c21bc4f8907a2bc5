"""`cached`: a map-style dataset whose samples are loaded once for all processes."""

import copy
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset, IterDataPipe, get_worker_info

from epochless._api.stream import CachedStream
from epochless._api.wrapper import Wrapper, checked_after
from epochless._cache import diagnostics, explanation, torch_hooks
from epochless._cache.keys import key_of, listed_indices, normalised
from epochless._cache.loads import Session
from epochless._cache.options import Directory, Options, Storage, parse_threads
from epochless._cache.owner import CacheOwner
from epochless._cache.read import Read
from epochless._cache.stats import CacheStats
from epochless._cache.tiered import TieredCache
from epochless._calls import serving
from epochless._codec.batch.gather import Allocate
from epochless._compat import earlier_tiers, pickles, plan_for
from epochless._fast import catalogue
from epochless._files.kept import KeptFiles
from epochless._loader import warming
from epochless._plan import known
from epochless._plan.plan import Choices, Plan
from epochless._store.shm.segment import FULL
from epochless._system.forwarding import not_forwarded
from epochless._system.sizes import Size
from epochless._system.warnings import warn
from epochless._watch import tracker
from epochless._watch.hooks import HANDLE
from epochless._watch.paths import Excluded
from epochless._watch.readings import Scan

Planned = tuple[bytes, dict[str, Any]]  # a plan's digest and its choices, as plain data

PICKLE_FORMAT = 2

_kept: "weakref.WeakKeyDictionary[CachedDataset, KeptFiles]" = weakref.WeakKeyDictionary()  # outlives a worker's handle


def cached(
    dataset: Any,
    *,
    after: Callable[..., Any] | None = None,
    with_index: bool = False,
    encoded: bool = False,
    ignore: str | Iterable[str] = (),
    allow_random: bool = False,
    threads: int = 0,
    memory: Size | None = None,
    name: str | None = None,
    version: Any = None,
    directory: Directory | None = None,
    disk: Size | None = None,
    remote: str | None = None,
    watch_files: bool = True,
) -> "CachedDataset":
    """Wrap a dataset so that each sample is loaded once, for all workers and passes.

    Its `__getitem__` is split by itself: the costly, fixed part is cached, and random transforms run on every read.
    `explain()` shows where. Files that are read after a draw, or by an IterableDataset, are each decoded once.

    An edit to the dataset, or to a global or class attribute that its code reads, starts a new cache. A sample
    whose file has changed is loaded again in the next epoch.

    Args:
        after: runs on every read, after the dataset's own transforms.
        with_index: call `after(sample, index)`.
        encoded: keep an image folder's files, not their pixels.
        ignore: attributes and globals that do not affect the cached sample.
        allow_random: cache a dataset that draws random numbers, keeping one draw of each sample.
        threads: load this many misses at once in each process, for storage that is slow to answer.
        memory: the budget. By default the cache fills while a quarter of the memory stays available.
        name: share the cache with this user's other processes on this machine.
        version: any plain value that is part of the source's identity.
        directory: keep samples on disk too, for later runs, within the budget `disk`.
        remote: keep samples on a Valkey or Redis server or cluster too, for other machines.
        watch_files: False saves asking for the files' times in each epoch, where they never change.
    """
    storage = Storage.parse(memory, name, directory, disk, remote, watch_files)
    options = Options(
        storage, Excluded.parse(ignore, "ignore"), version, encoded, with_index, allow_random, parse_threads(threads)
    )
    if isinstance(dataset, IterableDataset):
        _check_stream(dataset, options)
        return CachedStream(dataset, checked_after(after), options)  # type: ignore[return-value]
    return CachedDataset(dataset, checked_after(after), options)


def _check_stream(dataset: Any, options: Options) -> None:
    label = type(dataset).__name__
    if isinstance(dataset, IterDataPipe):
        raise TypeError(
            f"{label} is a DataPipe, which torch could not shard inside a wrapper. "
            "Put @memoize on the function that downloads or decodes one item instead."
        )
    given = {"with_index": options.with_index, "encoded": options.encoded, "allow_random": options.allow_random}
    for name in (name for name, value in (given | {"threads": options.threads > 1}).items() if value):
        raise ValueError(f"{name}= needs samples with an index, and {label} is an IterableDataset. Leave it out.")


def _check_source(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            f"{type(dataset).__name__} is an IterableDataset, which cannot take the place of a dataset with indices. "
            "Call cached() on it instead."
        )
    if isinstance(dataset, type) or not hasattr(type(dataset), "__getitem__"):
        hint = " For a function, use @memoize." if callable(dataset) and not isinstance(dataset, type) else ""
        raise TypeError(f"cached() takes a dataset object with __getitem__, not {dataset!r}.{hint}")


class Offspring:
    """The caches of datasets that a cache's methods have returned, and theirs. A framework may train on one of them,
    while its user holds only the first."""

    def __init__(self) -> None:
        self._alive: weakref.WeakSet[CachedDataset] = weakref.WeakSet()
        self._gone = CacheStats(0, 0, 0, 0)
        self._parent: Offspring | None = None

    def __iter__(self) -> Iterator["CachedDataset"]:
        return iter(list(self._alive))

    def add(self, handle: "CacheHandle", cache: "CachedDataset") -> None:
        if handle.offspring._parent is None:
            handle.offspring._parent = self
        self._alive.add(cache)
        weakref.finalize(cache, self._retire, handle).atexit = False
        if self._parent is not None:
            self._parent.add(handle, cache)

    def _retire(self, handle: "CacheHandle") -> None:
        self._gone = self._gone.after(handle.stats())

    def with_theirs(self, stats: CacheStats) -> CacheStats:
        for each in [cache._epochless_.stats() for cache in self]:
            stats = stats.beside(each)
        return stats.after(self._gone)


class CacheHandle:
    """All of a cached dataset that is not the user's. It has no `__dict__`, which MONAI would search for transforms."""

    __slots__ = "closed", "offspring", "options", "owner", "plan", "planned", "session", "tiered"

    def __init__(self, options: Options, tiered: TieredCache | None, planned: Planned | None, closed: bool) -> None:
        self.options, self.closed = options, closed
        self.tiered = tiered  # None: closed, out of this process's reach, or in the middle of a scan
        self.plan: Plan | None = None  # a worker makes its own, from `planned`
        self.planned = planned
        self.owner: CacheOwner | None = None
        self.session: Session | None = None
        self.offspring = Offspring()

    def stats(self) -> CacheStats:
        tiered, owner = self.tiered, self.owner
        if owner is not None and (tiered is None or tiered is owner.tiered):
            return owner.stats()
        return CacheStats(0, 0, 0, 0) if tiered is None else tiered.stats()

    def adopt(self, plan: Plan) -> None:
        self.plan, self.planned = plan, (plan.digest, vars(plan.choices))

    def make_plan(self, source: Any) -> bool:
        """As the process that this came from made it. False if that gives entries of another form here."""
        digest, choices = self.planned or (b"", {"only_if_random": True})
        self.plan = self.options.plan(source, Choices(**choices), has_entries=True)
        return self.plan.digest == digest

    def shares_with(self, other: "CacheHandle") -> bool:
        ours, theirs = self.tiered, other.tiered
        return other is not self and ours is not None and theirs is not None and ours.segment is theirs.segment

    def active_owner(self) -> CacheOwner | None:
        """None in a loader's worker, which is told of edits and never scans."""
        owner = self.owner
        if owner is None or self.closed:
            return None
        return owner if owner.acts_in_workers or get_worker_info() is None else None

    def __reduce__(self) -> tuple[Any, ...]:
        """For a running worker, when the cache has moved to a new store."""
        return CacheHandle, (self.options, self.tiered, self.planned, self.closed)

    def _epochless_handle_(self) -> Any:
        return self.tiered and self.tiered.segment.name


class _UnlessForwarded:
    """`__getitems__`, but not for a wrapper that forwards attributes: a loader would call it and skip the wrapper."""

    def __init__(self, method: Callable[..., list[Any]]) -> None:
        self._method = method

    def __get__(self, cache: "CachedDataset | None", owner: type | None = None) -> Callable[..., list[Any]]:
        if cache is None:
            return self._method
        if not (torch_hooks.is_asked_for_by_name("__getitems__") or hasattr(cache.__wrapped__, "__getitems__")):
            raise AttributeError("__getitems__")
        return types.MethodType(self._method, cache)


class CachedDataset(Wrapper, Dataset[Any]):
    """What `cached` returns. It passes for `__wrapped__`, the dataset, whose own attributes win over these."""

    _epochless_: CacheHandle

    def __init__(self, dataset: Any, after: Callable[..., Any] | None, options: Options) -> None:
        self.__wrapped__, vars(self)["after"] = dataset, after
        handle = self._epochless_ = CacheHandle(options, None, None, False)
        scan = Scan()
        handle.adopt(plan_for(dataset, options.plan(dataset, Choices()), options, scan))
        handle.tiered = _own(self, scan, (0, 0)).open(dataset, scan)

    def __getitem__(self, index: Any) -> Any:
        return _read(self, batched=False).samples([index])[0]

    @_UnlessForwarded
    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        return _read(self, batched=True).samples(indices)

    def __len__(self) -> int:
        length, owner = len(self.__wrapped__), self._epochless_.active_owner()
        if owner is not None and owner.source.can_afford_a_scan(True) and torch_hooks.a_loop_may_follow():
            tracker.advance(self, Scan())
        return length

    def stats(self) -> CacheStats:
        """Hits, misses, entries and bytes, over all processes."""
        return self._epochless_.offspring.with_theirs(self._epochless_.stats())

    def explain(self) -> str:
        """What is cached, what runs on every read and why, and how large the cache will be. It loads one sample."""
        tracker.advance(self, Scan())
        return explanation.explain(_read(self, batched=False), self._epochless_.stats(), self._epochless_.options)

    def warm(self, num_workers: int | None = None, progress: bool = True) -> CacheStats:
        """Load every sample now, with one worker per core by default. Stops early when the cache is full.

        It goes on past samples that fail, warns of them, and lists them in the result's `errors`.
        """
        errors = warming.warm(self, num_workers, progress)
        stats = CachedDataset.stats(self)
        vars(stats).update({"errors": tuple(errors)} if errors else {})
        return stats

    def invalidate(self, indices: Any = None) -> None:
        """Forget one sample, several, or all, in every process and tier: say, after their files changed."""
        for each in self._epochless_.offspring:  # whose indices may be others
            CachedDataset.invalidate(each)
        tracker.advance(self, Scan())
        tiered = self._epochless_.tiered
        if tiered is None:
            return
        if indices is None:
            tiered.forget_files()
            return tiered.invalidate(None)
        listed = [normalised(index, self.__wrapped__) for index in listed_indices(indices, self.__wrapped__)]
        keys = [key_of(index, tiered.store.dense) for index in listed]
        if None in keys:
            raise TypeError(f"invalidate() takes an index, several, a slice or a mask, not {indices!r}.")
        return _read(self, batched=False).invalidate(listed, [key for key in keys if key is not None])

    def close(self) -> None:
        """Give the memory back, unless other processes share it by name. Later reads go to the source."""
        handle = self._epochless_
        for each in handle.offspring:
            CachedDataset.close(each)
        owner, handle.closed, handle.tiered = handle.active_owner(), True, None
        session, handle.session = handle.session, None
        if session is not None and session.threads is not None:
            session.threads.close()
        if owner is not None:
            owner.close()

    def _epochless_check_(self, dataset: Any) -> None:
        _check_source(dataset)

    def _epochless_around_(self, dataset: Any) -> "CachedDataset":
        handle = self._epochless_
        made = CachedDataset(dataset, vars(self)["after"], handle.options)
        handle.offspring.add(made._epochless_, made)
        if handle.closed:
            CachedDataset.close(made)
        return made

    def __copy__(self) -> "CachedDataset":
        """A cache of a shallow copy of the source, which shares the entries until one of the two is edited."""
        state, twin = self.__getstate__(), object.__new__(CachedDataset)
        twin.__setstate__(state | {"dataset": copy.copy(self.__wrapped__)})
        if (owner := twin._epochless_.owner) is not None:  # a `__reduce__` may make edits that the worker undoes
            owner.keeps_its_form = torch_hooks.is_starting_workers()
        return twin

    @not_forwarded
    def __getstate__(self) -> dict[str, Any]:
        torch_hooks.before_copying(self)
        handle, owner = self._epochless_, self._epochless_.active_owner()
        is_for_our_workers = tracker.current.scanned is not None  # which are given the variables themselves
        return {
            "format": PICKLE_FORMAT,
            "dataset": self.__wrapped__,
            "after": vars(self)["after"],
            "options": handle.options,
            "store": copy.copy(handle.tiered),
            "plan": handle.planned,
            "closed": handle.closed,
            "retired_stats": (owner.retired_stats.hits, owner.retired_stats.misses) if owner else (0, 0),
            "variables": owner.variable_digests() if owner and not is_for_our_workers else {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.state_of_a_cache(state)
        if state["format"] > PICKLE_FORMAT:
            raise ValueError(f"This pickle of a cache has format {state['format']}. Upgrade epochless to read it.")
        handle = CacheHandle(state["options"], state["store"], state.get("plan"), state["closed"])
        self._epochless_hold_(state["dataset"])
        vars(self).update(after=state["after"], _epochless_=handle)
        if get_worker_info() is None:
            is_the_same = handle.make_plan(self.__wrapped__)
            owner = _own(self, Scan(), state["retired_stats"])
            if not is_the_same:
                owner.outdate()
                owner.acts_in_workers = True
            if state.get("variables"):
                owner.expect_variables(state["variables"])

    def _epochless_advance_(self, scan: Scan) -> None:
        handle = self._epochless_
        if (owner := handle.active_owner()) is None:
            return
        for other in [] if handle.tiered is None else list(tracker.caches.values()):
            # A copy that was edited in place, and then read, may have stored what this source would not give.
            theirs = vars(other).get(HANDLE)
            if type(theirs) is CacheHandle and theirs.owner and theirs.owner.unverified and theirs.shares_with(handle):
                tracker.advance(other, scan)
        with tracker.lock:
            handle.tiered = None  # if the scan fails or is interrupted, nothing is served until one succeeds
            tiered, warnings = owner.advance(self.__wrapped__, scan)
            handle.adopt(owner.plan)
            handle.session = handle.session if handle.session and handle.session.tiered is tiered else None
            handle.tiered = tiered
        for message in warnings:
            warn(message)

    def _epochless_after_fork_(self, scanned: bool) -> None:
        if self._epochless_.owner is not None:
            self._epochless_.owner.after_fork(scanned)

    def _epochless_access_(self) -> "_Access":
        return _Access(self)


class _Access:
    """The loader's way in."""

    def __init__(self, cache: CachedDataset) -> None:
        options = cache._epochless_.options
        self._cache, self.source, self.threads, self.ignore = cache, cache.__wrapped__, options.threads, options.ignore
        self.looks_ahead = bool(options.threads or (options.storage.tiers and options.storage.tiers.directory))

    def saves_nothing(self) -> bool:
        tiered = self._cache._epochless_.tiered
        return tiered is None or (tiered.refusal is not None and not tiered.serves_files)

    def saves_only_decoding(self) -> bool:
        tiered = self._cache._epochless_.tiered
        return tiered is not None and tiered.holds_only_files

    def sees_the_batch(self) -> bool:
        return known.loads_batches(self.source) or known.batch_transform(self.source) is not None

    def batch(self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate) -> tuple[Any, bool]:
        result = _read(self._cache, batched=True).batch(indices, collate, allocate)
        return result.batch, result.warm

    def load_ahead(self, indices: Sequence[Any], later: Callable[[], list[Any]]) -> None:
        _read(self._cache, batched=True).load_ahead(indices, later)

    def around(self, dataset: Any, indices: Iterable[Any]) -> list[Any]:
        catalogue.refresh()
        with _read(self._cache, batched=True).following_images():
            return [serving.enter(dataset.__getitem__, index) for index in indices]

    def fill(self, indices: Sequence[int]) -> bool:
        _read(self._cache, batched=True).fill(indices)
        tiered = self._cache._epochless_.tiered
        if tiered is None or tiered.refusal is not None:
            return tiered is not None and (files := tiered.file_segment) is not None and not files.words[FULL]
        return tiered.storage.tiers is not None or (tiered.store.admitting and not tiered.store.full)


def _own(cache: CachedDataset, scan: Scan, retired_stats: tuple[int, int]) -> CacheOwner:
    handle = cache._epochless_
    assert handle.plan is not None
    owner = handle.owner = CacheOwner(
        cache.__wrapped__,
        handle.options,
        scan,
        handle.tiered,
        handle.plan,
        CacheStats(*retired_stats, 0, 0),
        earlier_tiers,
    )
    tracker.caches[id(cache)] = cache
    weakref.finalize(cache, owner.scan_a_last_time).atexit = handle.options.storage.portable
    return owner


def _read(cache: CachedDataset, batched: bool) -> Read:
    handle = cache._epochless_
    owner, options = handle.active_owner(), handle.options
    if owner is not None:
        tiered, plan = _up_to_date(cache, owner)
    else:
        if handle.plan is None and not handle.make_plan(cache.__wrapped__) and handle.tiered is not None:
            handle.tiered.warn_once("plan", diagnostics.other_code(cache.__wrapped__))
            handle.tiered = None
        tiered, plan = handle.tiered, handle.plan
    assert plan is not None
    session, source = handle.session, cache.__wrapped__
    if tiered is not None and (session is None or not session.serves(tiered, source)):
        with tracker.lock:
            if (session := handle.session) is None or not session.serves(tiered, source):
                kept = _kept.get(cache) or _kept.setdefault(cache, KeptFiles(options.storage.portable))
                session = handle.session = Session(source, plan, tiered, kept, options)
    if session is not None:
        session.follow(plan)
    return Read(source, plan, tiered, session, owner, vars(cache)["after"], options, batched, torch_hooks.epoch())


def _up_to_date(cache: CachedDataset, owner: CacheOwner) -> tuple[TieredCache | None, Plan | None]:
    handle = cache._epochless_
    torch_hooks.before_reading(cache)
    while True:
        tiered, plan = handle.tiered, handle.plan
        if (
            tiered is not None
            and tiered is handle.tiered
            and not (tiered.store.retired or owner.needs_a_scan(cache.__wrapped__))
        ):
            return tiered, plan
        with tracker.lock:
            if handle.tiered is tiered:  # or another thread has just scanned
                tracker.advance(cache, Scan())
                return handle.tiered, handle.plan
