"""What the disk and server tiers share in dealing with faults."""

import time
from collections.abc import Callable

WarnOnce = Callable[[str, str], None]  # (cause, message)

SHORTEST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
# A lasting fault ends up costing a tenth of the time at most, while a single hiccup is soon forgiven.
_LARGEST_FACTOR = 10


class Backoff:
    """Keeps calls away from a tier that has just failed, for longer the more time its failures cost."""

    def __init__(self) -> None:
        self._until = 0.0
        self._factor = 1

    @property
    def active(self) -> bool:
        return time.monotonic() < self._until

    def failed(self, started: float) -> None:
        now = time.monotonic()
        self._until = now + min(LONGEST_BACKOFF, max(SHORTEST_BACKOFF, (now - started) * self._factor))
        self._factor = min(_LARGEST_FACTOR, 2 * self._factor)

    def succeeded(self) -> None:
        self._factor = 1
