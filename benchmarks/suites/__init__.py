"""One module per suite: `cases(scale)` lists what to run, and `report(results)` judges it.

A suite may also have `follow_ups(results, scale)`, for cases that depend on how the others came out.
"""

import importlib

NAMES = (
    "recipes",
    "files",
    "folds",
    "peers",
    "latency",
    "auto",
    "stats",
    "checks",
    "uncached",
    "boundary",
    "scaling",
    "gpu",
    "memory",
    "watch",
    "disk",
)


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
