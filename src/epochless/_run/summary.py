"""What is printed at the exit."""

import contextlib
import re
import sys
from typing import Any

from epochless._api.dataset import CachedDataset
from epochless._api.stream import CachedStream
from epochless._loader import ranks
from epochless._loader.stats import duration
from epochless._system.signals import ignoring_failure

_MOST_SHOWN = 6
_SENTENCES_END = re.compile(r"\n|(?<=\.) (?=[A-Z])")
_AS_OPTIONS = {
    "Use cached(dataset, threads=32)": "Add --threads 32",
    "directory=": "--directory",
    " If later epochs show it too, name large attributes that you never edit in unwatched=.": "",
    "dataset.explain()": "epochless.check(dataset)",
}


class Use:
    """One dataset, and all the loaders that have read it."""

    def __init__(self, label: str, why_uncached: str) -> None:
        self.label, self._cached, self._advice = label, f"not cached, because {why_uncached}", ""
        self.batches, self.waited, self.keeps_torchs_loader = 0, 0.0, False

    def note_loader(self, stats: Any) -> None:
        self.batches, self.waited = self.batches + stats.batches, self.waited + stats.wait_seconds
        self._advice = stats.advice or self._advice

    def note_cache(self, cache: Any) -> None:
        cls: Any = CachedStream if isinstance(cache, CachedStream) else CachedDataset
        self._cached = f"cached: {cls.stats(cache)}"

    def __str__(self) -> str:
        batches = "1 batch" if self.batches == 1 else f"{self.batches:,} batches"
        kept = ", on torch's loader" * self.keeps_torchs_loader
        return f"{self.label}{kept}: {batches}, waited {duration(self.waited)}; {self._cached}"

    def next_step(self) -> str:
        advice = self._advice or "epochless.check(dataset) shows where the remaining time goes."
        for in_code, as_an_option in _AS_OPTIONS.items():
            advice = advice.replace(in_code, as_an_option)
        return advice


def show(uses: list[Use], notes: list[str]) -> None:
    """On the first rank only."""
    with ignoring_failure(), contextlib.redirect_stdout(sys.stderr):
        if uses and not ranks.place_in_job().rank:
            longest = sorted(uses, key=lambda use: -use.waited)[:_MOST_SHOWN]
            lines = [str(use) for use in uses if use in longest]
            lines += [f"and {len(uses) - len(longest):,} more datasets"] * (len(uses) > len(longest))
            lines += [_SENTENCES_END.split(note)[0] for note in notes[:3]]  # the rest speaks of options in code
            print(*(f"epochless: {line}" for line in [*lines, f"Next: {longest[0].next_step()}"]), sep="\n", flush=True)
