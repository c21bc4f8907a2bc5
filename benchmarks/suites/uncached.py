"""Our loader beside torch's when nothing is cached."""

from .. import contenders, workloads
from ..harness import Case
from ..report import Report, select
from ..timing import effort, interleave, time_pass

IN_MEMORY = ("small-tensors", "large-tensors")
# Passes that decode files are slow. Short ones take turns more often, which evens out more noise.
FILE_SHARE = 0.25


def cases(scale):
    for workload in (*workloads.NAMES, *IN_MEMORY):
        for workers in (0, 2):
            yield Case(both_loaders, {"workload": workload, "workers": workers, "scale": scale})


def both_loaders(workload, workers, scale):
    work = workloads.make(workload, scale if workload in IN_MEMORY else scale * FILE_SHARE)
    with (
        contenders.prepare("torch").open(work, workers) as theirs,
        contenders.prepare("epochless-uncached").open(work, workers) as ours,
    ):
        work.check(theirs)
        work.check(ours)
        torch_time, our_time, speed = interleave(
            lambda: time_pass(theirs), lambda: time_pass(ours), effort(4, scale), 5
        )
    return {"samples": len(work), "torch": len(work) / torch_time, "epochless": len(work) / our_time, "ratio": speed}


def report(results):
    out, runs = Report(), select(results)
    out.say("Samples/s with no cache, after the first pass. The loaders take turns. The `-tensors` are held in memory.")
    columns = ["workload", "samples", "workers", "torch", "epochless", "ratio"]
    out.table(columns, [[result[column] for column in columns] for result in runs])
    for r in runs:
        bound = 3 if (r["workload"], r["workers"]) == ("large-tensors", 2) else 0.95
        out.at_least(f"{r['workload']}, {r['workers']} workers, against torch", r["ratio"], bound)
    return out
