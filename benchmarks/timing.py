"""Timing passes on a noisy machine."""

import statistics
import time

import numpy as np

PAGE = 4096


def fields(batch):
    parts = batch if isinstance(batch, list | tuple) else [batch]
    has_views = isinstance(parts[0], list) and hasattr(parts[0][0], "shape")
    return [np.asarray(field) for field in ([*parts[0], *parts[1:]] if has_views else parts)]


def touch(batch):
    """Reads from every page of the batch, as a copy to a GPU would."""
    for field in fields(batch):
        flat = field.ravel(order="K")
        flat[:: PAGE // flat.itemsize].sum()
        flat[-1]


def time_pass(loader, consume=touch):
    start = time.perf_counter()
    for batch in loader:
        consume(batch)
    return time.perf_counter() - start


def rounds(seconds, least=3):
    """Counts at least `least` rounds, and on until `seconds` are up, so that fast cases get many repeats."""
    deadline = time.perf_counter() + seconds
    count = 0
    while count < least or time.perf_counter() < deadline:
        yield count
        count += 1


def interleave(first, second, seconds, least=3):
    """Compares two functions that each return a duration. They take turns, so that noise hits both alike.

    Returns the median of each, and the median over the rounds of first / second.
    """
    pairs = []
    for count in rounds(seconds, least):
        pairs.append((first(), second()) if count % 2 else (second(), first())[::-1])
    firsts, seconds_ = zip(*pairs, strict=True)
    return statistics.median(firsts), statistics.median(seconds_), statistics.median(a / b for a, b in pairs)


def effort(seconds, scale):
    """A scaled-down run also repeats less."""
    return seconds * min(1, scale)
