"""One module per suite, with two functions: `cases(scale)` lists what to run, `report(results)` judges it."""

import importlib

NAMES = ("peers", "uncached", "boundary", "scaling", "gpu", "memory", "watch", "disk")


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
