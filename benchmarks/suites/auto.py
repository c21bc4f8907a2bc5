"""`num_workers="auto"` beside every fixed number, on a cheap, a costly and a sleeping dataset."""

import statistics
import time

import numpy as np
import torch

from ..harness import Case
from ..report import Report, ratio, select
from ..timing import time_pass

BATCH, EPOCHS = 16, 6
# The samples of an epoch, and the fixed numbers of workers that are tried.
WORKLOADS = {"cheap": (40_000, (0, 1, 2, 4)), "costly": (800, (0, 1, 2, 4)), "sleeping": (3_200, (2, 8, 16, 32, 64))}


class Samples(torch.utils.data.Dataset):
    def __init__(self, kind, length):
        self.kind, self.length = kind, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.kind == "sleeping":
            time.sleep(0.005)
        elif self.kind == "costly":
            sum(number * number for number in range(40_000))
        return np.full(16, index, np.float32), index


def cases(scale):
    for workload, (_, counts) in WORKLOADS.items():
        for workers in ("auto", *counts):
            yield Case(epochs, {"workload": workload, "workers": workers, "scale": scale})


def epochs(workload, workers, scale):
    """Workers start anew for each epoch, as they do by default."""
    from epochless import DataLoader

    dataset = Samples(workload, max(4 * BATCH, round(WORKLOADS[workload][0] * scale)))
    with DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=workers) as loader:
        seconds = [time_pass(loader) for _ in range(EPOCHS)]
        ended_with = loader.stats().workers
    rate = len(dataset) / statistics.median(seconds[1:])
    return {"first": len(dataset) / seconds[0], "later": rate, "ended_with": ended_with}


def report(results):
    out = Report()
    out.say(f"Samples/s in the first epoch, and the median of the next {EPOCHS - 1}.")
    columns = ["workload", "workers", "ended_with", "first", "later"]
    out.table([name.replace("_", " ") for name in columns], [[r[name] for name in columns] for r in select(results)])
    for workload in WORKLOADS:
        rates = {result["workers"]: result["later"] for result in select(results, workload=workload)}
        automatic = rates.pop("auto", None)
        out.at_least(
            f"{workload}: auto against the best fixed number", ratio(automatic, max(rates.values(), default=0)), 0.85
        )
    return out
