"""What a loader remembers between passes. It outlives iterators and workers."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from epochless import _rng as rng
from epochless._loader.config import LoaderConfig
from epochless._loader.execution.updates import Looks
from epochless._loader.schedule.cursor import Cursor, States
from epochless._loader.schedule.index_stream import GLOBALS, read_states, write_states
from epochless._loader.schedule.sampler_chain import SamplerChain


@dataclass(frozen=True)
class LoaderStats:
    """`seconds` runs from the first request for a batch to the latest delivery. `updates` counts edits that
    were sent to workers, and `restarts` workers that died and were replaced."""

    batches: int
    wait_seconds: float
    updates: int
    restarts: int
    seconds: float

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_seconds / self.seconds) if self.seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.batches:,} batches in {self.seconds:.1f} s, {self.wait_share:.0%} of it spent waiting for data "
            f"({self.wait_seconds:.1f} s); {self.updates:,} updates, {self.restarts:,} restarts"
        )


class LoaderState:
    def __init__(self) -> None:
        self.step = 0
        self.passes = 0  # that have delivered a batch in this process
        self.cursor: Cursor | None = None  # of the latest pass that has delivered a batch
        self.ahead: Cursor | None = None  # of a pass whose order is drawn, and which has not delivered yet
        self.rng_before_open: States = {}  # generators as they were before a pass opened whose order is not drawn yet
        self.resume_queue: list[Cursor] = []  # from a checkpoint, to be taken up in turn
        self.chosen_epoch: int | None = None  # by set_epoch
        self.epoch_after_resume: int | None = None  # what the saved run had chosen to follow its pass
        self.sampler_stamp: tuple[int, int] | None = (0, 0)  # the sampler's epoch as we left it
        # How a pass draws its random numbers depends on these, so a resumed run goes by the saved run's.
        self.resumed_persistent: bool | None = None
        self.resumed_with_workers: bool | None = None
        self.resumed_rng: States = {}  # of the saved run's global generators
        self.seed_at_resume: int | None = None
        self.batches = self.updates = self.restarts = 0
        self.waited = self.first_asked = self.last_delivered = 0.0
        self._forget_processes()

    def _forget_processes(self) -> None:
        self.looks = Looks()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("looks", "iterators", "warned")}
        return state | {"resume_queue": list(self.resume_queue), "ahead": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = {
            "unspent": "rng_before_open",
            "pending": "resume_queue",
            "sampler_mark": "sampler_stamp",
            "continuation": "resumed_rng",
        }
        vars(self).update({earlier.get(name, name): value for name, value in state.items()})
        self._forget_processes()

    def stats(self) -> LoaderStats:
        seconds = max(0.0, self.last_delivered - self.first_asked)
        return LoaderStats(self.batches, self.waited, self.updates, self.restarts, seconds)

    def draws_as(self, config: LoaderConfig) -> tuple[bool, bool]:
        """Whether passes draw as torch's do with persistent workers, and with workers at all."""
        if self.resumed_persistent is None:
            return config.persistent, config.workers > 0
        return self.resumed_persistent, bool(self.resumed_with_workers)

    def abandon_pass(self) -> None:
        if self.cursor is not None:
            self.cursor = self.cursor._replace(finished=True)

    def next_epoch(self, chain: SamplerChain) -> int:
        """`set_epoch` on the loader says it, or else on the sampler; otherwise passes count up."""
        if self.chosen_epoch is not None:
            return self.chosen_epoch
        epoch_stamp = chain.epoch_stamp()
        if epoch_stamp is not None and epoch_stamp != self.sampler_stamp:
            return epoch_stamp[0]
        return 0 if self.cursor is None else self.cursor.epoch + 1

    def settle_continuation(self) -> None:
        """Without `seed=`, later passes are shuffled by global generators. After a resume they go on from the
        saved states in private, unless the program has restored those generators itself, or seeds them anew."""
        if self.seed_at_resume is None:
            self.seed_at_resume = torch.initial_seed()
            now = read_states({name: GLOBALS[name] for name in self.resumed_rng})
            self.resumed_rng = {
                name: state for name, state in self.resumed_rng.items() if not rng.same(state, now[name])
            }
        elif self.seed_at_resume != torch.initial_seed():
            self.resumed_rng = {}

    @contextlib.contextmanager
    def continued(self) -> Iterator[None]:
        named = {name: GLOBALS[name] for name in self.resumed_rng}
        with rng.preserved(named.values()):
            write_states(named, self.resumed_rng)
            try:
                yield
            finally:
                self.resumed_rng = read_states(named)
