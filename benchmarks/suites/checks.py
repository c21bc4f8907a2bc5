"""What checks and the files' stamps cost a warm epoch."""

from unittest import mock

from .. import contenders, workloads
from ..harness import Case
from ..report import Report, figure
from ..timing import effort, interleave, time_pass

WORKERS = 0, 2


def cases(scale):
    for workload in workloads.NAMES:
        for workers in WORKERS:
            yield Case(with_and_without, {"workload": workload, "workers": workers, "scale": scale})


def with_and_without(workload, workers, scale):
    """One cache, whose shared counters switch both off in every process."""
    from epochless._cache.sentinel import Sentinel
    from epochless._store.shm.segment import HAS_FILES, NEXT_CHECK

    work = workloads.make(workload, scale)
    with contenders.prepare("epochless").open(work, workers) as loader:
        work.check(loader), work.check(loader)
        words = loader.dataset._epochless_.tiered.segment.words

        def unchecked():
            words[HAS_FILES], words[NEXT_CHECK] = 0, 2**62
            with mock.patch.object(Sentinel, "look"):
                seconds = time_pass(loader)
            words[HAS_FILES], words[NEXT_CHECK] = 1, 0
            return seconds

        *_, slowdown = interleave(lambda: time_pass(loader), unchecked, effort(6, scale))
    return {"percent": 100 * (slowdown - 1)}


def report(results):
    out = Report()
    for workload in workloads.NAMES:
        for workers in WORKERS:
            cost = figure(results, "percent", workload=workload, workers=workers)
            out.at_most(
                f"{workload}, {workers} workers: a warm epoch with checks and stamps, beyond one without", cost, 5, "%"
            )
    return out
