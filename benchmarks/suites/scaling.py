"""Time per sample and memory with ten times the samples, and with 16 workers."""

import statistics
import time

from .. import contenders, probes, workloads
from ..harness import Case
from ..report import Report, figure, ratio, select
from ..timing import effort, rounds, time_pass

BASE, MORE_SAMPLES, MORE_WORKERS = ({"times": t, "workers": w} for t, w in ((1, 2), (10, 2), (1, 16)))


def cases(scale):
    for contender in ("epochless", "array"):
        for size in (BASE, MORE_SAMPLES, MORE_WORKERS):
            yield Case(growth, {"contender": contender, **size, "scale": scale})


def growth(contender, times, workers, scale):
    work, chosen = workloads.patterns(times * workloads.scaled(20_000, scale)), contenders.prepare(contender)
    before, start = probes.summed_pss(), time.perf_counter()
    with chosen.open(work, workers) as loader:
        time_pass(loader)
        first = time.perf_counter() - start
        warm = statistics.median(time_pass(loader) for _ in rounds(effort(1.5, scale)))
        pss, memfd = probes.summed_pss() - before, probes.memfd_bytes()
        work.check(loader)
    return {
        "samples": len(work),
        "first_us": 1e6 * first / len(work),
        "warm_us": 1e6 * warm / len(work),
        "payload_mib": len(work) * work.source.load(0).nbytes / probes.MIB,
        "pss_mib": pss / probes.MIB,
        "memfd_mib": memfd / probes.MIB,
    }


def report(results):
    def added(name, size, contender="epochless"):
        small, large = (figure(results, name, contender=contender, **which) for which in (BASE, size))
        return None if small is None or large is None else large - small

    def factor(name, size):
        return ratio(*(figure(results, name, contender="epochless", **which) for which in (size, BASE)))

    out = Report()
    out.say(
        "32×32×3 uint8 and a label, beside torch's loader over a `multiprocessing.Array`. Memory is in MiB: the growth "
        "of the PSS summed over all processes, and our memfd files, which hold the cache and the batch buffers. The "
        "bounds on time allow for the processor's caches and for more workers than cores."
    )
    columns = ["contender", "samples", "workers", "first_us", "warm_us", "payload_mib", "pss_mib", "memfd_mib"]
    header = ["contender", "samples", "workers", "first, µs a sample", "warm, µs a sample", "payload", "PSS", "memfd"]
    out.table(header, [[result[column] for column in columns] for result in select(results)])
    out.at_most("10 times the samples: time per sample, first pass", factor("first_us", MORE_SAMPLES), 1.5)
    out.at_most("10 times the samples: time per sample, warm", factor("warm_us", MORE_SAMPLES), 1.5)
    per_payload = ratio(added("pss_mib", MORE_SAMPLES), added("payload_mib", MORE_SAMPLES))
    out.at_most("10 times the samples: added PSS against added payload", per_payload, 1.1)
    out.at_most("16 workers: time per sample, warm, against 2 workers", factor("warm_us", MORE_WORKERS), 2)
    per_worker = ratio(added("pss_mib", MORE_WORKERS), added("pss_mib", MORE_WORKERS, "array"))
    out.at_most("16 workers: added PSS against what torch's workers add", per_worker, 1.25)
    return out
