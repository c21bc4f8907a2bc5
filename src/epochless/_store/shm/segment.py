"""A segment: two nameless files that processes share, and the lock that orders their access.

    index file   | header words | title | remark | flags |  the store's own index ...
                 0              512     768      1280    4096
    data file    | values ...

A file of zeros is a valid empty segment, so nobody ever sees one half made. Locks are POSIX locks on
bytes of the index file, which the kernel drops when their process dies:

    byte 0       exclusive, around every access to the index
    byte 1       shared, held by each process that has used the segment
    byte 2 + n   exclusive, held while ticket n is loading the keys that it claimed
"""

import errno
import functools
import mmap
import multiprocessing
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np
import xxhash

from epochless._store.shm import discovery, election
from epochless._system import posix as system
from epochless._system import ulimits
from epochless._system.warnings import warn

LAYOUT = "4"  # part of each name, so that releases with different layouts never meet

(
    ENTRIES,
    BYTES,  # held by entries
    HITS,
    MISSES,
    DATA_END,  # the end of the data file
    TAIL,  # data before this is gone
    USED,  # BYTES, and what is lost to discarded or unfinished entries
    CREDIT,  # bytes that may be admitted before free memory is looked at again
    TABLE,  # the first row of the hash table
    TABLE_FILL,
    SERIAL,  # the last ticket or insertion number given out
    GENERATION,  # rises before any entry is taken away
    DIRTY,  # set while ENTRIES and BYTES are out of step with the index
    RETIRED,
    PAUSED,
    FULL,  # the last value offered found no room
    INDEXING,  # how a cache finds an index, once its first user has decided that
    INVALIDATIONS,  # rises when loads that are under way may have been outdated too
    OUTDATINGS,  # rises when entries that were served turn out to be wrong
    HAS_FILES,  # some entry has stamps
    VOUCHED_END,  # in this epoch, the owner has seen to the stamps of the entries in front of this offset
    PLAIN,  # why nothing is cached any more
    CHECKS,
    PASSED,  # checks, since the store was last emptied
    DIFFERENCES,
    SETTLED,  # the invalidations at which the latest one had been dealt with, or -1 meanwhile
    MAKERS,  # a bit for each process that has published
    VOUCHED,  # of those, the ones that another has checked an entry of
    NEXT_CHECK,  # in microseconds of the monotonic clock, if checks are so slow that processes take turns
    QUICKEST_CHECK,  # in microseconds of computing
    PASSES,  # through a stream that have ended
    BY_FILE,  # the bits below
    ROUTES,  # how many of the flags are functions that lead to a reader
    EXPLORED,  # samples, and in the next word heads
    _,
    CALLS_BALANCE,  # nanoseconds that serving calls has saved of late, less what it has cost
    CALLS_SAMPLES,  # since that was last judged
    LOADS,  # that have decoded a file in front of the cut
    DECODING_LOADS,  # of those, the ones that did little else
    NOTED_BYTES,  # of their entries
    WASTED_BYTES,  # of those, what another entry holds too
    REFUSED,  # loads that drew, or that could not be kept for another reason that lasts
    LATEST_REASON,
    QUICK_LOADS,  # that a hit may not beat
    SLOW_LOADS,
    TIMED_READS,
    FASTEST,  # nanoseconds for a sample from the cache, and in the next word for a plain one
    _,
    DERIVED,  # the bytes of values that were made from entries, and are none
    NOT_STORED,  # the first of a counter for each reason
) = range(50)
IN_HEADS, IN_TAILS, IN_USE, IS_OFF = 1, 2, 4, 8  # where readers were seen; files have been stored; it does not pay
_TITLE, _REMARK = slice(512, 768), slice(768, 1280)
_FLAGS = range(160, 512)  # in words
HEADER = 4096

_MUTEX, _USERS, _TICKETS = range(3)

_open: "weakref.WeakValueDictionary[str, Segment]" = weakref.WeakValueDictionary()
_opening = threading.RLock()


KEPT_FOR_A_CHILD = "_epochless_segments"  # an attribute of the object that starts one


