"""The nodes that a process and its workers have seen of a cluster.

A URL names one node, and often only workers ever talk to it. If that node dies, the next epoch's workers find the
rest here. The list lies in a segment whose name a process hands to its children.
"""

import contextlib
import json
import os
import weakref
from collections.abc import Iterable

import xxhash

from epochless._store.remote import signing
from epochless._store.remote.address import Address, Endpoint
from epochless._store.shm.budget import Budget
from epochless._store.shm.dict_store import FullError, MutableStore
from epochless._store.shm.segment import Segment

_SETTING = "epochless_roster"
_ROOM = 2**22  # bytes


class Roster:
    """One URL's nodes. It is empty where shared memory cannot be had."""

    def __init__(self, address: Address) -> None:
        self._digest = xxhash.xxh3_128_digest(ascii(address.shown).encode())
        self._store: MutableStore | None = None
        self._open()  # now, so that the workers that start later share it

    def read(self) -> list[Endpoint]:
        store = self._open()
        data = store and store.get(self._digest)
        return [Endpoint(*node) for node in json.loads(bytes(data))] if data else []

    def write(self, nodes: Iterable[Endpoint]) -> None:
        with contextlib.suppress(FullError, OSError):
            if (store := self._open()) and (listed := sorted(set(nodes))) != self.read():
                store.put(self._digest, b"", json.dumps(listed).encode(), True)

    def _open(self) -> MutableStore | None:
        if self._store is None and not signing.worker_is_starting():
            with contextlib.suppress(OSError):
                self._store = MutableStore(_shared_segment(), Budget(_ROOM))
        return self._store


def _shared_segment() -> Segment:
    settings = signing.inherited_settings()
    segment = Segment.attach(*settings[_SETTING]) if _SETTING in settings else None
    if segment is None:
        segment = Segment.create("roster")
        settings[_SETTING] = segment.name, os.getpid()
        weakref.finalize(segment, settings.pop, _SETTING, None)  # or the next would search every process for it
    return segment
