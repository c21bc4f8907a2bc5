"""How much memory a store may take: the user's limit, and what the machine or container has left."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from epochless._sizes import Size, parse_size
from epochless._store.shm.segment import CREDIT, Segment

_DEFAULT_RESERVE = 0.25
_LAST_RESERVE = 0.05  # kept free even under an explicit limit, which may be larger than the machine
_MOST_CREDIT = 64 * 2**20  # bytes admitted between two looks at free memory; a look takes about 0.3 ms

# The names of the limit, the usage, and the page cache that the kernel would drop before killing anything.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
_V2 = "memory.max", "memory.current", ("inactive_file", "active_file")


@dataclass(frozen=True)
class Memory:
    """That of the machine or of one cgroup, in bytes."""

    total: int
    available: int


def memory_limits(root: Path = Path("/")) -> list[Memory]:
    """The machine's memory, then that of each enclosing cgroup which has less."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available)]
    for folder, (limit_file, usage_file, cache_keys) in _cgroups(root):
        try:
            limit = int((folder / limit_file).read_text())
            if limit < machine.total:
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_file).read_text()) - sum(int(counts.get(key, 0)) for key in cache_keys)
                limits.append(Memory(limit, limit - used))
        except (OSError, ValueError):  # no such level, or "max"
            continue
    return limits


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / ("sys/fs/cgroup/memory" if controllers else "sys/fs/cgroup")
        # A container often has its own group at the mount point, under a path that it cannot see.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield mount / level, _V1 if controllers else _V2


@dataclass(frozen=True)
class Budget:
    """What `memory=` allows. None means as much as leaves a reserve free."""

    limit: int | None

    @classmethod
    def parse(cls, memory: Size | None) -> "Budget":
        if memory is None:
            return cls(None)
        return cls(parse_size(memory, "memory", lambda: min(limit.total for limit in memory_limits())))

    def room(self) -> int:
        """The free memory beyond the reserve, which is negative once that is touched."""
        reserve = _DEFAULT_RESERVE if self.limit is None else _LAST_RESERVE
        return int(min(memory.available - memory.total * reserve for memory in memory_limits()))

    def has_credit(self, segment: Segment, held: int, more: int) -> bool:
        """Like `allows`, but it never looks at free memory, and a refusal means only that it cannot tell."""
        return segment.words[CREDIT] >= more and self.allows(segment, held, more)

    def allows(self, segment: Segment, held: int, more: int) -> bool:
        """Whether a store that holds `held` bytes may take `more`. Call it under the segment's lock."""
        if more <= 0:
            return True
        if self.limit is not None and held + more > self.limit:
            return False
        words = segment.words
        if words[CREDIT] < 0:  # refused a moment ago: let some requests go by before looking again
            words[CREDIT] = min(0, words[CREDIT] + max(more, _MOST_CREDIT // 256))
            return False
        if words[CREDIT] < more:
            room = self.room()
            if room < more:
                words[CREDIT] = -_MOST_CREDIT if room < _MOST_CREDIT // 256 else 0
                return False
            words[CREDIT] = max(more, min(room // 8, _MOST_CREDIT))  # a share: other stores look too
        words[CREDIT] -= more
        return True
