"""Which files a sample was made from: those that its load opened, and those that the source has *kept*.

A file is kept if the source holds it open, or if it was read by a load that stored something for later ones, as under
`lru_cache`. Nothing tells which of those loads use it, so it counts for all of them.
"""

import contextlib
import itertools
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

from epochless._cache import files
from epochless._cache.files import Opened, Stamp
from epochless._cache.holdings import Holdings
from epochless._cache.split.plan import Plan
from epochless._watch import tracker

# Sources and threads may share a store, such as a global reader. So these cover the whole process, under its lock.
_kept_by_any: list[Stamp] = []
_under_way: dict[int, Opened] = {}
_storing: set[int] = set()  # of those, the loads during which a store has changed: any of them may have done it


class Attribution:
    """Follows one process's loads for one identity. A forked worker goes on from its parent's, as the source does."""

    def __init__(self) -> None:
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
        iterator, stamps = iter(values), list[Stamp]()
        while True:
            with self._loading(holdings) as opened:
                found = list(itertools.islice(iterator, 1))
            if not found:
                return
            stamps = [stamp for stamp in opened.values() if stamp] or stamps
            yield found[0], stamps

    def _holdings_of(self, source: Any, plan: Plan | None) -> Holdings:
        latest = self._latest
        is_same = latest is not None and _is_same(latest[0], source)
        if latest is not None and is_same and not latest[1].have_changed():
            return latest[1]
        if latest is None:
            self._open_before, self._taken = files.open_in_this_process(), len(_kept_by_any)
        holdings = Holdings(source, plan)
        self._keep_by_name(holdings.open_files())
        if is_same or holdings.are_warm():  # by a read that was not followed, so any file that it names may be there
            self._taken, self._named = 0, holdings.names()
            self._note_a_change()
        self._latest = source, holdings
        return holdings

    @contextlib.contextmanager
    def _loading(self, holdings: Holdings) -> Iterator[Opened]:
        opened: Opened = {}
        try:
            _under_way[id(opened)] = opened
            with files.recording(opened):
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
        self._written.update(path for path, stamp in opened.items() if stamp is None)
        if holdings.have_changed() or holdings.fills:
            self._note_a_change()
        if not self._stores:
            return
        named, self._named = self._named, []
        if storing := [_under_way.get(load, {}) for load in list(_storing)]:
            for each in storing:
                self._keep(map(files.with_contents, filter(None, list(each.values()))))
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
            self._keep(files.some_with_contents(new))

    def _keep(self, stamps: Iterable[Stamp], tell_others: bool = True) -> None:
        for stamp in stamps:
            if (plain := stamp._replace(contents=None)) not in self._known:
                self.kept.append(stamp)
                self._known.add(plain)
                if tell_others:
                    _kept_by_any.append(stamp)


def _is_same(this: Any, that: Any) -> bool:
    """A method is bound anew for each call."""
    return this is that or (type(this) is type(that) is types.MethodType and this == that)
