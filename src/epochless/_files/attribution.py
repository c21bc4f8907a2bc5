"""Which files a sample was made from: those that its load opened, and those that the source has *kept*.

A file is kept if the source holds it open, or if it was read by a load that stored something for later ones, as under
`lru_cache`. Nothing tells which of those loads use it, so it counts for all of them.
"""

import contextlib
import itertools
import math
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

from epochless._cache import tracing
from epochless._files import recording as files
from epochless._files import stamps
from epochless._files.recording import Opened, Recording
from epochless._files.shared import SharedFiles
from epochless._files.stamps import Stamp
from epochless._plan.plan import Plan
from epochless._store.backoff import WarnOnce
from epochless._store.shm.dict_store import FullError
from epochless._verify.holdings import Holdings
from epochless._watch import tracker

_TRIALS = 32  # traced loads that must all find nothing more than the audit hook before the tracing stops
_WITHOUT_FILES = 1 / 8  # of a trial: a load that reads no file says less about those that do

# Sources and threads may share a store, such as a global reader. So these cover the whole process, under its lock.
_kept_by_any: list[Stamp] = []
_under_way: dict[int, Opened] = {}
_storing: set[int] = set()  # of those, the loads during which a store has changed: any of them may have done it


class Attribution(files.Watch):
    """Follows one process's loads for one identity. A forked worker goes on from its parent's, as the source does."""

    def __init__(self, label: str, warn_once: WarnOnce, shared: SharedFiles) -> None:
        self._label, self._warn_once, self._shared = label, warn_once, shared
        self._shares = False  # the source has a store that other processes fill too
        self._trials: float = _TRIALS
        self._needs_tracing = False  # by the names in its code
        self._doubt: tuple[str, str] | None = None  # a warning that is due
        self.kept: list[Stamp] = []  # only grows
        self._known: set[Stamp] = set()  # without their contents
        self._written: set[str] = set()
        self._named: list[str] = []  # to be kept once a load has shown which of them it writes, such as a log
        self._open_before: set[str] = set()
        self._taken = 0  # of those that any source has kept
        self._stores = False  # the source has been seen to
        self._latest: tuple[Any, Holdings] | None = None

    def follow(self, values: Iterable[Any], source: Any, plan: Plan | None) -> Iterator[tuple[Any, list[Stamp]]]:
        """Each value with the files that were opened for it. A batch that is loaded at once opens all for the first."""
        with tracker.lock:
            holdings = self._holdings_of(source, plan)
        iterator, latest = iter(values), list[Stamp]()
        while True:
            with self._loading(holdings) as opened:
                found = list(itertools.islice(iterator, 1))
            if (doubt := self._doubt) is not None:
                self._doubt = None
                self._warn_once(*doubt)
            if not found:
                return
            latest = [stamp for stamp in list(opened.values()) if stamp] or latest
            yield found[0], latest

    def following(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        return tracing.following(recording) if self._trials > 0 else contextlib.nullcontext()

    def found(self, stamp: Stamp) -> None:
        try:
            if self._shares:
                self._shared.add(stamp)
        except FullError:
            self._doubt = (
                "unshared file",
                f"Shared memory is full, so epochless cannot tell the other workers which files {self._label} has "
                "read for them, and directory= may serve old samples after those are replaced. Lower memory=, and "
                "clear the folder.",
            )

    def finished(self, recording: Recording) -> None:
        self._trials = math.inf if recording.traced else self._trials - (1 if recording.opened else _WITHOUT_FILES)
        reader = next(filter(None, list(recording.missed.values())), None if recording.named else recording.unplaced)
        if recording.is_unfollowed and self._needs_tracing:
            self._doubt = (
                "unfollowed",
                f"epochless cannot see all the files that {self._label} reads while both a debugger and a profiler "
                "run, or when one starts during a load. So directory= may serve old samples after those are replaced. "
                "Clear the folder and fill it without them, or change version= whenever the files change.",
            )
        elif reader:
            self._doubt = (
                "unseen file",
                f"epochless cannot tell which file {reader}() reads for {self._label}, so directory= will serve "
                "the old sample after that file is replaced. Put the path in a variable on the line before the call, "
                "or change version= whenever the files change.",
            )

    def _holdings_of(self, source: Any, plan: Plan | None) -> Holdings:
        latest = self._latest
        is_same = latest is not None and _is_same(latest[0], source)
        if latest is not None and is_same and not latest[1].have_changed():
            return latest[1]
        if latest is None:
            self._open_before, self._taken = files.open_in_this_process(), len(_kept_by_any)
        holdings = Holdings(source, plan)
        self._keep_by_name(holdings.open_files())
        if not tracing.WORTH_TRACING.isdisjoint(holdings.code_names()):
            self._trials, self._needs_tracing = math.inf, True
        is_warm = self._join_shared_stores(holdings)
        if is_same or is_warm or holdings.are_warm():
            # by a read that was not followed, so any file that it names may be there
            self._taken, self._named = 0, holdings.names()
            self._note_a_change()
        self._latest = source, holdings
        return holdings

    def _join_shared_stores(self, holdings: Holdings) -> bool:
        """Whether one of them holds something that no followed load has put there."""
        shared = holdings.shared_stores()  # before the list is looked at, which is written first
        is_unlisted = bool(shared) and self._shared.is_empty()
        self._shares |= any(each.is_filled or each.length == 0 or not is_unlisted for each in shared)
        unexplained = [each.name for each in shared if each.is_filled and each.length and is_unlisted]
        if unexplained:
            self._doubt = (
                "unseen store",
                f"`{unexplained[0]}` was filled before {self._label} was cached or last edited, so epochless cannot "
                "tell which files its contents came from, and directory= may serve old samples after those are "
                "replaced. Empty it first, or put @memoize on the reading function instead.",
            )
        return bool(unexplained)

    @contextlib.contextmanager
    def _loading(self, holdings: Holdings) -> Iterator[Opened]:
        opened: Opened = {}
        try:
            _under_way[id(opened)] = opened
            with files.recording(opened, self):
                yield opened
        finally:  # a load that fails may have stored something too
            try:
                with tracker.lock:
                    self._after_a_load(holdings, opened)
            finally:
                _under_way.pop(id(opened), None)
                _storing.discard(id(opened))

    def _note_a_change(self) -> None:
        self._stores = True
        _storing.update(list(_under_way))

    def _after_a_load(self, holdings: Holdings, opened: Opened) -> None:
        self._written.update(path for path, stamp in list(opened.items()) if stamp is None)
        if holdings.have_changed() or holdings.fills or self._shares:
            self._note_a_change()
        if self._shares:
            self._keep(self._shared.take_new())
        if not self._stores:
            return
        named, self._named = self._named, []
        if storing := [_under_way.get(load, {}) for load in list(_storing)]:
            for each in storing:
                self._keep(map(stamps.with_contents, filter(None, list(each.values()))))
            before, self._open_before = self._open_before, files.open_in_this_process()
            named += [*holdings.likely_names(), *(self._open_before - before)]  # a library may open them in C
        self._keep_by_name(named)
        others = _kept_by_any[self._taken :]
        self._taken += len(others)
        self._keep(others, tell_others=False)

    def _keep_by_name(self, paths: Iterable[str]) -> None:
        found = (files.stamp_of_data(path) for path in dict.fromkeys(paths) if path not in self._written)
        if new := [stamp for stamp in found if stamp and stamp not in self._known]:
            still_open = files.open_in_this_process()
            replaced = [stamp for stamp in new if os.path.realpath(stamp.path) + " (deleted)" in still_open]
            self._keep(stamp._replace(size=-1) for stamp in replaced)  # its handle reads what was there before
            self._keep(stamps.some_with_contents(new))

    def _keep(self, found: Iterable[Stamp], tell_others: bool = True) -> None:
        for stamp in found:
            if (plain := stamp if stamp.use == stamps.PROBED else stamp._replace(contents=None)) not in self._known:
                self.kept.append(stamp)
                self._known.add(plain)
                if tell_others:
                    _kept_by_any.append(stamp)


def _is_same(this: Any, that: Any) -> bool:
    """A method is bound anew for each call."""
    return this is that or (type(this) is type(that) is types.MethodType and this == that)
