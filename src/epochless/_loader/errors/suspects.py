"""Finding the sample that kills a worker or never returns. One death accuses nobody, since it may have any cause."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from epochless._loader.config import LoaderConfig
from epochless._loader.errors import naming
from epochless._loader.execution.executor import Job, WorkerExit


@dataclass
class _Case:
    """A death that is not explained yet."""

    death: WorkerExit
    keys: set[Hashable]  # of the samples that may have caused it
    event: object  # shared by the workers of one time-out, which may have waited for each other. None if explained


class Suspects:
    """One loader's deaths that are not explained yet, and the samples that have explained one."""

    def __init__(self) -> None:
        self._open: list[_Case] = []
        self._culprits: dict[Hashable, RuntimeError] = {}  # watched whenever they come again
        self._left_out: set[Hashable] = set()  # until that batch is delivered; a later one tries them again
        self._made: set[Hashable] = set()  # for the step in hand, which may take several batches that stand in

    def skipped(self, config: LoaderConfig, indices: Any) -> tuple[int, ...] | None:
        """The places to leave out of a batch that must be watched. None for any other."""
        if not (self._open or self._culprits):
            return None
        keys = _keys(config, indices)
        if not any(map(self._is_watched, keys)):
            return None
        return tuple(place for place, key in enumerate(keys) if key in self._left_out)

    def take_up(self, config: LoaderConfig, death: WorkerExit, event: object) -> bool:
        """False if no sample can be its cause."""
        load = death.loading
        if load is None or not load.tolerant or (load.skipped is not None and death.place is None):
            return False
        if death.place is not None:
            index = config.samples_in(load.indices)[death.place]
            if self._is_watched(key := naming.key_of(index)):
                blame = f"It was loading {naming.sample(config.dataset, index)}."
                self._culprits[key] = RuntimeError(f"{death.headline} {blame}\n{death.stack}".rstrip())
                self._left_out.add(key)
                self._close_cases(key)
                return True
        # Threads may have been loading for the later batches already.
        keys = {key for each in (load, *death.waiting) for key in _keys(config, each.indices)}
        self._open.append(_Case(death, keys, event))
        return True

    def errors_of(self, config: LoaderConfig, job: Job) -> list[tuple[int, BaseException]]:
        """For the places that were skipped."""
        keys = _keys(config, job.load.indices) if job.load.skipped else []
        return [(place, self._culprits[keys[place]]) for place in job.load.skipped or ()]

    def acquit(self, config: LoaderConfig, job: Job) -> list[WorkerExit]:
        """The batch has been made. Returns the deaths that now have no suspect left, one for each event."""
        if job.load.skipped is None:
            return []
        made = set(_keys(config, job.load.indices))
        self._made |= made
        for case in self._open:
            case.keys -= made
        cases, self._open = self._open, [case for case in self._open if case.keys]
        uncounted = {None, *(case.event for case in self._open)}
        return list({case.event: case.death for case in cases if case.event not in uncounted}.values())

    def end_step(self) -> None:
        """Nothing more will be made for it."""
        self._left_out -= self._made
        self._made = set()

    def try_all_again(self) -> None:
        """For a new pass. Those that were found in batches which never came may be repaired, or other samples."""
        self._left_out = set()

    def _close_cases(self, culprit: Hashable) -> None:
        explained = {case.event for case in self._open if culprit in case.keys}
        self._open = [case for case in self._open if culprit not in case.keys]
        for case in self._open:
            case.event = None if case.event in explained else case.event

    def _is_watched(self, key: Hashable) -> bool:
        return key in self._culprits or any(key in case.keys for case in self._open)


def _keys(config: LoaderConfig, indices: Any) -> list[Hashable]:
    return [*map(naming.key_of, config.samples_in(indices))]
