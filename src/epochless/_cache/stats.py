"""What a cache has done."""

from dataclasses import dataclass
from typing import Any, ClassVar

from epochless._system.sizes import format_size


@dataclass(frozen=True)
class CacheStats:
    """Summed over all processes. A miss is a load from the source; `entries` and `bytes` are those in memory."""

    hits: int
    misses: int
    entries: int
    bytes: int
    errors: ClassVar[tuple[Any, ...]] = ()  # of warm(): pairs of index and error. No field, as those get logged

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"{self.hits:,} hits and {self.misses:,} misses ({self.hit_rate:.1%} hit rate); "
            f"{self.entries:,} entries in {format_size(self.bytes)}"
        )
