"""The wait for the first batch of a pass. Loading and training are sleeps, so that few cores do not hide it."""

import contextlib
import itertools
import statistics
import time

import torch

from ..harness import Case
from ..report import Report, figure, ratio, select

BATCH, BATCHES = 8, 8
# Two workers make a batch every 20 ms, so loading keeps up with training.
LOAD_SECONDS, STEP_SECONDS = 0.005, 0.03


class Sleepy(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        time.sleep(LOAD_SECONDS)
        return index


def cases(scale):
    for contender in ("epochless", "torch"):
        yield Case(waits, {"contender": contender, "workers": 2, "scale": scale})


def waits(contender, workers, scale):
    count = max(3, round(16 * scale))
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": workers, "persistent_workers": True}
    seconds, seen = [], []
    with contextlib.ExitStack() as stack:
        if contender == "epochless":
            from epochless import DataLoader

            batches = stack.enter_context(DataLoader(Sleepy(), **options)).steps(count * BATCHES)
        else:
            batches = itertools.chain.from_iterable([torch.utils.data.DataLoader(Sleepy(), **options)] * count)
        asked = time.perf_counter()
        for batch in batches:
            seconds.append(time.perf_counter() - asked)
            seen += batch.tolist()
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
    if sorted(seen) != sorted(list(range(BATCH * BATCHES)) * count):
        raise AssertionError("the passes do not hold each sample once")
    at_boundary = seconds[BATCHES::BATCHES]
    return {
        "boundary_ms": 1000 * statistics.median(at_boundary),
        "worst_ms": 1000 * max(at_boundary),
        "within_ms": 1000 * statistics.median(wait for step, wait in enumerate(seconds) if step % BATCHES),
    }


def report(results):
    out = Report()
    out.say(
        f"Milliseconds waited for a batch. A batch takes {1000 * LOAD_SECONDS * BATCH:g} ms to load and "
        f"{1000 * STEP_SECONDS:g} ms to train on. Ours runs `steps()`; torch's has persistent workers."
    )
    rows = [[r["contender"], r["boundary_ms"], r["worst_ms"], r["within_ms"]] for r in select(results)]
    out.table(["loader", "at a boundary, median", "at a boundary, worst", "within a pass, median"], rows)
    pair = (figure(results, "boundary_ms", contender=name) for name in ("epochless", "torch"))
    out.at_most("wait at a pass boundary against torch's", ratio(*pair), 0.1)
    return out
