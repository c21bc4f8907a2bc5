"""What a loader has done."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class LoaderStats:
    """What `loader.stats()` returns. `seconds` runs from the first request for a batch to the latest delivery.
    `updates` counts edits that were sent to workers, and `restarts` workers that died and were replaced."""

    batches: int
    wait_seconds: float
    updates: int
    restarts: int
    seconds: float

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_seconds / self.seconds) if self.seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.batches:,} batches in {self.seconds:.1f} s, {self.wait_share:.0%} of it spent waiting for data "
            f"({self.wait_seconds:.1f} s); {self.updates:,} updates, {self.restarts:,} restarts"
        )


@dataclass
class Statistics:
    """The running counts. A delivery adds to `batches` directly, as it may make no call."""

    batches: int = 0
    updates: int = 0
    restarts: int = 0
    waited: float = 0.0
    first_asked: float = 0.0
    last_delivered: float = 0.0

    def start_waiting(self) -> float:
        started = time.perf_counter()
        self.first_asked = self.first_asked or started
        return started

    def stop_waiting(self, started: float) -> None:
        self.last_delivered = time.perf_counter()
        self.waited += self.last_delivered - started

    def count(self, updates: int = 0, restarts: int = 0) -> None:
        self.updates, self.restarts = self.updates + updates, self.restarts + restarts

    def report(self) -> LoaderStats:
        seconds = max(0.0, self.last_delivered - self.first_asked)
        return LoaderStats(self.batches, self.waited, self.updates, self.restarts, seconds)
