"""`explain()`: the stages of a cached dataset, and how much memory it will take."""

import contextlib
from collections.abc import Iterator
from typing import Any

from epochless import _codec as codec
from epochless._cache import guard
from epochless._cache.options import Options
from epochless._cache.read import Read
from epochless._cache.stats import CacheStats
from epochless._fast import catalogue, loading
from epochless._fast import pipeline as fast
from epochless._plan import explain as stages
from epochless._system import rng
from epochless._system.signals import ignoring_failure
from epochless._system.sizes import format_size


def explain(read: Read, stats: CacheStats, options: Options) -> str:
    size, loading = None, read.owner.source.loading() if read.owner else contextlib.nullcontext()
    with ignoring_failure(), rng.preserved(rng.GLOBAL), loading:
        size = len(codec.encode(read.plan.reader.load(read.source, 0)))
    lines = stages.stages(read.plan, read.source, read.after)
    return "\n".join([*lines, *_fast_steps(read), *_findings(read), _size(read.source, size, stats, options)])


def _fast_steps(read: Read) -> Iterator[str]:
    cached = {id(step) for each in read.plan.steps for step in each.steps[: each.latest_count]}
    steps = [found for each in read.plan.pipelines for found in fast.prepare(each) if id(found[0]) not in cached]
    known = [(type(step).__name__, is_fast) for step, is_fast in steps if catalogue.name_of_form(type(step))]
    done, left = (
        ", ".join(dict.fromkeys(name for name, is_fast in known if is_fast is wanted)) for wanted in (True, False)
    )
    if done:
        yield f"Fast forms, with the same result, where they get one 8-bit image: {done}."
    if left and not loading.has_kernels():
        yield f"With Numba, {left} would run several times as fast, with the same result: pip install numba"
    elif left:
        yield f"Run as they are, since no fast form matches their settings, hooks or code: {left}."


def _findings(read: Read) -> Iterator[str]:
    draws, failed = (read.tiered is not None and read.tiered.segment.has_flag(flag) for flag in guard.FLAGS)
    if draws:
        yield "Some loads have drawn random numbers in the part that is loaded once. Those samples are not cached."
    if read.guard is not None and read.guard.threads is not None and read.guard.threads.have_given_up:
        yield "Misses are loaded one at a time in spite of threads=, as a warning has said."
    if failed:
        yield "The split has failed its check, so nothing is cached."


def _size(source: Any, first: int | None, stats: CacheStats, options: Options) -> str:
    each = stats.bytes / stats.entries if stats.entries else first
    limit = options.storage.budget.limit
    budget = max(0, options.storage.budget.room()) + stats.bytes if limit is None else limit
    allowed = f"{format_size(budget)} ({'all but a quarter of the memory' if limit is None else 'memory='})"
    if each is None or not hasattr(source, "__len__"):
        return f"Size: not known yet. The budget is {allowed}."
    total = each * len(source)
    basis = f"the mean of {stats.entries:,} entries" if stats.entries else "the first sample"
    verdict = "It fits" if total <= budget else f"About {budget / total:.0%} of it fits"
    size = f"Size: about {format_size(total)} for {len(source):,} samples, from {basis}."
    return f"{size} {verdict} in the budget of {allowed}."
