"""Cases that time passes over one workload."""

import statistics
import time

from . import contenders, workloads
from .timing import effort, rounds, time_pass

_CHECKS = 16  # samples that a cache may load again to compare them, beside a twentieth of all


def passes(workload, contender, workers, scale):
    work, chosen = workloads.make(workload, scale), contenders.prepare(contender)
    start = time.perf_counter()
    with chosen.open(work, workers) as loader:
        time_pass(loader)
        first = time.perf_counter() - start
        warm = []
        for _ in rounds(effort(1, scale)):
            workloads.loaded[:] = bytes(len(workloads.loaded))
            warm.append(time_pass(loader))
            if chosen.caches and workloads.loaded[:].count(1) > _CHECKS + len(work) // 20:
                raise AssertionError("a warm pass read from the source")
        work.check(loader)
    return {
        "samples": len(work),
        "first": len(work) / first,
        "warm": len(work) / statistics.median(warm),
        "warm_seconds": warm,
    }


def first_pass(workload, contender, workers, scale):
    """Timed as in `passes`, for a contender whose warm passes are not needed."""
    work, chosen = workloads.make(workload, scale), contenders.prepare(contender)
    start = time.perf_counter()
    with chosen.open(work, workers) as loader:
        time_pass(loader)
        return {"samples": len(work), "first": len(work) / (time.perf_counter() - start)}
