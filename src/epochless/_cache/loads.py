"""The origin of a cached dataset's values: each load runs under the observer, which says whether it may be stored."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from epochless import _codec as codec
from epochless._cache import borrowed, diagnostics, gains
from epochless._cache.by_file import ByFile
from epochless._cache.duplicates import Duplicates
from epochless._cache.lessons import Lessons
from epochless._cache.options import Options
from epochless._cache.origin import PLAIN, Differs, Loaded, Origin
from epochless._cache.owner import CacheOwner
from epochless._cache.resized import Resized
from epochless._cache.scope import Scope, Use
from epochless._cache.threaded import ThreadedLoads
from epochless._cache.thrift import Thrift
from epochless._cache.tiered import TieredCache
from epochless._calls import hook
from epochless._calls.observation import Unreachable, is_ordinary
from epochless._codec import images
from epochless._files import recording, stamps
from epochless._files.kept import KeptFiles
from epochless._plan.cut import RESULT, Turn
from epochless._plan.pipelines import as_far_as, size_of
from epochless._plan.plan import Plan
from epochless._plan.readers import CutReader, KnownReader, NotForTheCache
from epochless._plan.reasons import Reason, Refusal
from epochless._store.shm.cache_store import Key
from epochless._store.shm.segment import HITS
from epochless._system.posix import Buffer
from epochless._system.signals import ignoring_failure, is_interruption, pass_on_interruption
from epochless._system.stopwatch import LOADING, TRANSFORMS, keeping_the_blame, lapped, laps
from epochless._verify import equality, probes, variables
from epochless._verify.observer import Observer, Trial

_PROBED = 8  # misses in each process around which it looks for what the source does to itself


class Session:
    """What one process keeps for its loads from one source, for one store and one plan."""

    def __init__(self, source: Any, plan: Plan, tiered: TieredCache, kept: KeptFiles, options: Options) -> None:
        self.tiered, self.pid, self.probes = tiered, os.getpid(), 0
        self.observer = Observer(source, plan, kept, tiered.shared_files, tiered.label, tiered.warn_once)
        self.observer.ignored = frozenset(name[-1] for name in options.ignore.names)
        self.observer.may_draw = options.allow_random
        self.threads = ThreadedLoads(tiered, options.threads) if options.threads > 1 else None
        self.by_file, self.thrift = None if options.encoded else ByFile.of(tiered), Thrift(tiered)
        self.resized = Resized(tiered.store)
        self.lessons = None if tiered.shared_files is None else Lessons(tiered.shared_files.segment)
        self.has_warned = False  # of plain reads
        self.asked_for: set[Key] = set()  # from the disk, ahead of their turn

    @functools.cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates(self.tiered, self.tiered.files)

    def follow(self, plan: Plan) -> None:
        if plan is not self.observer.plan:
            self.observer.follow(plan)

    def serves(self, tiered: TieredCache, source: Any) -> bool:
        return tiered is self.tiered and self.pid == os.getpid() and source is self.observer.source


class Loads(Origin):
    """For one read."""

    is_a_dataset = True

    def __init__(
        self,
        session: Session,
        plan: Plan,
        owner: CacheOwner | None,
        index_of: dict[Key, Any] | None,
        together: bool,
        allow_random: bool,
    ) -> None:
        """With `together`, misses go to the source's `__getitems__`."""
        self._session, self._observer, self._source = session, session.observer, session.observer.source
        self._plan, self._owner, self._index_of, self._allow_random = plan, owner, index_of, allow_random
        self.is_checked, self.checks_batches, self.is_ahead = not allow_random, together, False
        self._made: dict[Key, tuple[Loaded, int]] = {}  # along with an earlier key, at that number of invalidations
        self._in_waves: set[Key] = set()
        self.finish: Callable[[Key, Any], Any] | None = None
        if plan.folders is not None and session.tiered.storage.keeps_files:
            self.file_of, self.records_files = self._file_of, not plan.folders.reads_only_its_files

    def index(self, key: Key) -> Any:
        return key if self._index_of is None else self._index_of[key]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with self._owner.source.loading() if self._owner else contextlib.nullcontext():
            yield

    def prepare(self) -> None:
        self._observer.holdings  # noqa: B018

    def load(self, key: Key, later: Sequence[Key]) -> Loaded:
        threads = self._session.threads
        if self._owner is not None and self._session.tiered.serves_others:
            self._owner.unverified[key] = self.file_of and self.file_of(key)
        if key not in self._made and self._session.tiered.refusal is not None:
            return Loaded(PLAIN)
        if key not in self._made and threads is None and not self.checks_batches and self._has_no_room():
            return self._unwatched(key)
        if key not in self._made and self.checks_batches:
            self._together([key, *later], False)
        elif key not in self._in_waves and later and threads is not None and threads.are_ready:
            self._wave(threads, [key, *later])
        if key in self._made:
            return self._take(key)
        if self.is_ahead:  # loading it alone could draw out of turn
            return Loaded(PLAIN)
        with threads.probing(self._source, self._plan) if threads else contextlib.nullcontext():
            return self._alone(key, False)

    def check(self, key: Key, later: Sequence[Key], entry: Buffer) -> Loaded | None:
        value = None
        with ignoring_failure():
            value = codec.decode(entry) if self._plan.steps else None
        try:
            if key not in self._made and self.checks_batches:
                self._together(list(dict.fromkeys([key, *later])), True)
            with as_far_as(value):
                return self._take(key) if key in self._made else self._alone(key, True)
        except Unreachable:
            return None

    def has_loaded(self, key: Key) -> bool:
        return key in self._made

    def difference(self, key: Key, entry: Buffer, fresh: bytes) -> str | None:
        with ignoring_failure():
            if equality.are_equal(*(self.unpacked(codec.decode(each)) for each in (entry, fresh))):
                return None
        return f"sample {self.index(key)!r} is not what it was"

    def unfinished(self, key: Key, value: Any) -> None:
        """Its transforms would have drawn before the error."""
        if self.finish is not None:
            with keeping_the_blame():
                self.finish(key, value)

    def refused(self, refusal: Refusal) -> None:
        tiered = self._session.tiered
        if not tiered.serves_files and (message := diagnostics.not_stored(self._plan, self._source, refusal)):
            tiered.warn_once(refusal.reason.value, message)

    def how_to_shrink(self, row: Buffer) -> str:
        return diagnostics.how_to_shrink(codec.decode(row), "where they are made")

    def unpacked(self, value: Any) -> Any:
        """Raises Outdated."""
        if not self._plan.cuts_code:
            return value
        return variables.unpack(value, lambda reference: self._observer.holdings.find(self._source, reference))

    def as_an_entry(self, key: Key, sample: Any) -> Any:
        reader, dataset, _ = self._plan.reader.locate(self._source, self.index(key))
        return reader.as_an_entry(dataset, sample) if isinstance(reader, KnownReader) else sample

    def _take(self, key: Key) -> Loaded:
        loaded, invalidations = self._made.pop(key)
        if loaded.data is not None and invalidations != self._session.tiered.store.invalidations:
            loaded.data, loaded.refusal = None, Refusal(Reason.CHANGED)
        return loaded

    def _file_of(self, key: Key) -> tuple[str, Any] | None:
        folders = self._plan.folders
        return None if folders is None else folders.file_of(self._source, self.index(key))

    def _alone(self, key: Key, is_a_check: bool) -> Loaded:
        loaded = Loaded(PLAIN)
        with self._probing(is_a_check), LOADING:
            for index in laps(self._source, [self.index(key)]):
                loaded = self._in_a_scope(key, index, is_a_check)
        return loaded

    def _has_no_room(self) -> bool:
        """And hits have begun, so that an epoch's loads have been watched."""
        tiered = self._session.tiered
        is_full = tiered.far is None and tiered.store.full and tiered.store.counter(HITS) > 0
        return is_full and not tiered.store.has_room(tiered.store.mean_size())

    def _unwatched(self, key: Key) -> Loaded:
        """A load that will not be stored needs no verdict, but gets the fast forms."""
        loaded = Loaded(PLAIN, refusal=Refusal(Reason.FULL))
        with LOADING, contextlib.suppress(NotForTheCache):
            for index in laps(self._source, [self.index(key)]):
                reader, dataset, index = self._plan.reader.locate(self._source, index)
                if isinstance(reader, CutReader) and self.deliver is not None:
                    loaded.value, loaded.is_finished = (
                        reader.run(Turn(lambda: None, lambda value: None), dataset, index),
                        True,
                    )
                elif isinstance(reader, KnownReader):
                    loaded.value = reader.load(dataset, index)
        return loaded

    def _in_a_scope(self, key: Key, index: Any, is_a_check: bool) -> Loaded:
        level, is_in_turn = self._session.by_file, self.deliver is not None
        goes_by_file = level is not None and self.file_of is not None and not level.is_in_use  # on disk, as it is
        if level is None or goes_by_file or (scope := level.head(is_a_check)) is None:
            return self._one(index, is_in_turn, is_a_check)
        with scope:
            loaded = self._one(index, is_in_turn, is_a_check, scope=scope)
            if not is_a_check:
                self._settle(level, scope, key, loaded)
        return loaded

    def _settle(self, level: ByFile, scope: Scope, key: Key, loaded: Loaded) -> None:
        """What a miss has decoded goes where its verdict says."""
        tiered, refusal = self._session.tiered, loaded.refusal
        level.expects_a_refusal = refusal is not None and refusal.reason not in (Reason.FAILED, Reason.FULL)
        for use in (use for use in scope.uses + scope.waiting * level.expects_a_refusal if use.row is not None):
            if level.expects_a_refusal:
                scope.store(use)
            elif loaded.data is not None and self.file_of is None and level.files.past_memory is not None:
                with recording.paused():
                    borrowed.lend(level.files, use, tiered, key, loaded.data)
        if level.expects_a_refusal:
            loaded.was_served = scope.is_a_hit
            loaded.is_held_by_file = bool(scope.served or scope.decoded or scope.may_reach_a_reader)
        elif loaded.data is not None:
            read = {
                stamps.absolute(each.path) for each in loaded.files.own if each.use in (stamps.READ, stamps.OPTIONAL)
            }
            is_all = read <= {use.source.name for use in scope.uses} and loaded.files.shared is None
            loaded.was_served = scope.head_was_served and is_all
            if not (self._allow_random or self._session.threads):
                seconds = None if scope.explores else scope.head_seconds
                self._session.duplicates.note(key, len(loaded.data), seconds, scope.uses)

    def _probing(self, is_a_check: bool) -> contextlib.AbstractContextManager[None]:
        session, segment = self._session, self._session.tiered.segment
        if session.probes >= _PROBED or (is_a_check and segment.has_flag(probes.FINISHED)):
            return contextlib.nullcontext()
        session.probes += 1
        return probes.watching(self._observer.holdings.graph, segment)

    def _one(
        self, index: Any, is_in_turn: bool, is_a_check: bool = False, is_alone: bool = True, scope: Scope | None = None
    ) -> Loaded:
        reader, dataset, index = self._plan.reader.locate(self._source, index)
        if reader.refusal is not None:
            return Loaded(PLAIN)
        loaded, has_a_tail = (
            Loaded(PLAIN, is_finished=is_in_turn and isinstance(reader, CutReader)),
            isinstance(reader, CutReader),
        )
        may_end = is_a_check and not reader.has_a_lead  # which would run again
        with self._observer.trial(may_end, is_alone) as trial, contextlib.ExitStack() as tail:

            def reached(value: Any) -> None:
                seconds, computed = time.perf_counter() - trial.started, time.thread_time() - trial.computed
                trial.end(has_a_tail)
                uses = [] if scope is None else scope.reach_the_cut(seconds)
                is_thrifty = not is_a_check and self._session.thrift.is_wanted(uses, seconds - computed, computed)
                self._judge(loaded, trial, value, has_a_tail, is_a_check, uses * is_thrifty)
                if loaded.data is not None and not is_a_check:
                    is_only_made = has_a_tail and not (self._allow_random or trial.files.own or self._plan.leaves[1:])
                    gains.note_a_load(self._session.tiered, seconds, len(loaded.data), is_only_made)
                if loaded.is_finished:
                    tail.enter_context(TRANSFORMS)

            try:
                if not (loaded.is_finished and reader.has_a_lead):
                    trial.begin()
                if loaded.is_finished:
                    loaded.value = reader.run(Turn(trial.begin, reached), dataset, index)
                else:
                    reached(value := reader.load(dataset, index))
                    loaded.value = PLAIN if has_a_tail else value
            except NotForTheCache:
                return Loaded(PLAIN, refusal=Refusal(Reason.FAILED))
            except Exception as error:
                self._after_an_error(trial, error, may_end and loaded.data is None and loaded.refusal is None)
                raise
            trial.end(has_a_tail)
        if loaded.is_finished:
            trial.judge_the_tail()
            loaded.refusal = (
                self._counted(trial.refusal) or loaded.refusal or (None if loaded.data else Refusal(Reason.FAILED))
            )
            loaded.data = None if loaded.refusal else loaded.data
        return loaded

    def _after_an_error(self, trial: Trial, error: Exception, ends_a_check: bool) -> None:
        trial.end()
        if (refusal := self._counted(trial.refusal)) is not None and refusal.is_for_all:
            self._session.tiered.give_up(refusal)
        elif ends_a_check and not is_interruption(error):
            is_the_origins = trial.observation.has_failed or not is_ordinary(error)
            raise Unreachable if is_the_origins else Differs from error

    def _judge(
        self, loaded: Loaded, trial: Trial, value: Any, is_a_cut: bool, is_a_check: bool, smaller: Sequence[Use] = ()
    ) -> None:
        """It encodes at once: the tail may edit the value, and the source may reuse its memory. Images that come from
        the files in `smaller` are held as those."""
        loaded.files, loaded.asked_which_process = trial.files, trial.observation.asked_which_process
        if is_a_check and trial.refusal == Refusal(Reason.RANDOM) and threading.active_count() > 1:
            trial.refusal = None  # another thread may have moved the generator, so the values decide
        loaded.refusal = self._counted(trial.refusal)
        if loaded.refusal is None and not _is_whole(value.get(RESULT, value) if is_a_cut else value):
            loaded.refusal = Refusal(Reason.FAILED)
        try:
            if loaded.refusal is None:
                entry = trial.entry_of(value) if is_a_cut else value
                if not (is_a_check or smaller) and self._is_too_large(size_of(entry)):
                    loaded.refusal = Refusal(Reason.FULL)
                else:
                    loaded.data = codec.encode(self._session.thrift.shrunk(entry, list(smaller)) if smaller else entry)
        except variables.NotWorthKeeping as error:
            loaded.refusal = Refusal(Reason.NO_GAIN, str(error))
        except Exception as error:
            pass_on_interruption(error)
            what = "" if isinstance(error, variables.CannotKeep) else f"a {type(value).__name__} cannot be stored: "
            loaded.refusal = Refusal(Reason.UNSTORABLE, f"{what}{error}")

    def _is_too_large(self, size: int) -> bool:
        tiered = self._session.tiered
        return tiered.far is None and tiered.store.full and not tiered.store.has_room(size)

    def _counted(self, refusal: Refusal | None) -> Refusal | None:
        """`allow_random` is the user's word that one result of each load will do."""
        is_allowed = self._allow_random and refusal is not None and refusal.reason in (Reason.RANDOM, Reason.STATE)
        return None if is_allowed else refusal

    def _together(self, keys: list[Key], is_a_check: bool) -> None:
        """The files of the call count for all of its samples."""
        indices, invalidations = list(map(self.index, keys)), self._session.tiered.store.invalidations
        with self._probing(is_a_check), LOADING, self._observer.trial(is_a_check) as trial:
            try:
                trial.begin()
                samples = samples_together(self._source, indices)
            except Exception as error:
                self._after_an_error(trial, error, is_a_check)
                raise
        for key, sample in zip(keys, samples, strict=True):
            loaded = self._made.setdefault(key, (Loaded(sample), invalidations))[0]
            self._judge(loaded, trial, sample, False, is_a_check)

    def _wave(self, threads: ThreadedLoads, keys: list[Key]) -> None:
        self._in_waves.update(keys)
        invalidations = self._session.tiered.store.invalidations
        load = lapped(self._source, functools.partial(self._one, is_in_turn=False, is_alone=False))
        with LOADING:
            loaded = threads.wave(self._observer, list(map(self.index, keys)), load)
        self._made |= {keys[position]: (each, invalidations) for position, each in loaded.items()}


def samples_together(source: Any, indices: list[Any]) -> list[Any]:
    samples = hook.call(source.__getitems__, indices)
    if not isinstance(samples, list | np.ndarray | torch.Tensor) or len(samples) != len(indices):
        raise TypeError(
            f"{type(source).__name__}.__getitems__ returned a {type(samples).__name__}, not a list with one "
            "sample for each index, so its samples cannot be cached one by one. Return such a list, and collate "
            "in collate_fn."
        )
    return list(samples)


def _is_whole(value: Any) -> bool:
    """Datasets give None for a file that they cannot read, for `collate_fn` to drop."""
    is_none = value is None or (type(value) is tuple and len(value) > 0 and value[0] is None)
    return not is_none and all(map(images.can_be_loaded, images.unloaded_in(value)))
