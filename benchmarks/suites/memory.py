"""What the cache costs in memory, as the kernel counts it."""

import contextlib
import multiprocessing
import random
import time

import numpy as np
import torch
import xxhash

from .. import contenders, probes, workloads
from ..harness import Case
from ..probes import MIB
from ..report import Report, figure, ratio, select
from ..timing import effort, interleave, time_pass

# Payload bytes, and enough entries for a store's fixed cost not to count.
ENTRIES = {64: 100_000, 32 * 32 * 3: 50_000, 224 * 224 * 3: 2_000}
# Python's allocator takes memory in arenas of 1 MiB, so a worker that keeps nothing may still move by this much.
ALLOCATOR_SLACK_MIB = 2


class Computed(torch.utils.data.Dataset):
    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        workloads.loaded[0] = 1
        return self.function(index)


def cases(scale):
    for through in ("cached", "memoize", "SharedDict"):
        for payload in ENTRIES:
            yield Case(entry_cost, {"through": through, "payload": payload, "scale": scale})
    for contender in ("epochless", "epochless-uncached"):
        yield Case(summed_pss, {"contender": contender, "workers": 8, "scale": scale})
    for container in ("SharedList", "list"):
        yield Case(worker_growth, {"container": container, "scale": scale})
    for function in (read_cost, closing, huge_value):
        yield Case(function, {"scale": scale})


def entry_cost(through, payload, scale):
    from epochless import SharedDict, cached, memoize

    def load(index):
        return torch.full((payload,), index % 251, dtype=torch.uint8)

    count = workloads.scaled(ENTRIES[payload], scale)
    pss, shmem = probes.summed_pss(), probes.machine_shmem()
    if through == "SharedDict":
        read = SharedDict((index, load(index)) for index in range(count)).__getitem__
    else:
        read = cached(Computed(count, load)).__getitem__ if through == "cached" else memoize(load)
    for index in range(count):
        read(index)
    memfd = probes.memfd_bytes()
    if memfd < count * payload:
        raise AssertionError(f"the memfd files hold {memfd} bytes, less than the payload")
    pss, shmem = probes.summed_pss() - pss, probes.machine_shmem() - shmem
    return {"entries": count, "memfd": memfd / count, "pss": pss / count, "shmem": shmem / count}


def summed_pss(contender, workers, scale):
    work, chosen = workloads.patterns(workloads.scaled(200_000, scale)), contenders.prepare(contender)
    before = probes.summed_pss()
    with chosen.open(work, workers) as loader:
        for _ in range(3):
            time_pass(loader)
        return {"pss": probes.summed_pss() - before, "payload": len(work) * work.source.load(0).nbytes}


