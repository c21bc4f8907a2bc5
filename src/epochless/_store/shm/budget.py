"""How much memory a store may take: the user's limit, and what the machine or container has left."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from epochless._store.shm.segment import CREDIT, Segment
from epochless._system import posix as system
from epochless._system import ulimits
from epochless._system.sizes import Size, format_size, parse_size

_DEFAULT_RESERVE = 0.25
_LAST_RESERVE = 0.05  # kept free even under an explicit limit, which may be larger than the machine
_MOST_CREDIT = 64 * 2**20  # bytes admitted between two looks at free memory; a look takes about 0.3 ms
# What temporary files leave free, as a share of their file system and a cap on that: room for checkpoints and logs.
_DEFAULT_DISK_RESERVE = 0.10, 50_000_000_000
_LAST_DISK_RESERVE = 0.02, 2_000_000_000


class _Names(NamedTuple):
    """What one version of cgroups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    droppable: tuple[str, ...]  # the page cache that the kernel would drop before killing anything


_V1 = _Names(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
# Past memory.high nothing is killed, but every allocation is held up.
_V2 = _Names(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


class Refusal(NamedTuple):
    """Why a store has no room, and what the user can do about it."""

    cause: str
    remedy: str

    @classmethod
    def of(cls, code: int | None) -> "Refusal":
        """For a system call that failed with this error number."""
        cause = ulimits.cause_of(code)
        return cls(cause, "Raise that limit" if "ulimit" in cause else "Make room")


@dataclass(frozen=True)
class Memory:
    """That of the machine or of one cgroup, in bytes."""

    total: int
    available: int


def memory_limits(root: Path = Path("/")) -> list[Memory]:
    """The machine's memory, then that of each enclosing cgroup which has less."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available)]
    for folder, names, is_outermost in _cgroups(root):
        limit = min(_number(folder / name, machine.total) for name in names.limits)
        hides_parents = is_outermost and names is _V1  # version 2 does not tell of the groups above a container's
        counts = _counts(folder) if limit < machine.total or hides_parents else {}
        if hides_parents:
            limit = min(limit, counts.get("hierarchical_memory_limit", limit))
        if limit < machine.total:
            used = _number(folder / names.usage, 0) - sum(counts.get(key, 0) for key in names.droppable)
            limits.append(Memory(limit, limit - used))
    return limits


def _number(path: Path, default: int) -> int:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # no such level, or "max"
        return default


def _counts(folder: Path) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError):  # a sandbox may offer the limit alone
        return {key: int(count) for key, count in map(str.split, (folder / "memory.stat").read_text().splitlines())}
    return {}


def _cgroups(root: Path) -> Iterator[tuple[Path, _Names, bool]]:
    """Each level's folder, from this process's own group outwards, and whether it is the last that can be seen."""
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
            yield mount / level, _V1 if controllers else _V2, not level.parts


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
        """What is free beyond the reserve, which is negative once that is touched."""
        return self._tightest()[0]

    def _tightest(self) -> tuple[int, Refusal]:
        is_default = self.limit is None
        reserve, share = (_DEFAULT_RESERVE, "a quarter") if is_default else (_LAST_RESERVE, "a twentieth")
        room = int(min(memory.available - memory.total * reserve for memory in memory_limits()))
        found = room, Refusal(f"{share} of the memory is kept free", "Raise memory=" if is_default else "Free memory")
        if system.FALLBACK:  # what temporary files hold counts as available memory, however much it is
            with contextlib.suppress(OSError):
                disk = shutil.disk_usage(folder := tempfile.gettempdir())
                part, cap = _DEFAULT_DISK_RESERVE if is_default else _LAST_DISK_RESERVE
                kept = min(int(disk.total * part), cap)
                if disk.total and disk.free - kept < room:  # some FUSE file systems report no size
                    cause = f"it lives in temporary files, and the last {format_size(kept)} in {folder} are kept free"
                    return disk.free - kept, Refusal(cause, "Point TMPDIR at a disk with more room")
        return found

    def refusal(self, segment: Segment, wanted: int) -> Refusal:
        """Why `allows` has refused a store that would then have held `wanted` bytes."""
        if segment.fault is not None:
            return Refusal.of(segment.fault)
        if self.limit is not None and wanted > self.limit:
            return Refusal(f"memory={format_size(self.limit)}", "Raise memory=")
        return self._tightest()[1]

    def has_credit(self, segment: Segment, held: int, more: int) -> bool:
        """Like `allows`, but it never looks at free memory, and a refusal means only that it cannot tell."""
        return segment.words[CREDIT] >= more and self.allows(segment, held, more)

    def allows(self, segment: Segment, held: int, more: int) -> bool:
        """Whether a store that holds `held` bytes may take `more`. Call it under the segment's lock."""
        if more <= 0:
            return True
        if segment.fault is not None or (self.limit is not None and held + more > self.limit):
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
