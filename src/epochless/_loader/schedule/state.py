"""What a loader remembers between passes: its position, a resume that is under way, and its statistics."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.cursor import Cursor, States
from epochless._loader.schedule.index_stream import GLOBALS, read_states, write_states
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.schedule.sampler_memory import Record
from epochless._loader.stats import Statistics
from epochless._system import rng


@dataclass
class Position:
    """Where the loader stands. Only a delivery assigns `step` and `cursor` directly, as it may make no call."""

    step: int = 0
    passes: int = 0  # that have delivered a batch in this process
    cursor: Cursor | None = None  # of the latest pass that has delivered a batch
    chosen_epoch: int | None = None  # by set_epoch, for the next pass
    sampler_stamp: tuple[int, int] | None = (0, 0)  # the sampler's epoch as we left it
    # A checkpoint that is taken before a pass's first batch comes back to that pass through one of these two.
    ahead: Cursor | None = None  # if its order is drawn
    rng_before_open: States = field(default_factory=dict)  # if not: the generators that will draw it
    not_to_be_cut: str | None = None  # why a new pass should warn if the latest has batches left
    # A checkpoint from before drawing first changed an attribute lacks it. Going back to one needs these.
    sampler_originals: Record = field(default_factory=dict)

    def choose_epoch(self, epoch: int) -> None:
        self.chosen_epoch = epoch

    def next_epoch(self, chain: SamplerChain) -> int:
        """`set_epoch` on the loader says it, or else on the sampler; otherwise passes count up."""
        if self.chosen_epoch is not None:
            return self.chosen_epoch
        stamp = chain.epoch_stamp()
        if stamp is not None and stamp != self.sampler_stamp:
            return stamp[0]
        return 0 if self.cursor is None else self.cursor.epoch + 1

    def note_sampler(self, chain: SamplerChain) -> None:
        """From now on, only a change of its epoch is the program's choice."""
        self.sampler_stamp = chain.epoch_stamp()

    def expect(self, cursor: Cursor | None, rng_before_open: States | None = None) -> None:
        """Record the pass that is to come, or with None that there is none."""
        self.ahead, self.rng_before_open = cursor, rng_before_open or {}

    def enter(self, cursor: Cursor, chosen_next: int | None) -> None:
        """A pass delivers its first batch."""
        self.cursor, self.chosen_epoch, self.ahead, self.rng_before_open = cursor, chosen_next, None, {}
        self.passes += 1

    def finish(self, cursor: Cursor | None = None) -> None:
        """The latest pass is over: at that cursor if it is the same pass, and by default where it stands."""
        if self.cursor is not None and (cursor is None or cursor.opening is self.cursor.opening):
            self.cursor = (cursor or self.cursor)._replace(finished=True)


@dataclass
class Resume:
    """What is left to do of a loaded checkpoint, and how the saved run drew its random numbers."""

    queue: list[Cursor] = field(default_factory=list)  # passes to take up in turn
    next_epoch: int | None = None  # what the saved run had chosen to follow them
    saved_with: tuple[bool, bool] | None = None  # persistent workers, and workers at all
    rng: States = field(default_factory=dict)  # the saved run's global generators
    initial_seed: int | None = None  # torch's, when the first batch after the resume was asked for
    ended: int | None = None  # the saved epoch, if it has nothing left and no other has begun

    def next_cursor(self, chosen_epoch: int | None) -> Cursor | None:
        """The pass to take up, unless the program has asked for another."""
        return self.queue[0] if self.queue and chosen_epoch in (None, self.queue[0].epoch) else None

    def advance(self, resumed: bool) -> int | None:
        """A pass begins: the next in the queue, or else a new one. Returns the epoch chosen to follow it."""
        chosen = self.next_epoch if resumed else None
        self.queue, self.next_epoch, self.ended = self.queue[1:] if resumed else [], None, None
        return chosen

    def give_up(self) -> None:
        self.queue, self.ended = [], None

    def draws_as(self, config: LoaderConfig) -> tuple[bool, bool]:
        """Whether passes draw as torch's do with persistent workers, and with workers at all."""
        return self.saved_with or (config.persistent, config.workers > 0)

    @contextlib.contextmanager
    def saved_generators(self) -> Iterator[None]:
        """Without `seed=`, later passes are shuffled by global generators. After a resume they go on from the
        saved states in private, unless the program has restored those generators itself, or seeds them anew."""
        if self.initial_seed is None:
            self.initial_seed = torch.initial_seed()
            now = read_states({name: GLOBALS[name] for name in self.rng})
            self.rng = {name: state for name, state in self.rng.items() if not rng.same(state, now[name])}
        elif self.initial_seed != torch.initial_seed():
            self.rng = {}
        named = {name: GLOBALS[name] for name in self.rng}
        with rng.preserved(named.values()):
            write_states(named, self.rng)
            try:
                yield
            finally:
                self.rng = read_states(named)


@dataclass
class LoaderState:
    """The three together. It outlives iterators and workers, and is what a pickle of the loader keeps."""

    position: Position = field(default_factory=Position)
    resume: Resume = field(default_factory=Resume)
    statistics: Statistics = field(default_factory=Statistics)

    def restore(self, position: Position, resume: Resume) -> None:
        position.passes, position.sampler_originals = self.position.passes, self.position.sampler_originals
        self.position, self.resume = position, resume

    def pass_over_ended_epoch(self) -> bool:
        """If `set_epoch` has asked for the saved epoch and nothing is left of it, the one after it comes next."""
        if self.resume.ended is None or self.position.chosen_epoch != self.resume.ended:
            return False
        self.position.chosen_epoch = self.resume.ended = None
        return True
