"""What a loader has done."""

import time
from dataclasses import dataclass, replace
from typing import Any

from epochless._loader.speed.account import Account
from epochless._system.stopwatch import STAGES, Timing

_ROWS = {
    "loading": "loading_seconds",
    "cache": "cache_seconds",
    "transforms": "transform_seconds",
    "collating": "collate_seconds",
    "transport": "transport_seconds",
}
_UNSUMMED = 512  # timings; they are summed together, which is several times faster than one by one


@dataclass(frozen=True)
class LoaderStats:
    """What `loader.stats()` returns: the total, with the same for the latest epoch in `latest`.

    `seconds` runs from the first request of each epoch to its last delivery. The five stages are summed over the
    workers. `slowest` has pairs of an index and its seconds. `updates` counts edits that were sent to workers, and
    `restarts` workers that died and were replaced.
    """

    batches: int
    wait_seconds: float
    updates: int
    restarts: int
    seconds: float
    loading_seconds: float = 0.0
    cache_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0
    transport_seconds: float = 0.0
    slowest: tuple[tuple[Any, float], ...] = ()
    epoch: int | None = None
    workers: int = 0
    latest: "LoaderStats | None" = None
    advice: str = ""

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_seconds / self.seconds) if self.seconds else 0.0

    def __str__(self) -> str:
        lines = [
            f"{self.batches:,} batches in {self.seconds:.1f} s, {self.wait_share:.0%} of it spent waiting for data "
            f"({self.wait_seconds:.1f} s); {self.updates:,} updates, {self.restarts:,} restarts"
        ]
        if self.latest is not None:
            makers = f"in {self.workers} worker{'s' * (self.workers > 1)}" if self.workers else "without workers"
            labels = ["", "batches", "time", "  waiting for data", f"work {makers}", *(f"  {name}" for name in _ROWS)]
            columns = self.latest._column(f"epoch {self.epoch}"), self._column("total")
            lines += ("{:<22}{:>17}{:>17}".format(*row).rstrip() for row in zip(labels, *columns, strict=True))
        if self.slowest:
            shown = (f"{index} ({duration(seconds)})" for index, seconds in self.slowest)
            lines.append(f"Slowest samples: {', '.join(shown)}")
        return "\n".join([*lines, f"Advice: {self.advice}"] if self.advice else lines)

    def _column(self, title: str) -> list[str]:
        stages = [getattr(self, name) for name in _ROWS.values()]
        work, no_share = sum(stages), " " * 5
        return [
            *(text + no_share for text in (title, f"{self.batches:,}", duration(self.seconds))),
            f"{duration(self.wait_seconds)} {self.wait_share:4.0%}",
            duration(work) + no_share,
            *(f"{duration(seconds)} {seconds / (work or 1):4.0%}" for seconds in stages),
        ]


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


class Statistics:
    """The running counts. A delivery adds to `batches` directly, as it may make no call.

    An epoch's clock runs from the request for its first batch to its latest delivery, or to its end. Other calls, such
    as `iter(loader)`, count as waiting for the batch that follows them.
    """

    def __init__(
        self, batches: int = 0, updates: int = 0, restarts: int = 0, waited: float = 0.0, seconds: float = 0.0
    ) -> None:
        self.batches, self.updates, self.restarts = batches, updates, restarts
        self.epoch: int | None = None
        self.workers = 0
        self._earlier, self._latest = Account(batches, seconds, waited), Account()
        self._timings: list[Timing] = []
        self._counts_before = batches, updates, restarts  # the latest epoch
        self._counts = updates, restarts  # at the latest delivery
        self._pending = self._last = 0.0
        self._progressed = self._opened = False

    def stop_waiting(self, started: float) -> None:
        now = time.perf_counter()
        waited = self._pending = self._pending + now - started
        if not self._progressed:
            return
        latest, elapsed = self._latest, now - self._last
        if self._opened or not self._last:
            elapsed, self._opened = waited, False
            latest.starting = max(0.0, waited - sum(sum(timing[: len(STAGES)]) for timing in self._timings))
        latest.waited += waited
        latest.seconds += elapsed
        self._pending, self._last, self._progressed, self._counts = 0.0, now, False, (self.updates, self.restarts)

    def open_epoch(self, epoch: int) -> None:
        """Its first batch is about to be delivered."""
        self._earlier, self._latest = self.total(), Account()
        self.epoch, self._opened, self._counts_before = epoch, True, (self.batches, *self._counts)

    def add(self, timing: Timing | None, unpacking: float, workers: int) -> None:
        """A batch is about to be delivered."""
        if timing is not None:
            self._timings.append(timing)
        self._latest.transport += unpacking
        self._progressed, self.workers = True, workers
        if len(self._timings) > _UNSUMMED:
            self.latest()

    def close_epoch(self) -> None:
        """A loop has asked for a batch after the last, so its last step counts too."""
        self._progressed = True

    def count(self, updates: int = 0, restarts: int = 0) -> None:
        self.updates, self.restarts = self.updates + updates, self.restarts + restarts

    def latest(self) -> Account:
        """The latest epoch, as far as it has come."""
        timings, self._timings = self._timings, []
        self._latest += Account.of(timings)
        return replace(self._latest)

    def total(self) -> Account:
        return self._earlier + self.latest()

    def report(self, advice: str = "") -> LoaderStats:
        """It changes nothing, since another thread or a signal handler may ask."""
        account = self.seen()
        counts = self.batches, self.updates, self.restarts
        in_epoch = [now - before for now, before in zip(counts, self._counts_before, strict=True)]
        latest = None if self.epoch is None else self._stats(account, *in_epoch)
        return replace(self._stats(self._earlier + account, *counts), latest=latest, advice=advice)

    def seen(self) -> Account:
        """Like `latest`, but it changes nothing."""
        return self._latest + Account.of(list(self._timings))

    def _stats(self, account: Account, batches: int, updates: int, restarts: int) -> LoaderStats:
        return LoaderStats(
            *(batches, account.waited, updates, restarts, account.seconds),
            *(account.loading, account.cache, account.transforms, account.collating, account.transport),
            slowest=tuple((index, seconds) for seconds, index, _ in account.slowest),
            epoch=self.epoch,
            workers=self.workers,
        )
