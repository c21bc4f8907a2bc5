"""Sparing readers one `stat` for each sample, which costs more than a small hit does.

At the start of a pass, the owner compares the stamps of the entries that are new, and has the kernel watch their
folders. While those stay quiet it vouches for the entries. Otherwise readers compare the stamps themselves.
"""

import os
import struct

import numpy as np

from epochless._cache.entries import listed_in
from epochless._cache.tiered import TieredCache
from epochless._files.folders import WatchedFolders
from epochless._store.shm.segment import ENTRIES, GENERATION

_ENTRIES_PER_FOLDER = 8  # at least, or asking about the folders is no gain
_TOGETHER = 4096


class Sentinel:
    """For one store, in the process that has made it."""

    def __init__(self, tiered: TieredCache) -> None:
        self.tiered, self.pid = tiered, os.getpid()
        self._folders: WatchedFolders | None = None
        self._seen = np.zeros(0, np.int64)  # the cells whose entries it has compared
        self._progress, self._end = (0, 0), 0  # the store's generation and entries then
        self._links: set[int] = set()
        self._rest, self._next_rest = 0, 1  # passes; it waits longer each time that watching was of no use

    def look(self, new_pass: bool) -> None:
        """At each scan."""
        tiered = self.tiered
        tiered.entries.begin_epoch()
        try:
            if self._folders is not None and not self._folders.are_quiet():
                raise OSError("something has been written")
            self._rest -= new_pass
            if new_pass and self._rest < 0 and tiered.store.has_files:
                self._take_in_new_entries()
            if not all(map(tiered.entries.link_holds, self._links)):
                raise OSError("a file that serves many entries has changed")
        except (OSError, ValueError, EOFError, TypeError, struct.error):  # the others: an invalidation has torn a row
            tiered.store.vouch(0)
            self._folders, self._links = None, set()
            self._rest, self._next_rest = self._next_rest, 2 * self._next_rest

    def _take_in_new_entries(self) -> None:
        store, entries = self.tiered.store, self.tiered.entries
        progress = store.counter(GENERATION), store.counter(ENTRIES)
        if self._folders is not None and progress == self._progress:
            return store.vouch(self._end)  # another owner may have withdrawn that
        generation, cells = store.find(np.arange(store.dense))
        if self._folders is None:
            self._folders, self._seen = WatchedFolders(), np.zeros_like(cells)
        new = np.flatnonzero((cells != self._seen) & (cells > 0))
        for start in range(0, len(new), _TOGETHER):
            keys = new[start : start + _TOGETHER]
            for row in store.values(cells[keys].tolist()):
                link, *stamps = listed_in(row)
                self._links.update([link] * bool(link))
                for fields in stamps:
                    self._folders.add(fields[0])
                if not entries.is_current(row):
                    raise OSError("a file has changed")
            if len(self._folders) * _ENTRIES_PER_FOLDER > max(len(cells), 8 * _ENTRIES_PER_FOLDER):
                raise OSError("there are too many folders")
        if not store.confirm(generation, 0):
            raise OSError("entries have been removed meanwhile")
        self._seen, self._progress = cells, progress
        self._end = int(cells.max(initial=0)) + 1
        return store.vouch(self._end)
