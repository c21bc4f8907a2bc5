"""What checks and the files' stamps cost a warm epoch."""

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
    """These sources have no cut, so `allow_random` changes nothing for them but the checks."""
    work, ours = workloads.make(workload, scale), contenders.prepare("epochless")
    trusting = {"allow_random": True, "watch_files": False}
    with ours.open(work, workers) as checked, ours.open(work, workers, trusting) as unchecked:
        for loader in checked, unchecked, checked, unchecked:
            work.check(loader)
        *_, slowdown = interleave(lambda: time_pass(checked), lambda: time_pass(unchecked), effort(6, scale))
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
