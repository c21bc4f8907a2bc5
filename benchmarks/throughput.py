"""Cases that time passes over one workload."""

import contextlib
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


def taking_turns(workload, entrants, scale):
    """Warm passes of several contenders in one process, in short turns, so that the machine's noise hits all alike.

    `entrants` is text such as "epochless:2+monai:0", with the worker counts.
    """
    work = workloads.make(workload, scale)
    with contextlib.ExitStack() as stack:
        loaders = {}
        for name, workers in (entrant.split(":") for entrant in entrants.split("+")):
            loader = stack.enter_context(contenders.prepare(name).open(work, int(workers)))
            time_pass(loader)
            loaders[name, int(workers)] = loader
        turns = [{who: _turn(loader, scale) for who, loader in loaders.items()} for _ in rounds(effort(30, scale))]
    medians = {who: statistics.median(turn[who] for turn in turns) for who in loaders}
    return {
        "turns": len(turns),
        "rates": [{"contender": who[0], "workers": who[1], "warm": len(work) / medians[who]} for who in loaders],
    }


def _turn(loader, scale):
    time_pass(loader)  # the last one's data is in the processor's caches, and its threads may still spin
    return statistics.median(time_pass(loader) for _ in rounds(effort(0.2, scale), least=1))
