"""epochless beside every peer on four workloads, and what filling the cache costs the first pass."""

import statistics

from .. import workloads
from ..contenders import BATCHED, CONTENDERS, LIMIT, OURS, PER_SAMPLE
from ..harness import Case
from ..report import Report, figure, ratio, select
from ..throughput import first_pass, passes

WORKERS = (0, 2)
RUNS = 3  # of each case that decides a target: cases that run minutes apart can differ by a third
UNCACHED = "epochless-uncached"
NAMES = ["epochless", *(name for name, contender in CONTENDERS.items() if contender.kind != OURS)]
# Per workload: 2 workers against the best peer with 2, and our best against the best peer's best.
TARGETS = {"small": (7, 2.5), "large": (5, 1.5), "variable": (1.5, 0.8), "tokens": (2.5, 0.8)}


def cases(scale):
    for workload in workloads.NAMES:
        for workers in WORKERS:
            arguments = {"workload": workload, "workers": workers, "scale": scale}
            yield Case(first_pass, {**arguments, "contender": UNCACHED})
            for name in NAMES:
                if CONTENDERS[name].kind != LIMIT or workers == 0:
                    yield Case(passes, {**arguments, "contender": name})


def follow_ups(results, scale):
    """Repeats our cases, those of the best per-sample peer at each worker count, and any that a target names."""
    deciding = []
    for case in cases(scale):
        workload, workers, name = (case.arguments[key] for key in ("workload", "workers", "contender"))
        runs = select(results, workload=workload, workers=workers)
        named = (workload, workers, name) == ("small", 2, "array")
        leads = CONTENDERS[name].title == best(runs, PER_SAMPLE)[1]
        if select(runs, contender=name) and (CONTENDERS[name].kind == OURS or named or leads):
            deciding.append(case)
    return deciding * (RUNS - 1)


def medians(results):
    """One result for each case that ran, with the median rates of its runs."""
    groups = {}
    for result in select(results):
        groups.setdefault((result["workload"], result["workers"], result["contender"]), []).append(result)
    return [
        runs[0] | {rate: statistics.median(run[rate] for run in runs) for rate in ("first", "warm") if rate in runs[0]}
        for runs in groups.values()
    ]


def best(results, kind, **wanted):
    """The warm rate and the title of the fastest contender of a kind."""
    entries = [(run["warm"], CONTENDERS[run["contender"]]) for run in select(results, case="passes", **wanted)]
    return max(((rate, entry.title) for rate, entry in entries if entry.kind == kind), default=(None, "none ran"))


def report(results):
    out = Report()
    out.say(
        "Samples/s, shuffled, with persistent workers. A first pass includes the set-up, such as filling a cache in "
        "advance. SPDL's workers are threads, and it has one where the others have none. SPDL and Grain have no "
        "cache, so they are given the decoded samples, and a function that makes a whole batch. Each case runs in a "
        f"fresh process. Those that decide a target run {RUNS} times, and the median is shown."
    )
    runs, names = medians(results), dict.fromkeys(result["workload"] for result in results)
    for workload in names:
        _report_workload(out, workload, select(runs, case="passes", workload=workload))
        _judge_workload(out, workload, select(runs, workload=workload))

    rows = []
    for workload, workers in dict.fromkeys((result["workload"], result["workers"]) for result in results):
        own = select(runs, workload=workload, workers=workers)
        plain, filling = (figure(own, "first", contender=name) for name in (UNCACHED, "epochless"))
        rows.append([workload, workers, plain, filling, ratio(filling, plain)])
        out.at_least(f"{workload}: first pass against uncached, {workers} workers", ratio(filling, plain), 0.9)
    out.say("### First pass\n\nOur loader with no cache and with an empty one.")
    out.table(["workload", "workers", "no cache", "filling the cache", "ratio"], rows)
    return out


def _report_workload(out, workload, runs):
    limit, _ = best(runs, LIMIT)
    rows = []
    for name in NAMES:
        if own := select(runs, contender=name):
            rates = [figure(own, which, workers=workers) for which in ("first", "warm") for workers in WORKERS]
            share = ratio(max(result["warm"] for result in own), limit)
            rows.append([CONTENDERS[name].title, CONTENDERS[name].kind, *rates, share and f"{share:.0%}"])
    out.say(f"### {workload}")
    columns = [f"{which}, {workers} workers" for which in ("first", "warm") for workers in WORKERS]
    out.table(["contender", "kind", *columns, "share of the limit"], rows)
    ours, _ = best(runs, OURS)
    theirs, title = best(runs, BATCHED)
    if ours and theirs:
        out.say(f"Our best is {ours / theirs:.2f} times the best of the batched peers ({title}).")


def _judge_workload(out, workload, runs):
    for wanted, bound, what in zip(({"workers": 2}, {}), TARGETS[workload], ("2 workers", "best of each"), strict=True):
        ours, _ = best(runs, OURS, **wanted)
        theirs, title = best(runs, PER_SAMPLE, **wanted)
        out.at_least(f"{workload}: warm, {what}, against the best peer ({title})", ratio(ours, theirs), bound)
    if workload == "small":
        pair = (figure(runs, "warm", contender=name, workers=2) for name in ("epochless", "array"))
        out.at_least("small: warm, 2 workers, against multiprocessing.Array", ratio(*pair), 4)
