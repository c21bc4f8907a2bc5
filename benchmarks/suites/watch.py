"""What looking for edits costs a pass, measured against the same loader that is told not to look."""

import contextlib
import functools
import itertools
import timeit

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
    for workload in ("hit", "seeded batch"):
        yield Case(many_objects, {"workload": workload, "scale": scale})


class Frame:
    def __init__(self, label):
        self.label = label


class Videos:
    """Many small objects, none of which a read of one sample should have to look at."""

    def __init__(self, objects):
        self.videos = [[Frame(label) for label in range(100)] for _ in range(max(1, objects // 100))]

    def __len__(self):
        return len(self.videos)

    def __getitem__(self, index):
        return self.videos[index][0].label


class Zeros:
    """One pass without end, so that no scan is timed."""

    def __iter__(self):
        return itertools.repeat(0)


def many_objects(workload, scale):
    """The same read of a dataset with 100,000 objects and of one with 100, in turns."""
    from epochless import DataLoader, cached

    def reader(objects):
        if workload == "hit":
            read = functools.partial(cached(Videos(objects)).__getitem__, 0)
        else:
            read = DataLoader(Videos(objects), sampler=Zeros(), seed=0).steps().__next__
        read()
        return lambda: timeit.timeit(read, number=100) / 100

    count = workloads.scaled(100_000, scale)
    many, few, ratio = interleave(reader(count), reader(100), effort(2, scale), 5)
    return {"objects": count, "many": many, "few": few, "ratio": ratio}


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
    out, runs = Report(), select(results, case="looking")
    out.say("Seconds for a pass of one batch over a list of (path, label) pairs, with persistent workers.")
    columns = ["workload", "pairs", "first", "watched", "unwatched", "edited"]
    header = ["dataset", "pairs", "first pass", "watched", "with `unwatched=`", "after one edit"]
    out.table(header, [[result[column] for column in columns] for result in runs])
    for r in runs:
        out.at_most(f"looking for edits, per pass, {r['workload']} dataset", r["watched"] - r["unwatched"], 0.25, " s")
    runs = select(results, case="many_objects")
    out.say("Microseconds for one read, by the number of objects that the dataset holds.")
    out.table(
        ["read", "objects", "with those", "with 100"],
        [[r["workload"], r["objects"], r["many"] * 1e6, r["few"] * 1e6] for r in runs],
    )
    for r in runs:
        out.at_most(f"a {r['workload']} with {r['objects']:,} objects against 100", r["ratio"], 2, "×")
    return out
