"""Every style in one dataset, since a spawned worker or a notebook takes seconds to start."""

import contextlib
import functools
import random

import numpy as np
import torch
from support import assert_same, with_workers

from epochless import DataLoader, cached


def listed(samples):
    return [sample.to_dict() if hasattr(sample, "to_dict") else sample for sample in samples]


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


@contextlib.contextmanager
def hidden(root):
    moved = root.rename(root.with_name("hidden"))
    try:
        yield
    finally:
        moved.rename(root)


def epochs_of(root, styles, wrap, loader, imports_anew):
    """Three epochs, the last with other transforms. A cache has its files only for the first.

    If each epoch's workers import the module anew, they get the script's first transform with or without a cache,
    and the second epoch is not worth its seconds."""
    members = [wrap(make(root, first())) for make, _, first, _ in styles.STYLES.values()]
    seed_all(0)
    loader, original = loader(torch.utils.data.ConcatDataset(members)), styles.script_transform
    epochs = [list(loader)]
    try:
        with hidden(root) if wrap is cached else contextlib.nullcontext():
            epochs += [] if imports_anew else [list(loader)]
            for member, (_, name, _, other) in zip(members, styles.STYLES.values(), strict=True):
                if name != "script_transform":
                    setattr(member, name, other())
                elif not imports_anew:
                    styles.script_transform = other()
            return [*epochs, list(loader)], members
    finally:
        styles.script_transform = original


def check(root, styles, method):
    """`styles` is the module that has them. Our spawned workers persist, which saves two starts."""
    workers = 1 if method == "spawn" else 2

    def run(wrap, cls, method, persistent, imports_anew=False):
        options = {"batch_size": 8, "shuffle": True, "collate_fn": listed, **with_workers(workers, method, persistent)}
        return epochs_of(root, styles, wrap, functools.partial(cls, **options), imports_anew)

    for cls in DataLoader, torch.utils.data.DataLoader:
        persistent, anew = method == "spawn" and cls is DataLoader, method == "spawn" and cls is not DataLoader
        expected, _ = run(lambda plain: plain, torch.utils.data.DataLoader, "fork", persistent, anew)
        if persistent:  # torch's would not see the new transforms
            expected[-1] = run(lambda plain: plain, DataLoader, "fork", persistent)[0][-1]
        epochs, caches = run(cached, cls, method, persistent, anew)
        assert_same(epochs, expected)
        counts = {(cache.stats().misses, cache.stats().hits) for cache in caches}
        assert counts == {(styles.COUNT, (len(epochs) - 1) * styles.COUNT)}
