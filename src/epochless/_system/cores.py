"""How many cores this rank may keep busy."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from epochless._system.signals import ignoring_failure

# What launchers call the number of ranks on this machine: torchrun and Accelerate, Open MPI, MPICH, MVAPICH, srun.
_LOCAL_RANKS = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
    "SLURM_STEP_TASKS_PER_NODE",
)


def usable_cores(root: Path = Path("/")) -> int:
    """Its affinity mask, within its share of the cores and of the cgroup quota that the local ranks have together."""
    own = _affinity(0)
    # A launcher that binds each rank to cores of its own has all of them itself.
    together = min([len(own | _affinity(os.getppid())), *_quotas(root)])
    return max(1, min(len(own), round(together / local_ranks())))


def local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if number := re.match(r"[1-9]\d*", os.environ.get(name, "")):  # Slurm writes "4(x2),3"
            return int(number[0])
    text = os.environ.get("WORLD_SIZE", "")
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    world = torch.distributed.get_world_size() if has_group else int(text) if text.isdigit() else 1
    return 1 if world <= 1 else min(world, torch.cuda.device_count() or world)  # mp.spawn and Lightning do not say


def _affinity(pid: int) -> set[int]:
    with ignoring_failure():  # macOS has no masks
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of this process's cgroup and those around it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(path.lstrip("/"))
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (group, *group.parents):  # a container often has its own group at the mount point
            figures = " ".join(_text(mount / level / name) for name in names).split()
            if len(figures) == 2 and all(map(str.isdigit, figures)) and int(figures[1]):  # not "max", nor -1
                yield int(figures[0]) / int(figures[1])


def _text(path: Path) -> str:
    with ignoring_failure():
        return path.read_text()
    return ""
