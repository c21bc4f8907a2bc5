"""Choosing which of several racing processes creates what they will all share.

A process creates it only after it has put up a bid and then seen no other, so of any two at least one sees the
other. Whoever sees a lower bid takes its own down and only watches: bidding again at once could keep the lowest
from ever seeing none. A look is not atomic, so only two clear ones in a row count.

Bids are renewed under a new name. One that keeps its name belongs to a stopped process, and ceases to count.
"""

import secrets
import time
from collections.abc import Callable
from typing import TypeVar

import psutil

from epochless._store.shm import discovery

_T = TypeVar("_T")
_PATIENCE = 10.0  # seconds for which one name counts
_RENEWALS = 5  # within that time


class _Bid:
    """This process's announcement that it means to create a segment."""

    def __init__(self, prefix: str) -> None:
        self.rank = prefix + secrets.token_hex(8)
        self._made: float | None = None

    def put_up(self) -> None:
        if self._made is None or time.monotonic() - self._made > _PATIENCE / _RENEWALS:
            discovery.create(new := f"{self.rank}-{secrets.token_hex(4)}.bid")
            discovery.release_all(lambda name: name.startswith(self.rank) and name != new)
            self._made = time.monotonic()

    def take_down(self) -> None:
        discovery.release_all(lambda name: name.startswith(self.rank))
        self._made = None


def join_or_create(prefix: str, join: Callable[[int, list[str]], _T | None], create: Callable[[], _T]) -> _T:
    """`join` is given each process that holds files whose names start with `prefix`, and those names."""
    ancestors = [process.pid for process in psutil.Process().parents()]
    bid, outbid, clear = _Bid(prefix), False, 0
    first_seen: dict[str, float] = {}
    try:
        while clear < 2:
            if not outbid:
                bid.put_up()
            started, rivals = time.monotonic(), []
            for pid, names in discovery.find(prefix, ancestors):
                if (joined := join(pid, names)) is not None:
                    return joined
                rivals += [name for name in names if name.endswith(".bid") and not name.startswith(bid.rank)]
            rivals = [name for name in rivals if started - first_seen.setdefault(name, time.monotonic()) < _PATIENCE]
            clear = 0 if rivals or outbid else clear + 1
            if outbid := any(name < bid.rank for name in rivals):
                bid.take_down()
            time.sleep(0.02 if outbid else 0.001 if rivals else 0)
        return create()
    finally:
        bid.take_down()


def after_fork() -> None:
    """Another thread's bid would stand for as long as the child lives."""
    discovery.release_all(lambda name: name.endswith(".bid"))
