"""Cases that time passes over one workload."""

import statistics
import time

from . import contenders, workloads
from .timing import effort, rounds, time_pass


def passes(workload, contender, workers, scale):
    work, chosen = workloads.make(workload, scale), contenders.prepare(contender)
    start = time.perf_counter()
    with chosen.open(work, workers) as loader:
        time_pass(loader)
        first = time.perf_counter() - start
        workloads.loaded[0] = 0
        warm = [time_pass(loader) for _ in rounds(effort(1, scale))]
        if chosen.caches and workloads.loaded[0]:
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
