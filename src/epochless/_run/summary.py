"""What is printed at the exit."""

import contextlib
import sys
import weakref
from typing import Any

from epochless._api.dataset import CachedDataset
from epochless._api.stream import CachedStream
from epochless._loader import ranks
from epochless._loader.dataloader import DataLoader
from epochless._loader.stats import duration
from epochless._system.signals import ignoring_failure

_MOST_SHOWN = 6
_AS_OPTIONS = {
    "Use cached(dataset, threads=32)": "Add --threads 32",
    "directory=": "--directory",
    "dataset.explain()": "epochless.check(dataset)",
}


class Use:
    """One dataset, and all the loaders that have read it."""

    def __init__(self, dataset: Any, served: Any, why_uncached: str, loader: str) -> None:
        self.dataset, self.served, self._why_uncached = dataset, served, why_uncached
        self.label = f"{loader} over {dataset.__class__.__name__}"
        self.loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.batches, self.waited, self.keeps_torchs_loader = 0, 0.0, False
        self._ours: list[DataLoader[Any]] = []
        self._advice, self._cached = "", ""

    def add(self, ours: DataLoader[Any]) -> None:
        self._ours.append(ours)

    def settle(self, ours: DataLoader[Any]) -> None:
        """For one whose counterpart is gone."""
        if ours in self._ours:
            self._ours.remove(ours)
            with ignoring_failure():
                stats = ours.stats()
                self.batches, self.waited = self.batches + stats.batches, self.waited + stats.wait_seconds
                self._advice = stats.advice or self._advice

    def retire(self) -> None:
        for ours in list(self._ours):
            self.settle(ours)
        if not self._cached:
            self._cached = f"not cached, because {self._why_uncached}"
        if self.served is not self.dataset:
            cls: Any = CachedStream if isinstance(self.served, CachedStream) else CachedDataset
            self._cached = f"cached: {cls.stats(self.served)}"
        self.dataset = self.served = None

    def __str__(self) -> str:
        kept = ", on torch's loader" * self.keeps_torchs_loader
        return f"{self.label}{kept}: {self.batches:,} batches, waited {duration(self.waited)}; {self._cached}"

    def next_step(self) -> str:
        advice = self._advice or "epochless.check(dataset) shows where the remaining time goes."
        for in_code, as_an_option in _AS_OPTIONS.items():
            advice = advice.replace(in_code, as_an_option)
        return advice


def show(uses: list[Use], notes: list[str]) -> None:
    """On the first rank only."""
    with ignoring_failure(), contextlib.redirect_stdout(sys.stderr):
        if uses and not ranks.place_in_job().rank:
            for use in uses:
                use.retire()
            longest = sorted(uses, key=lambda use: -use.waited)[:_MOST_SHOWN]
            lines = [str(use) for use in uses if use in longest]
            lines += [f"and {len(uses) - len(longest):,} more datasets"] * (len(uses) > len(longest))
            lines += [note.partition("\n")[0].partition(" Pass ")[0][:300] for note in notes[:3]]
            print(*(f"epochless: {line}" for line in [*lines, f"Next: {longest[0].next_step()}"]), sep="\n", flush=True)
