"""The two lines on unchanged torchvision pipelines, beside torch, DALI on the CPU and FFCV."""

import statistics
import time

import torch
from torch.utils._pytree import tree_leaves

from .. import probes, recipe_loaders, recipes
from ..harness import Case
from ..report import Report, figure, ratio, select
from ..timing import effort, rounds, time_pass, touch

TITLES = {"torch": "torch", "epochless": "epochless", "dali": "DALI, CPU", "ffcv": "FFCV, raw"}
PEERS = {"train": ("dali", "ffcv"), "val": ("dali", "ffcv"), "cifar": ("ffcv",)}
# Warm, as a multiple of each rival. A cache alone gives `train` 1.6.
TARGETS = {
    "train": {"torch": 6, "ffcv": 1.3},
    "val": {"torch": 15},
    "cifar": {"torch": 20, "ffcv": 1.3},
    "train-v2": {"torch": 3.5},
    "own-class": {"torch": 5},
    **{name: {"torch": 6} for name in ("randaugment", "trivial", "two-views")},
    **{name: {"torch": 4} for name in ("masks", "albumentations")},
    "jitter": {"torch": 7},
    "timm": {"torch": 4.5},
    "simclr": {},
}
GROWN = ("train", "cifar")
WARM_SECONDS = 3


def cases(scale):
    for workload in recipes.NAMES:
        ours = {"workload": workload, "contender": "epochless"}
        yield Case(compile_kernels, ours)
        for contender in ("torch", "epochless", *PEERS.get(workload, ())):
            yield Case(epochs, {"workload": workload, "contender": contender, "times": 1, "scale": scale})
        if workload in GROWN:
            yield Case(epochs, {**ours, "times": 10, "scale": scale})


def compile_kernels(workload, contender):
    """Leaves our kernels on disk, as any earlier run on a user's machine would."""
    with recipe_loaders.prepare(contender)(recipes.make(workload, scale=0)) as loader:
        loader.dataset.explain()  # which waits for them
        time_pass(loader)
    return {}


def epochs(workload, contender, times, scale):
    make_loader, recipe, labels = recipe_loaders.prepare(contender), recipes.make(workload, scale, times), []
    start = time.perf_counter()
    loader = make_loader(recipe)
    for batch in loader:
        touch(batch)
        labels += batch[1].flatten().tolist()
    first = time.perf_counter() - start
    warm = [time_pass(loader) for _ in rounds(effort(WARM_SECONDS, scale))]
    figures = {"samples": len(recipe), "first": len(recipe) / first, "warm": len(recipe) / statistics.median(warm)}
    recipe.check_labels(labels)
    if contender == "epochless":
        loader.close()  # frees the batch buffers, which leaves the cache
        figures |= {"cache_bytes": probes.memfd_bytes(), "pixel_bytes": recipe.pixel_bytes}
        check_exact(recipe, loader)
    else:
        recipe.check_images(next(iter(loader))[0])
    return {**figures, "warm_seconds": warm}


def check_exact(recipe, ours):
    """Both loaders are new, since persistent workers draw their seeds only in the first epoch."""

    def first_batch(loader_class, dataset):
        torch.manual_seed(0)
        return tree_leaves(next(iter(loader_class(dataset, **recipe_loaders.options(recipe)))))

    plain = first_batch(torch.utils.data.DataLoader, recipe.dataset)
    if not all(map(torch.equal, first_batch(type(ours), ours.dataset), plain)):
        raise AssertionError("a warm batch differs from torch's under the same seed")


def report(results):
    names = dict.fromkeys(result["workload"] for result in results)
    runs = select(results, case="epochs", times=1)

    def rates(which):
        return [[name, *(figure(runs, which, workload=name, contender=who) for who in TITLES)] for name in names]

    out = Report()
    out.say(
        f"Samples/s, shuffled, with {recipe_loaders.WORKERS} persistent workers or threads, as normalised float32 "
        "batches. Each case runs in a fresh process.\n\n### Warm\n\nThe median of three epochs or more."
    )
    out.table(["recipe", *TITLES.values()], rates("warm"))
    out.say(
        "### First epoch\n\nWith the set-up: making the cache and the loader, and for FFCV writing its file and "
        "compiling. Our kernels are already on disk."
    )
    out.table(["recipe", *TITLES.values()], rates("first"))
    out.say("### Our cache\n\nSizes are in MiB, the cache's as the kernel counts it.")
    rows = [
        [r["workload"], r["samples"], r["pixel_bytes"] / probes.MIB, r["cache_bytes"] / probes.MIB, 1e6 / r["warm"]]
        for r in select(results, case="epochs", contender="epochless")
    ]
    out.table(["recipe", "samples", "uint8 pixels", "cache", "warm, µs a sample"], rows)
    for name in names:
        _judge(out, name, select(results, case="epochs", workload=name))
    return out


def _judge(out, name, runs):
    def of(which, contender="epochless", times=1):
        return figure(runs, which, contender=contender, times=times)

    for rival, bound in TARGETS[name].items():
        out.at_least(f"{name}: warm, against {TITLES[rival]}", ratio(of("warm"), of("warm", rival)), bound)
    out.at_least(f"{name}: first epoch, against torch", ratio(of("first"), of("first", "torch")), 0.9)
    out.at_most(f"{name}: the cache against its uint8 pixels", ratio(of("cache_bytes"), of("pixel_bytes")), 1.1)
    if name in GROWN:
        # The bound allows for the processor's caches.
        out.at_most(f"{name}: time a sample at 10 times the samples", ratio(of("warm"), of("warm", times=10)), 1.25)
