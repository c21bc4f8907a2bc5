"""`check`, and what it returns."""

import dataclasses
import html
import importlib.util
import sys
from typing import Any

from epochless import _codec as codec
from epochless._api.wrapper import Wrapper
from epochless._check import trials
from epochless._check.trials import Trial
from epochless._loader.arguments import as_int
from epochless._loader.config import length_of
from epochless._store.shm.budget import Budget
from epochless._system.sizes import format_size
from epochless._verify import equality

_MOST_STEPS, _LEAST_SHARE, _STANDS_OUT, _WORTH_IT = 6, 0.03, 0.3, 1.2


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`equal` is None for a dataset that does not repeat itself even without a cache."""

    equal: bool | None
    speedup: float
    rows: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        width = max(len(title) for title, _ in self.rows)
        return "\n".join(f"{title:<{width}}  {text}" for title, text in self.rows)

    def __repr__(self) -> str:
        return f"Report(equal={self.equal}, speedup={self.speedup:.1f})"

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", html.escape(title)) + cell("td", html.escape(text)) for title, text in self.rows)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def check(dataset: Any, samples: int = 64) -> Report:
    """Read some samples plainly and through `cached`, and print whether they are equal, the gain, and what to do next.

    It takes a few seconds, and fewer samples if they are slow. The dataset and the random generators stay as they were,
    but for what loading writes to files or shared memory. In a notebook the result shows as a table instead.
    """
    if (most := as_int(samples, "samples")) < 1:
        raise ValueError("check() needs samples=1 or more.")
    options, budget = {}, Budget(None)
    if issubclass(type(dataset), Wrapper):  # the trial gets a cache of its own, in memory
        given, dataset = dataset._epochless_.options, dataset.__wrapped__
        budget, ignore = given.storage.budget, [".".join(name) for name in given.ignore.names]
        options = {"encoded": given.encoded, "ignore": ignore}
    if isinstance(dataset, type) or not any(hasattr(type(dataset), name) for name in ("__getitem__", "__iter__")):
        raise TypeError(f"check() takes a dataset object, not {dataset!r}.")
    if isinstance(dataset, str | bytes):
        raise TypeError(f"check() takes a dataset object, not a path. Pass ImageFolder({dataset!r}) or the like.")
    if length_of(dataset) == 0:
        raise ValueError("check() needs a sample, and the dataset is empty.")
    if hasattr(dataset, "batch_sampler") and hasattr(dataset, "dataset"):
        raise TypeError("check() takes a dataset, not a loader. Pass loader.dataset.")
    survey = trials.apart(trials.survey, dataset, most)
    plain, ours = (
        trials.apart(trials.plainly, dataset, survey),
        trials.apart(trials.through_a_cache, dataset, survey, options),
    )
    equal: bool | None = _are_equal(plain, ours)
    if not equal and not _are_equal(plain, trials.apart(trials.plainly, dataset, survey)):
        equal = None
    report = _report(equal, plain, ours, length_of(dataset), budget.room() if budget.limit is None else budget.limit)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if not hasattr(shell, "kernel"):
        print(report)
    return report


def _are_equal(this: Trial, that: Trial) -> bool:
    pairs = zip(this.batches, that.batches, strict=True)
    return all(
        first == second or equality.are_equal(codec.decode(first), codec.decode(second)) for first, second in pairs
    )


def _report(equal: bool | None, plain: Trial, ours: Trial, length: int | None, budget: int) -> Report:
    assert ours.stats is not None
    speedup, each, total = plain.seconds / ours.seconds, ours.stats.bytes / ours.count, sum(ours.steps.values()) or 1
    level = next((line for line in ours.explanation.splitlines() if line.startswith("Level: ")), "")[len("Level: ") :]
    size = f"about {format_size(each * length)}" if length else f"{format_size(each)} for each sample"
    if level.startswith("calls") and length:  # samples may have their files in common
        size = f"at most {size}"
    shares = sorted(((seconds / total, step) for step, seconds in ours.steps.items()), reverse=True)[:_MOST_STEPS]
    times = [f"{share:4.0%}  {step}" for share, step in shares if share >= _LEAST_SHARE]
    verdict = {True: "yes", False: "NO", None: "cannot be told: two plain readings differ too"}[equal]
    before, after = plain.seconds * 1e3, ours.seconds * 1e3
    rows = [
        ("Equal", f"{verdict}, in {ours.count:,} samples and the random generators"),
        (
            "Gain",
            f"{speedup:.1f}× from the second epoch on: {before:.2f} ms a sample, then {after:.2f}",
        ),
        ("Level", level.partition(". ")[0].rstrip(".")),
        ("Full cache", f"{size}, and the budget is {format_size(max(0, budget))}"),
        *(("" if at else "Time goes to", text) for at, text in enumerate(times)),
        ("Next", _advice(equal, speedup, ours, each * (length or 0) > budget, level, shares[0] if shares else (0, ""))),
    ]
    return Report(equal, speedup, tuple(rows))


def _advice(
    equal: bool | None, speedup: float, ours: Trial, is_too_large: bool, level: str, most: tuple[float, str]
) -> str:
    if equal is False:
        return "Do not cache this dataset, and report it as a bug in epochless."
    if level.startswith("plain"):
        said = " ".join(ours.warnings[0].split()).partition(": from epochless")[0] if ours.warnings else ""
        return said or "Nothing here is worth caching. If the loop waits for data, add workers."
    if is_too_large:
        return 'It will not all fit. Pass directory="cache" on a fast disk, or resize before the first random step.'
    if ours.computing_share < 0.5:
        return "Loading mostly waits for storage. Pass threads=32, which also speeds up the first epoch."
    if importlib.util.find_spec("numba") is None and "Numba" in ours.explanation:
        return "Install Numba, for the fast transforms: pip install numba"
    if most[0] > _STANDS_OUT and not most[1].startswith(("collating", "reading", "the rest")):
        return (
            f"Most is left in {most[1]}. If it is not random, move it before the first random step, or else to the GPU."
        )
    if speedup < _WORTH_IT:
        return "There is little to gain. If the loop waits for data, add workers."
    return "Nothing stands out beyond the two lines: cached(dataset), and epochless.DataLoader."
