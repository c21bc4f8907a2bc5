"""Warm passes from our disk tier, with no memory tier, beside torch's loader over diskcache."""

from ..contenders import CONTENDERS
from ..harness import Case
from ..report import Report, figure, ratio, select
from ..throughput import passes

NAMES = ("epochless-disk", "diskcache")


def cases(scale):
    for workload in ("small", "large"):
        for workers in (0, 2):
            for contender in NAMES:
                yield Case(passes, {"workload": workload, "workers": workers, "contender": contender, "scale": scale})


def report(results):
    out = Report()
    out.say("Samples/s. Ours is `cached(dataset, memory=0, directory=...)`. Both read through the kernel's page cache.")
    rows = [
        [r["workload"], r["workers"], CONTENDERS[r["contender"]].title, r["first"], r["warm"]] for r in select(results)
    ]
    out.table(["workload", "workers", "contender", "first", "warm"], rows)
    for workload, workers in dict.fromkeys((result["workload"], result["workers"]) for result in results):
        pair = (figure(results, "warm", workload=workload, workers=workers, contender=name) for name in NAMES)
        out.at_least(f"{workload}: warm, {workers} workers, against diskcache", ratio(*pair), 2)
    return out
