"""The cache of decoded files, a budget of a fifth of the pixels, and the disk tier with a cold page cache."""

import os
import random
import statistics
import time
import warnings

import torch

from .. import drawing, probes, recipes
from ..harness import Case, scratch_folder
from ..recipe_loaders import WORKERS
from ..report import Report, figure, ratio, select
from ..timing import effort, interleave, time_pass

NAMES = ("mosaic", "sound", "volumes", "stream", "small-budget")
TARGETS = {"mosaic": 6, "small-budget": 2.8}
SECONDS = 12


def cases(scale):
    for workload in NAMES:
        yield Case(beside_torch, {"workload": workload, "scale": scale})
    yield Case(cold_disk, {"workload": "cold-disk", "scale": scale})


def beside_torch(workload, scale):
    from epochless import DataLoader, cached

    warnings.filterwarnings("ignore", "The cache of .* is full")
    dataset, decoded = drawing.make(workload, scale)
    options = {"batch_size": 32, "shuffle": workload != "stream", "num_workers": WORKERS, "persistent_workers": True}
    cache = cached(dataset, memory=decoded // 5 if workload == "small-budget" else None)
    plain, ours = torch.utils.data.DataLoader(dataset, **options), DataLoader(cache, **options)
    samples = sum(len(batch[0]) for batch in plain)
    first = time_pass(plain) / time_pass(ours)
    time_pass(ours)
    theirs, warm, gain = interleave(lambda: time_pass(plain), lambda: time_pass(ours), effort(SECONDS, scale))
    ours.close()  # frees the batch buffers, which leaves the cache
    memory = {"cache_bytes": probes.memfd_bytes(), "decoded_bytes": decoded}
    del options["persistent_workers"]
    batches = [
        next(iter(torch.manual_seed(0) and cls(source, **options)))
        for cls, source in ((torch.utils.data.DataLoader, dataset), (DataLoader, cache))
    ]
    if not all(map(torch.equal, *batches)):
        raise AssertionError("a warm batch differs from torch's under the same seed")
    return {"torch": samples / theirs, "warm": samples / warm, "gain": gain, "first": first, **memory}


def cold_disk(workload, scale):
    """The bare reader takes the same file in pieces of an entry's size, shuffled, from as many threads as workers."""
    from concurrent.futures import ThreadPoolExecutor

    from epochless import DataLoader, cached

    dataset, folder = recipes.make("train", scale).dataset, scratch_folder()
    dataset.transform = torch.nn.Identity()
    loader = DataLoader(
        cached(dataset, memory=0, directory=folder),
        32,
        True,
        num_workers=WORKERS,
        persistent_workers=True,
        collate_fn=len,
    )
    time_pass(loader), time_pass(loader)
    descriptor = os.open(max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize), os.O_RDONLY)
    size = os.fstat(descriptor).st_size
    piece = size // len(dataset)

    def cold(read):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        read()
        return time.perf_counter() - start

    def bare():
        with ThreadPoolExecutor(WORKERS) as pool:
            order = random.sample(range(len(dataset)), len(dataset))
            sum(pool.map(lambda index: len(os.pread(descriptor, piece, index * piece)), order))

    theirs, ours, share = interleave(lambda: cold(bare), lambda: cold(lambda: list(loader)), effort(SECONDS, scale))
    cached_pass = statistics.median(time_pass(loader) for _ in range(3))
    return {"bare": size / theirs, "ours": size / ours, "share": share, "page_cache": size / cached_pass}


def report(results):
    out, runs = Report(), select(results, case="beside_torch")
    out.say(f"Warm samples/s with {WORKERS} persistent workers. The two loaders take turns. Sizes are in MiB.")
    rows = [
        [
            *map(r.get, ("workload", "torch", "warm", "gain", "first")),
            r["decoded_bytes"] / probes.MIB,
            r["cache_bytes"] / probes.MIB,
        ]
        for r in runs
    ]
    out.table(["workload", "torch", "epochless", "gain", "gain, first epoch", "decoded data", "cache"], rows)
    rows = [
        [r[name] / probes.MIB for name in ("bare", "ours", "page_cache")] for r in select(results, case="cold_disk")
    ]
    out.table(["cold disk, MiB/s: bare reader", "epochless", "epochless from the page cache"], rows)
    for name in dict.fromkeys(result["workload"] for result in results):
        if name == "cold-disk":
            out.at_least("cold disk, against a bare reader", figure(results, "share", workload=name), 0.7)
            continue
        out.at_least(f"{name}: warm, against torch", figure(runs, "gain", workload=name), TARGETS.get(name, 1))
        held = ratio(*(figure(runs, each, workload=name) for each in ("cache_bytes", "decoded_bytes")))
        out.at_most(f"{name}: the cache against the decoded data", held, 0.21 if name == "small-budget" else 1.2)
    return out
