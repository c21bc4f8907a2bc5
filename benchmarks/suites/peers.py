"""epochless beside every peer on four workloads, and what filling the cache costs the first pass."""

import time

from .. import contenders, workloads
from ..contenders import BATCHED, CONTENDERS, LIMIT, OURS, PER_SAMPLE
from ..harness import Case
from ..report import Report, figure, ratio, select
from ..throughput import passes, taking_turns
from ..timing import effort, interleave, time_pass

WORKERS = (0, 2)
LEADERS = 2  # the peers that take turns with us, among all and among those with workers
NAMES = ["epochless", *(name for name, contender in CONTENDERS.items() if contender.kind != OURS)]
# Per workload: 2 workers against the best peer with 2, and our best against the best peer's best.
TARGETS = {"small": (7, 2.5), "large": (5, 1.5), "variable": (1.5, 0.8), "tokens": (2.5, 0.8)}


def cases(scale):
    for workload in workloads.NAMES:
        for workers in WORKERS:
            arguments = {"workload": workload, "workers": workers, "scale": scale}
            for name in NAMES:
                if CONTENDERS[name].kind != LIMIT or workers == 0:
                    yield Case(passes, {**arguments, "contender": name})
            yield Case(first_pass, {**arguments, "contender": "epochless"})


def follow_ups(results, scale):
    """Cases that run minutes apart can differ by a third, so the leaders meet again."""
    for workload in workloads.NAMES:
        runs = sorted(select(results, case="passes", workload=workload), key=lambda run: -run["warm"])
        ours, peers = ([r for r in runs if CONTENDERS[r["contender"]].kind == kind] for kind in (OURS, PER_SAMPLE))
        if ours and peers:
            leaders = [*ours, *peers[:LEADERS], *select(peers, workers=2)[:LEADERS]]
            entrants = "+".join(dict.fromkeys(f"{run['contender']}:{run['workers']}" for run in leaders))
            yield Case(taking_turns, {"workload": workload, "entrants": entrants, "scale": scale})


def first_pass(workload, contender, workers, scale):
    """A new loader's first pass, with an empty cache and with none. Both include starting the workers."""
    work = workloads.make(workload, scale)

    def once(name):
        chosen = contenders.prepare(name)
        start = time.perf_counter()
        with chosen.open(work, workers) as loader:
            time_pass(loader)
            return time.perf_counter() - start

    plain, filling, speed = interleave(lambda: once("epochless-uncached"), lambda: once(contender), effort(6, scale))
    return {"uncached": len(work) / plain, "filling": len(work) / filling, "ratio": speed}


def best(results, kind, **wanted):
    """The warm rate and the title of the fastest contender of a kind."""
    entries = [(result["warm"], CONTENDERS[result["contender"]]) for result in select(results, **wanted)]
    return max(((rate, entry.title) for rate, entry in entries if entry.kind == kind), default=(None, "none ran"))


def report(results):
    out = Report()
    out.say(
        "Samples/s, shuffled, with persistent workers. A first pass includes the set-up, such as filling a cache in "
        "advance. SPDL's workers are threads, and it has one where the others have none. SPDL and Grain have no "
        "cache, so they are given the decoded samples, and a function that makes a whole batch."
    )
    for workload in dict.fromkeys(result["workload"] for result in results):
        _report_workload(out, workload, select(results, case="passes", workload=workload))
        _judge_workload(out, workload, select(results, workload=workload))

    fills = select(results, case="first_pass")
    if fills:
        out.say("### First pass\n\nOur loader with an empty cache and with none, taking turns.")
    rows = [[r["workload"], r["workers"], r["uncached"], r["filling"], r["ratio"]] for r in fills]
    out.table(["workload", "workers", "no cache", "filling the cache", "median ratio"], rows)
    for r in fills:
        out.at_least(f"{r['workload']}: first pass against uncached, {r['workers']} workers", r["ratio"], 0.9)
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


def _judge_workload(out, workload, results):
    runs = select(results, case="passes")
    turns = [{**rate, "status": "ok"} for rate in figure(results, "rates", case="taking_turns") or ()]
    if turns:
        out.say("The leaders again, taking turns in one process. The targets are judged by these figures.")
    out.table(
        ["contender", "workers", "warm"], [[CONTENDERS[r["contender"]].title, r["workers"], r["warm"]] for r in turns]
    )
    for wanted, bound, what in zip(({"workers": 2}, {}), TARGETS[workload], ("2 workers", "best of each"), strict=True):
        apart = ratio(best(runs, OURS, **wanted)[0], best(runs, PER_SAMPLE, **wanted)[0])
        ours, _ = best(turns or runs, OURS, **wanted)
        theirs, title = best(turns or runs, PER_SAMPLE, **wanted)
        note = f"; {apart:.2f}× apart" if turns and apart else ""
        out.at_least(f"{workload}: warm, {what}, against the best peer ({title}){note}", ratio(ours, theirs), bound)
    if workload == "small":
        pair = (figure(runs, "warm", contender=name, workers=2) for name in ("epochless", "array"))
        out.at_least("small: warm, 2 workers, against multiprocessing.Array", ratio(*pair), 4)
