"""The files behind a store that several processes fill, such as a Manager's dict.

A worker may use what another has put there while that one is still loading. So each file goes into a list in shared
memory before it is read, and every process counts the whole list for its own samples.
"""

import contextlib
import json

import xxhash

from epochless._files import stamps
from epochless._files.stamps import Stamp
from epochless._store.shm.budget import Budget
from epochless._store.shm.dict_store import FullError, MutableStore
from epochless._store.shm.segment import Segment


class SharedFiles:
    """One process's access to that list, which only grows."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self._store = segment, MutableStore(segment, Budget(None))
        self._taken = self._end = 0
        self._listed: set[Stamp] = set()

    def is_in_use(self) -> bool:
        return self._store.contains(_key(-1))

    def start_to_use(self) -> None:
        """Before this process's first load."""
        with contextlib.suppress(FullError):  # as `add` will find too
            self._store.put(_key(-1), b"", b"", False)

    def add(self, stamp: Stamp) -> None:
        """Raises FullError."""
        if (stamp := stamps.with_contents(stamp)) not in self._listed:
            data, at = json.dumps(stamp).encode(), max(self._taken, self._end)
            while self._store.put(_key(at), b"", data, False) is not None:
                at += 1
            self._listed.add(stamp)
            self._end = at + 1

    def take_new(self) -> list[Stamp]:
        found = []
        while (data := self._store.get(_key(self._taken))) is not None:
            found.append(Stamp(*json.loads(bytes(data))))
            self._taken += 1
        self._listed.update(found)
        return found


def _key(position: int) -> bytes:
    return xxhash.xxh3_128_digest(f"shared file {position}".encode())
