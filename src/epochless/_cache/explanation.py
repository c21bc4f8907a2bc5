"""`explain()`: the stages of a cached dataset, and how much memory it will take."""

from collections.abc import Iterator
from typing import Any

from epochless._cache.options import Options
from epochless._cache.read import Read
from epochless._cache.stats import CacheStats
from epochless._cache.tiered import TieredCache
from epochless._fast import catalogue, loading
from epochless._fast import pipeline as fast
from epochless._plan import explain as stages
from epochless._plan.plan import Plan
from epochless._plan.reasons import Reason
from epochless._store.shm.segment import BY_FILE, DERIVED, IS_OFF
from epochless._system.signals import ignoring_failure
from epochless._system.sizes import format_size

_BECAUSE = {
    Reason.RANDOM: "they drew random numbers or read the clock",
    Reason.STATE: "they changed something that later loading code can read",
    Reason.FAILED: "a read failed",
    Reason.UNSTORABLE: "no copy would behave as their values do",
    Reason.CHANGED: "the dataset or its samples kept changing",
    Reason.FULL: "there was no room",
    Reason.BY_FILE: "several entries would hold the same file",
    Reason.NO_GAIN: "a hit would be no faster",
}


def explain(read: Read, stats: CacheStats, options: Options) -> str:
    plan, size = read.plan, None
    refusal = (read.tiered and read.tiered.refusal) or (None if plan.caches_all else plan.leaves[0].refusal)
    if read.tiered is not None and refusal is None and plan.first_draw is None and (plan.steps or not stats.entries):
        with ignoring_failure():
            loaded = read.first_entry()
            size, refusal = (
                loaded.data and len(loaded.data),
                loaded.refusal if loaded.refusal and loaded.refusal.is_for_all else None,
            )
    is_by_file = read.tiered is not None and read.tiered.holds_only_files
    if is_by_file or (refusal is not None and refusal.reason is Reason.BY_FILE):
        return _of_calls(read.source, stats, "its loads cannot be skipped" if refusal is None else refusal.detail)
    if refusal is not None and (not stats.entries or (read.tiered and read.tiered.refusal)):
        return f"{type(read.source).__name__}\nLevel: plain, because {refusal.detail}. Nothing is cached."
    lines = [*stages.stages(plan, read.source, read.after), _level(plan, stats)]
    return "\n".join([*lines, *_fast_steps(read), *_findings(read, stats), _size(read, size or None, stats, options)])


def of_a_stream(source: Any, tiered: TieredCache | None) -> str:
    if tiered is not None and tiered.serves_files:
        return _of_calls(source, tiered.stats(), "it is a stream")
    is_off = tiered is None or tiered.store.counter(BY_FILE) & IS_OFF
    why = "serving its files saves no time" if is_off else "it has not been seen to decode a file that can be served"
    return f"{type(source).__name__}\nLevel: plain, because {'it is closed' if tiered is None else why}."


def _of_calls(source: Any, stats: CacheStats, why: str) -> str:
    return (
        f"{type(source).__name__}\nLevel: calls, because {why}. All of its code runs on every read, and the files "
        f"that it decodes are cached, where that is exact and they fit.\nSize: {format_size(stats.bytes)} in "
        f"{stats.entries:,} entries so far, with those of other caches that share them."
    )


def _level(plan: Plan, stats: CacheStats) -> str:
    if stats.misses and not stats.entries and sum(stats.not_stored.values()) >= stats.misses:
        reason = max(stats.not_stored, key=stats.not_stored.__getitem__)
        return f"Level: plain so far, because no load could be stored: {_BECAUSE[Reason(reason)]}."
    if plan.first_draw is not None and not plan.reader.is_split and not stats.entries:
        return "Level: plain for each load that draws, because nothing costly comes before its first draw."
    seen = "were seen to be" if stats.entries else "are stored if they are seen to be"
    return f"Level: cut, because loads {seen} free of draws, lasting changes and failures up to the cache."


def _fast_steps(read: Read) -> Iterator[str]:
    if read.plan.pipelines:
        loading.has_kernels(wait=True)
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


def _findings(read: Read, stats: CacheStats) -> Iterator[str]:
    for reason, count in stats.not_stored.items():
        yield f"{count:,} loads were not stored, because {_BECAUSE[Reason(reason)]}."
    if read.tiered is not None and read.tiered.serves_files:
        yield "Files that are decoded on every read are cached too, each once."
    if read.tiered is not None and read.tiered.store.counter(DERIVED):
        yield "A Resize that runs on every read has its results cached too, as far as there is room to spare."
    if stats.checks:
        yield f"{stats.checks:,} hits were checked against a fresh load."
    if read.session is not None and read.session.threads is not None and read.session.threads.have_given_up:
        yield "Misses are loaded one at a time in spite of threads=, as a warning has said."


def _size(read: Read, first: int | None, stats: CacheStats, options: Options) -> str:
    source, (entries, held) = read.source, (0, 0) if read.tiered is None else read.tiered.store.counters()[2:]
    each = held / entries if entries else first
    limit = options.storage.budget.limit
    budget = max(0, options.storage.budget.room()) + stats.bytes if limit is None else limit
    allowed = f"{format_size(budget)} ({'all but a quarter of the memory' if limit is None else 'memory='})"
    if each is None or not hasattr(source, "__len__"):
        return f"Size: not known yet. The budget is {allowed}."
    total = each * len(source)
    basis = f"the mean of {entries:,} entries" if entries else "the first sample"
    verdict = "It fits" if total <= budget else f"About {budget / total:.0%} of it fits"
    size = f"Size: about {format_size(total)} for {len(source):,} samples, from {basis}."
    return f"{size} {verdict} in the budget of {allowed}."
