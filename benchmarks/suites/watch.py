"""What looking for edits costs a pass, measured against the same loader that is told not to look."""

import contextlib

import torch

from .. import workloads
from ..harness import Case
from ..report import Report, select
from ..timing import effort, interleave, time_pass

# A pass of one batch, so that looking is nearly all of it.
BATCH = 32


class Listing(torch.utils.data.Dataset):
    """As many (path, label) pairs as ImageNet has. The files do not exist; a sample is its label."""

    def __init__(self, count):
        self.samples = [(f"imagenet/train/n{i % 1000:08d}/n{i % 1000:08d}_{i}.JPEG", i % 1000) for i in range(count)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index][1]


def cases(scale):
    for workload in ("plain", "cached"):
        yield Case(looking, {"workload": workload, "workers": 2, "scale": scale})


def looking(workload, workers, scale):
    from epochless import DataLoader, cached

    count = workloads.scaled(1_280_000, scale)
    watched, unwatched = Listing(count), Listing(count)
    options = {"batch_size": BATCH, "sampler": range(BATCH), "num_workers": workers, "persistent_workers": True}
    with contextlib.ExitStack() as stack:
        if workload == "cached":
            watched = stack.enter_context(contextlib.closing(cached(watched)))
            unwatched = stack.enter_context(contextlib.closing(cached(unwatched, ignore=["samples"])))
        looks = stack.enter_context(DataLoader(watched, **options))
        blind = stack.enter_context(DataLoader(unwatched, **options, unwatched=["samples"]))
        first = time_pass(looks)
        time_pass(blind)
        with_look, without, _ = interleave(lambda: time_pass(looks), lambda: time_pass(blind), effort(2, scale), 5)

        watched.samples[0] = ("edited.JPEG", -1)
        labels = []
        edited = time_pass(looks, labels.extend)
        if labels[0] != -1:
            raise AssertionError("the workers missed an edit, so the loader did not look")
    return {"pairs": count, "first": first, "watched": with_look, "unwatched": without, "edited": edited}


def report(results):
    out, runs = Report(), select(results)
    out.say("Seconds for a pass of one batch over a list of (path, label) pairs, with persistent workers.")
    columns = ["workload", "pairs", "first", "watched", "unwatched", "edited"]
    header = ["dataset", "pairs", "first pass", "watched", "with `unwatched=`", "after one edit"]
    out.table(header, [[result[column] for column in columns] for result in runs])
    for r in runs:
        out.at_most(f"looking for edits, per pass, {r['workload']} dataset", r["watched"] - r["unwatched"], 0.25, " s")
    return out