class Segment:
    """A process's handle on a segment.

    There is one for each segment. Its descriptors close when it is collected, never under a reader.
    """

    def __init__(self, name: str, index: int, data: int, fault: int | None = None) -> None:
        self.name, self.index, self.data = name, index, data
        # The error number, if not even the header fitted in its file. Such a segment holds nothing.
        self.fault = fault or (None if os.fstat(index).st_size else errno.EFBIG)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.creator: int | None = None
        for suffix in (".index", ".data"):
            weakref.finalize(self, discovery.release, name + suffix).atexit = False
        self._header = np.frombuffer(mmap.mmap(-1, HEADER), np.uint8) if self.fault else system.map_file(index, HEADER)
        self.words = self._header.data.cast("q")
        self._depth: int
        self.joined: bool
        self.deferred: list[Callable[[], object]]  # writes that wait for the interrupted operation to end
        self._forget_locks()
        _open[name] = self

    @classmethod
    def create(cls, label: str = "private") -> "Segment":
        name = f"{LAYOUT}-{label}-{time.time_ns():016x}{secrets.token_hex(8)}"
        with _opening:
            index, fault = discovery.create(name + ".index"), None
            try:
                system.grow(index, HEADER, claim_from=0)
            except OSError as error:
                os.ftruncate(index, 0)
                fault = error.errno
            segment = cls(name, index, discovery.create(name + ".data"), fault)  # others look for this one
        segment.creator = os.getpid()
        return segment

    @classmethod
    def attach(cls, name: str, holder: int) -> "Segment | None":
        """The segment of that name, or None if no process holds it any more. `holder` is asked first."""
        with _opening:
            if (segment := _open.get(name)) or not name.startswith(f"{LAYOUT}-"):
                return segment
            for pid, _ in discovery.find(name + ".data", [holder]):
                if (index := discovery.acquire(name + ".index", pid)) is None:
                    continue
                if (data := discovery.acquire(name + ".data", pid)) is not None:
                    return cls(name, index, data)
                discovery.release(name + ".index")
        return None

    @classmethod
    def share(cls, label: str) -> "Segment":
        """Join the segment with this label, or create it. Of several processes that race, one creates it."""

        def join(pid: int, names: list[str]) -> Segment | None:
            return next((segment for segment in cls._attach_all(pid, names) if segment.join()), None)

        def create() -> Segment:
            segment = cls.create(label)
            segment.join()
            return segment

        return election.join_or_create(f"{LAYOUT}-{label}-", join, create)

    @classmethod
    def living(cls, label_prefix: str) -> "dict[Segment, set[int]]":
        """Every segment of this user whose label starts so, with the processes that hold it."""
        found: dict[Segment, set[int]] = {}
        for pid, names in discovery.find(f"{LAYOUT}-{label_prefix}"):
            for segment in cls._attach_all(pid, names):
                found.setdefault(segment, set()).add(pid)
        return found

    @classmethod
    def _attach_all(cls, pid: int, names: list[str]) -> Iterator["Segment"]:
        """Newest first."""
        for name in sorted(names, reverse=True):
            segment = cls.attach(name.removesuffix(".data"), pid) if name.endswith(".data") else None
            if segment is not None and not segment.words[RETIRED]:
                yield segment

    def __reduce__(self) -> tuple[Any, ...]:
        discovery.offer()
        if (starting := get_spawning_popen()) is None:
            return attach_segment, (self.name, os.getpid())
        vars(starting).setdefault(KEPT_FOR_A_CHILD, []).append(self)  # it attaches after start() has returned
        return attach_segment, (self.name, os.getpid(), True)

    def with_lock(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action` under the lock. A signal handler or a finalizer may re-enter, but only to read."""
        with self._mutex:
            self._holder = threading.get_ident()  # before the depth, or the last holder would take it for its own
            try:
                self._depth += 1
                system.lock(self.index, _MUTEX)
                return action(*arguments)
            finally:
                self._depth -= 1
                if not self._depth:
                    system.lockf(self.index, system.UNLOCK, 1, _MUTEX)
                    while self.deferred:
                        self.deferred.pop(0)()

    @property
    def lock_held_here(self) -> bool:
        """Whether this thread is under the lock. At the start of an operation, that means it interrupted another."""
        return self._depth > 0 and self._holder == threading.get_ident()

    def join(self) -> bool:
        """Count this process as a user. False if the segment has been retired."""
        if not self.joined:
            self.with_lock(lambda: system.lock(self.index, _USERS, shared=True))
            discovery.offer()
            self.joined = True
        return not self.words[RETIRED]

    def leave(self) -> bool:
        """Stop counting as a user, under the lock. True if no other process counts."""
        alone = system.try_lock(self.index, _USERS)
        system.lockf(self.index, system.UNLOCK, 1, _USERS)
        self.joined = False
        return alone

    def hold_ticket(self, ticket: int) -> None:
        self._tickets[ticket] = threading.get_ident()
        system.lock(self.index, _TICKETS + ticket)

    def drop_ticket(self, ticket: int) -> None:
        try:
            system.lockf(self.index, system.UNLOCK, 1, _TICKETS + ticket)
        finally:
            self._tickets.pop(ticket, None)

    def worth_waiting_for(self, ticket: int) -> bool:
        """Whether the ticket is held, and by someone other than this very thread."""
        if (thread := self._tickets.get(ticket)) is not None:
            return thread != threading.get_ident()
        if not system.try_lock(self.index, _TICKETS + ticket):
            return True
        system.lockf(self.index, system.UNLOCK, 1, _TICKETS + ticket)
        return False

    @property
    def title(self) -> str:
        return self._text(_TITLE)

    @title.setter
    def title(self, text: str) -> None:
        self._set_text(_TITLE, text)

    @property
    def remark(self) -> str:
        return self._text(_REMARK)

    @remark.setter
    def remark(self, text: str) -> None:
        self._set_text(_REMARK, text)

    def _text(self, place: slice) -> str:
        return self._header[place].tobytes().rstrip(b"\0").decode(errors="ignore")

    def _set_text(self, place: slice, text: str) -> None:
        size = place.stop - place.start
        self._header[place] = np.frombuffer(text.encode(errors="replace")[:size].ljust(size, b"\0"), np.uint8)

    def set_flag(self, text: str) -> bool:
        """Set a flag for all processes. True for the first to set it."""
        return bool(self.with_lock(self._flag, _flag_word(text), True))

    def has_flag(self, text: str) -> bool:
        return not self.with_lock(self._flag, _flag_word(text), False)

    def copy_flags(self, other: "Segment") -> None:
        for word in other.with_lock(lambda: [other.words[slot] for slot in _FLAGS if other.words[slot]]):
            self.with_lock(self._flag, word, True)

    def _flag(self, word: int, write: bool) -> bool:
        for slot in _FLAGS:
            if self.words[slot] == word:
                return False
            if not self.words[slot]:
                self.words[slot] = word if write else 0
                break
        return True

    def _forget_locks(self) -> None:
        self._mutex = threading.RLock()
        self._depth = self._holder = 0
        self.deferred = []
        self._tickets: dict[int, int] = {}
        self.joined = False


def open_here() -> list[Segment]:
    return list(_open.values())


def counter(name: str, word: int) -> int | None:
    """Of a segment that this process has open."""
    segment = _open.get(name)
    return None if segment is None else int(segment.words[word])


def attach_segment(name: str, holder: int, is_held: bool = False) -> Segment | None:
    """What a pickle calls. A pickle may outlive its segment, unless the holder keeps that for this very process."""
    try:
        if (segment := Segment.attach(name, holder)) is not None:
            return segment
        is_child = is_held or multiprocessing.parent_process() is not None
        cause = discovery.why_closed(holder) if is_child else None
    except OSError as error:
        cause = ulimits.cause_of(error.errno)
    if cause is not None or is_held:
        warn(
            f"A worker cannot reach the shared memory of process {holder} ({cause or 'it was not found there'}), so it "
            'loads samples again that are in the cache. Pass multiprocessing_context="fork", which passes it on.'
        )
    return None


def _flag_word(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1 | 1


class _OnSegment(Protocol):
    """A store."""

    segment: Segment


_S = TypeVar("_S", bound=_OnSegment)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def locked(method: Callable[Concatenate[_S, _P], _R]) -> Callable[Concatenate[_S, _P], _R]:
    """Run a store's method, which takes positional arguments only, under its segment's lock."""

    @functools.wraps(method)
    def with_lock(self: _S, /, *arguments: Any) -> Any:
        return self.segment.with_lock(method, self, *arguments)

    return with_lock  # type: ignore[return-value]


def after_fork() -> None:
    global _opening
    _opening = threading.RLock()
    for segment in _open.values():
        segment._forget_locks()