def worker_growth(container, scale):
    from epochless import SharedList

    count = workloads.scaled(1_000_000, scale)
    items = [{"id": i, "path": f"images/{i:09d}.jpg", "box": [i, i + 1, i + 2, i + 3]} for i in range(count)]
    if container == "SharedList":
        items = SharedList(items)
    growth = multiprocessing.Value("q")

    def read_all():
        # The first reads copy the pages of the code that they run.
        for index in range(count // 1000 + 1):
            items[index]
        before = probes.private_bytes()
        for index in range(count):
            item = items[index]
            if item["id"] != index or item["box"][0] != index or not item["path"]:
                raise AssertionError(f"item {index} is wrong")
        growth.value = probes.private_bytes() - before

    worker = multiprocessing.Process(target=read_all)
    worker.start()
    worker.join()
    if worker.exitcode:
        raise AssertionError(f"the worker ended with code {worker.exitcode}")
    return {"items": count, "growth_mib": growth.value / MIB}


def read_cost(scale):
    from epochless import DataLoader, cached

    def filled(count):
        dataset = cached(Computed(count, int))
        with DataLoader(dataset, batch_size=8192, num_workers=2, collate_fn=len) as loader:
            sum(loader)
        return dataset

    def one_read(dataset):
        indices = random.choices(range(len(dataset)), k=5_000)
        start = time.perf_counter()
        values = [dataset[index] for index in indices]
        seconds = time.perf_counter() - start
        if values != indices or workloads.loaded[0]:
            raise AssertionError("a read was wrong or missed the cache")
        return seconds / len(indices)

    few, many = (filled(workloads.scaled(count, scale)) for count in (100_000, 10_000_000))
    workloads.loaded[0] = 0
    among_many, among_few, factor = interleave(lambda: one_read(many), lambda: one_read(few), effort(2, scale))
    return {"few": len(few), "many": len(many), "few_us": 1e6 * among_few, "many_us": 1e6 * among_many, "ratio": factor}


def closing(scale):
    """Closes a cache while forked workers, which inherited its files, are still alive."""
    from epochless import cached

    source = workloads.Patterns(workloads.scaled(3_000, scale), (224, 224, 3))
    dataset = cached(source)
    loader = torch.utils.data.DataLoader(dataset, 64, num_workers=2, persistent_workers=True, collate_fn=len)
    sum(loader)
    memfd, shmem = probes.memfd_bytes(), probes.machine_shmem()
    dataset.close()
    return {"before": memfd, "after": probes.memfd_bytes(), "shmem_freed": shmem - probes.machine_shmem()}


def huge_value(scale):
    from epochless import cached

    size = round(3 * 2**30 * scale)
    source = Computed(1, lambda index: np.arange(size // 8, dtype=np.int64))
    expected = xxhash.xxh3_64_digest(source[0])
    with contextlib.closing(cached(source, memory=2 * size + 64 * MIB)) as dataset:
        dataset[0]
        workloads.loaded[0] = 0
        start = time.perf_counter()
        hit = dataset[0]
        seconds = time.perf_counter() - start
        intact = not workloads.loaded[0] and xxhash.xxh3_64_digest(hit) == expected
    return {"gb": size / 1e9, "seconds": seconds, "intact_gb": size / 1e9 if intact else 0.0}


def report(results):
    out = Report()
    entries = select(results, case="entry_cost")
    if entries:
        out.say("Bytes per entry, in the memfd files, in the process's PSS and in the machine's Shmem.")
    columns = ["through", "payload", "entries", "memfd", "pss", "shmem"]
    out.table(columns, [[result[column] for column in columns] for result in entries])
    for r in entries:
        what = f"{r['through']}: cost of an entry over its {r['payload']:,} bytes"
        out.at_most(what, r["memfd"] - r["payload"], 0.05 * r["payload"] + 128, " B")

    without = figure(results, "pss", case="summed_pss", contender="epochless-uncached")
    for r in select(results, case="summed_pss", contender="epochless") if without is not None else []:
        out.say(
            f"With {r['workers']} workers the summed PSS grows by {r['pss'] / MIB:,.0f} MiB with a cache of "
            f"{r['payload'] / MIB:,.0f} MiB of samples, and by {without / MIB:,.0f} MiB without one."
        )
        out.at_most("summed PSS that the cache adds, against its samples", (r["pss"] - without) / r["payload"], 1.1)

    for r in select(results, case="worker_growth"):
        out.say(f"Reading a {r['container']} of {r['items']:,} dicts grows a worker by {r['growth_mib']:,.1f} MiB.")
        if r["container"] == "SharedList":
            out.at_most("growth of a worker that reads a SharedList", r["growth_mib"], ALLOCATOR_SLACK_MIB, " MiB")

    for r in select(results, case="read_cost"):
        out.say(
            f"A read takes {r['few_us']:.1f} µs among {r['few']:,} entries, {r['many_us']:.1f} among {r['many']:,}."
        )
        out.at_most(f"a read among {r['many']:,} entries against one among {r['few']:,}", r["ratio"], 3)

    for r in select(results, case="closing"):
        out.say(
            f"`close()` with living workers takes the memfd files from {r['before'] / MIB:,.1f} to "
            f"{r['after'] / MIB:,.1f} MiB. The machine's Shmem falls by {r['shmem_freed'] / MIB:,.1f} MiB."
        )
        # A mapping can outlive every descriptor, so both counts must agree.
        freed = min(r["before"] - r["after"], r["shmem_freed"])
        out.at_least("memory that `close()` gives back", ratio(100 * freed, r["before"]), 95, "%")

    for r in select(results, case="huge_value"):
        out.say(f"A hit on a value of {r['gb']:.2f} GB takes {r['seconds']:.2f} s.")
        out.at_least("a huge value comes back intact from the cache", r["intact_gb"], 3 * r["scale"], " GB")
    return out
