"""Host-to-device throughput with `pin_memory=True`, beside torch's loader over a `multiprocessing.Array`."""

import math
import statistics
import time

import torch

from .. import contenders, workloads
from ..harness import Case, Skipped
from ..report import Report, select
from ..timing import effort, rounds


def cases(scale):
    for workers in (0, 2):
        for contender in ("epochless", "array"):
            yield Case(to_device, {"contender": contender, "workers": workers, "scale": scale})


def to_device(contender, workers, scale):
    if not torch.cuda.is_available():
        raise Skipped("there is no GPU")
    work = workloads.patterns(workloads.scaled(3_000, scale), (224, 224, 3), 64)
    with contenders.prepare(contender).open(work, workers, pin_memory=True) as loader:

        def copies():
            return ([field.to("cuda", non_blocking=True) for field in batch] for batch in loader)

        def one_pass():
            start = time.perf_counter()
            for _ in copies():
                pass
            torch.cuda.synchronize()
            return time.perf_counter() - start

        one_pass()
        rate = len(work) / statistics.median(one_pass() for _ in rounds(effort(3, scale)))
        # All copies are started before any is awaited, so a buffer that is reused too early shows as wrong data.
        on_device = list(copies())
        work.check([field.cpu() for field in batch] for batch in on_device)
    return {"device": torch.cuda.get_device_name(), "warm": rate, "gb_per_s": rate * math.prod(work.shapes[0]) / 1e9}


def report(results):
    out = Report()
    out.say("Warm passes over 224×224×3 uint8 in batches of 64, pinned and copied to the GPU without blocking.")
    rows = [[r["contender"], r["workers"], r["device"], r["warm"], r["gb_per_s"]] for r in select(results)]
    out.table(["contender", "workers", "device", "samples/s", "GB/s"], rows)
    return out
