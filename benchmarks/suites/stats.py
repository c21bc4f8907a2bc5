"""What the timing behind `loader.stats()` costs, on the workload whose batches are the quickest."""

from unittest import mock

from .. import contenders, workloads
from ..harness import Case
from ..report import Report, figure
from ..timing import effort, interleave, time_pass


def cases(scale):
    yield Case(with_and_without, {"workload": "small", "workers": 0, "scale": scale})


def with_and_without(workload, workers, scale):
    """Without workers, so that all of the cost falls on one process, and its stopwatch can be switched off."""
    from epochless._system.stopwatch import Stopwatch

    work = workloads.make(workload, scale)
    with contenders.prepare("epochless").open(work, workers) as loader:
        work.check(loader)

        def untimed():
            with mock.patch.multiple(Stopwatch, start=lambda self: None, stop=lambda self: None):
                return time_pass(loader)

        *_, slowdown = interleave(lambda: time_pass(loader), untimed, effort(20, scale))
    return {"percent": 100 * (slowdown - 1)}


def report(results):
    out = Report()
    out.at_most("a warm epoch with the stopwatch, beyond one without", figure(results, "percent"), 2, "%")
    return out
