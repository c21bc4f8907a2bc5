"""What a cache has done."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

from epochless._system.sizes import format_size


@dataclass(frozen=True)
class CacheStats:
    """Summed over all processes. A miss is a load from the source; `entries` and `bytes` are those in memory."""

    hits: int
    misses: int
    entries: int
    bytes: int
    checks: int = 0  # hits that were loaded again and compared
    # These are no fields, since fields get logged as numbers.
    errors: ClassVar[tuple[Any, ...]] = ()  # of warm(): pairs of index and error
    not_stored: ClassVar[Mapping[str, int]] = MappingProxyType({})  # misses that left no entry, by reason

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def with_reasons(self, not_stored: Mapping[str, int]) -> "CacheStats":
        vars(self).update({"not_stored": dict(not_stored)} if not_stored else {})
        return self

    def after(self, earlier: "CacheStats") -> "CacheStats":
        """With the counts of a store that an edit has retired."""
        hits, misses, checks = self.hits + earlier.hits, self.misses + earlier.misses, self.checks + earlier.checks
        reasons = collections.Counter(self.not_stored) + collections.Counter(earlier.not_stored)
        return CacheStats(hits, misses, self.entries, self.bytes, checks).with_reasons(reasons)

    def beside(self, other: "CacheStats") -> "CacheStats":
        """With those of another cache that is in use."""
        total = self.after(other)
        vars(total).update(entries=self.entries + other.entries, bytes=self.bytes + other.bytes)
        return total

    def __str__(self) -> str:
        refused = ", ".join(f"{count:,} {reason}" for reason, count in self.not_stored.items())
        return (
            f"{self.hits:,} hits and {self.misses:,} misses ({self.hit_rate:.1%} hit rate); "
            f"{self.entries:,} entries in {format_size(self.bytes)}{f'; not stored: {refused}' * bool(refused)}"
        )
