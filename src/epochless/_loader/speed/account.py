"""The sums of what a stretch of batches has cost."""

import operator
from dataclasses import dataclass, field

from epochless._system.stopwatch import SLOWEST_KEPT, SlowSample, Timing


@dataclass
class Account:
    """For an epoch, or several. The first four figures are the training loop's; the rest are summed over workers."""

    batches: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    starting: float = 0.0  # of the waiting: for an epoch's first batch, beyond the making of it
    loading: float = 0.0
    cache: float = 0.0
    transforms: float = 0.0
    collating: float = 0.0
    transport: float = 0.0
    examined: float = 0.0  # the part of all five for which the kernel was asked about the next two
    computing: float = 0.0
    asleep: float = 0.0
    slowest: list[SlowSample] = field(default_factory=list)

    @property
    def making(self) -> float:
        return self.loading + self.cache + self.transforms + self.collating + self.transport

    @property
    def wait_share(self) -> float:
        return min(1.0, self.waited / self.seconds) if self.seconds else 0.0

    @property
    def computing_share(self) -> float:
        """How much of a core a busy worker would use, if it never had to queue for one."""
        return self.computing / (self.computing + self.asleep) if self.computing + self.asleep else 1.0

    @classmethod
    def of(cls, timings: list[Timing]) -> "Account":
        if not timings:
            return cls()
        *columns, slow = zip(*timings, strict=True)
        slowest = _slowest([sample for samples in slow for sample in samples])
        return cls(len(timings), 0.0, 0.0, 0.0, *map(sum, columns), slowest)  # type: ignore[call-arg, arg-type]

    def __add__(self, other: "Account") -> "Account":
        *sums, slow = map(operator.add, vars(self).values(), vars(other).values())
        return Account(*sums, _slowest(slow))  # type: ignore[call-arg]

    def since(self, earlier: "Account") -> "Account":
        return Account(*map(operator.sub, list(vars(self).values())[:-1], vars(earlier).values()))


def _slowest(samples: list[SlowSample]) -> list[SlowSample]:
    """Each index once, with its longest time."""
    by_index: dict[int | str, SlowSample] = {}
    for sample in sorted(samples, key=lambda sample: -sample[0]):
        by_index.setdefault(sample[1], sample)
    return list(by_index.values())[:SLOWEST_KEPT]
