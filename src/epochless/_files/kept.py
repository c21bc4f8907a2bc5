"""The files that a source has *kept*: it holds them open, or a load that read them stored something for later ones.

Nothing tells which later loads use such a file, so it counts for all of them.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from epochless._files import recording, stamps
from epochless._files.recording import Recording
from epochless._files.shared import SharedFiles
from epochless._files.stamps import Link, Stamp
from epochless._store.backoff import WarnOnce
from epochless._store.shm.dict_store import FullError

_SMALL_MAP = 2**24  # bytes of a mapped file up to which it is hashed in each epoch


class SharedStore(NamedTuple):
    """A container that other processes see too."""

    name: str
    is_filled: bool  # by loading code, under this name
    length: int | None  # None for an array, which is as long when it is empty


class OpenFile(NamedTuple):
    """The file behind a handle."""

    path: str
    is_mapped: bool = False
    is_a_database: bool = False


class Keeper(Protocol):
    """What a source holds. A *store* is a place in which its loading code may keep what it has read."""

    stores: set[int]  # their addresses

    def open_files(self) -> list[OpenFile]: ...
    def shared_stores(self) -> list[SharedStore]: ...
    def are_warm(self) -> bool: ...
    def names(self) -> list[str]: ...
    def likely_names(self) -> list[str]: ...


_all: "weakref.WeakSet[KeptFiles]" = weakref.WeakSet()  # two sources may share a store, such as a global reader


class KeptFiles:
    """Of one source in one process, across its edits. A forked worker goes on from its parent's, as the source does.

    Call its methods under the tracker's lock.
    """

    def __init__(self, hashes: bool) -> None:
        """With `hashes`, the stamps serve other runs and machines too, where times and inodes may differ."""
        self._hashes = hashes
        self.link: Link | None = None
        self._stamps: dict[tuple[str, str, int, int, int], Stamp] = {}
        self._listed: list[Stamp] = []  # the same, in order; it only grows
        self._taken: weakref.WeakKeyDictionary[KeptFiles, int] = weakref.WeakKeyDictionary()  # of the others' lists
        self._stores: set[int] = set()
        self._written: set[str] = set()
        self._named: list[str] = []  # to be kept once a load has shown which of them it writes, such as a log
        self._open_before: set[str] | None = None
        self._live: dict[str, OpenFile] = {}  # whose handles show what is written to them
        self._under_way: dict[Recording, bool] = {}  # and whether a store has changed meanwhile
        self._shared: SharedFiles | None = None
        self._is_unshared = False
        _all.add(self)

    def survey(self, keeper: Keeper, shared: SharedFiles | None, label: str, warn_once: WarnOnce) -> None:
        """At the first load, after an edit, and when the source has stored something outside a load."""
        self._stores = keeper.stores
        if is_first := self._open_before is None:
            self._open_before = recording.open_in_this_process()
        self._keep_open(keeper.open_files())
        stores = keeper.shared_stores()  # before the list is looked at, which is written first
        is_unlisted = bool(stores) and (shared is None or not shared.is_in_use())
        if any(each.is_filled or each.length == 0 or not is_unlisted for each in stores):
            self._shared = shared
            if shared is not None:
                shared.start_to_use()
        unexplained = [each.name for each in stores if each.is_filled and each.length and is_unlisted]
        if unexplained:
            warn_once(
                "unseen store",
                f"`{unexplained[0]}` was filled before {label} was cached or last edited, so epochless cannot tell "
                "which files its contents came from, and may serve old samples after those are replaced. Empty it "
                "first, or put @memoize on the reading function instead.",
            )
        if unexplained or (is_first and keeper.are_warm()):
            self.suspect(keeper)

    def suspect(self, keeper: Keeper) -> None:
        """A read that was not followed has filled a store, so any file that the source names may be there."""
        self._named = keeper.names()

    def start(self, load: Recording) -> None:
        load.on_file, self._under_way[load] = None if self._shared is None else self._share, False

    def abandon(self, load: Recording) -> None:
        self._under_way.pop(load, None)

    def note_stored(self) -> None:
        """Any load that is under way may have done it."""
        self._under_way = dict.fromkeys(list(self._under_way), True)

    def finish(self, load: Recording, keeper: Keeper, has_stored: bool) -> bool:
        """Also after a load that has failed. False if other processes could not be told of its files."""
        self._written |= load.written | load.appended
        if has_stored or self._named:
            self.note_stored()
        if storing := [each for each, may_have in list(self._under_way.items()) if may_have]:
            described = stamps.with_contents if self._hashes else stamps.settled
            self._keep(described(stamp) for each in storing for stamp in each.stamps())
            before, self._open_before = self._open_before or set(), recording.open_in_this_process()
            named, self._named = self._named, []
            self._keep_by_name([*named, *keeper.likely_names(), *(self._open_before - before)])  # C may open them
        self._under_way.pop(load, None)
        if self._shared is not None:
            self._keep(self._shared.take_new())
        for other in list(_all) if self._stores else ():
            if other is not self and not self._stores.isdisjoint(other._stores):
                self._keep(other._listed[self._taken.get(other, 0) :])
                self._taken[other] = len(other._listed)
        return not self._is_unshared

    def renew(self) -> None:
        """At the start of an epoch. What is loaded from now on sees what has been written to a live file."""
        outdated = [each for each in self._listed if each.path in self._live and stamps.refreshed(each) is None]
        now = {stamp.path: stamps.of_file(stamp.path) for stamp in outdated}
        replaced = {each.path for each in outdated if each.inode and each.inode != getattr(now[each.path], "inode", 0)}
        if renewed := now.keys() - replaced:
            others = [stamp for stamp in self._listed if stamp.path not in renewed]
            self.link, self._stamps, self._listed = None, {}, []
            self._keep(others)
            self._keep_open([self._live.pop(path) for path in renewed])

    def _share(self, stamp: Stamp) -> None:
        try:
            if self._shared is not None:
                self._shared.add(stamp)
        except FullError:
            self._is_unshared = True

    def _keep_open(self, handles: list[OpenFile]) -> None:
        self._keep_by_name(each.path for each in handles)  # first, since it looks only at files that are new to it
        for each in handles:
            if (each.is_mapped or each.is_a_database) and each.path not in self._live and recording.is_data(each.path):
                self._live[each.path] = each
                self._keep(_of_a_map(each.path) if each.is_mapped else [stamps.of_log(each.path)])

    def _keep_by_name(self, paths: Iterable[str]) -> None:
        found = (recording.stamp_of_data(path) for path in dict.fromkeys(paths) if path not in self._written)
        if new := [stamp for stamp in found if stamp and _key(stamp) not in self._stamps]:
            still_open = recording.open_in_this_process()
            replaced = [stamp for stamp in new if os.path.realpath(stamp.path) + " (deleted)" in still_open]
            self._keep(stamp._replace(size=-1) for stamp in replaced)  # its handle reads what was there before
            self._keep(stamps.some_with_contents(new) if self._hashes else map(stamps.settled, new))

    def _keep(self, found: Iterable[Stamp]) -> None:
        if new := [self._stamps.setdefault(key, each) for each in found if (key := _key(each)) not in self._stamps]:
            self._listed += new
            self.link = Link(self.link, new)


def _key(stamp: Stamp) -> tuple[str, str, int, int, int]:
    return stamp.path, f"{stamp.use} {stamp.contents}" * (not stamp.inode), stamp.size, stamp.modified, stamp.changed


def _of_a_map(path: str) -> list[Stamp]:
    """A write through a mapping moves the file's times only if it is the first since the page was written out."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        os.fsync(file)
    stamp = stamps.of_file(path)
    return [] if stamp is None or stamp.size > _SMALL_MAP else [stamps.with_contents(stamp._replace(changed=-1))]
