"""The indices of one pass, batch by batch. No I/O and no processes.

A new pass without `seed=` draws exactly as torch's loader does, and records the state of each generator that
the sampler used. A resumed or seeded pass gives the sampler private states of the global generators, which
are swapped in around its draws.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from epochless._loader.config import LoaderConfig
from epochless._loader.randomness.isolation import Isolation
from epochless._loader.schedule import sampler_memory
from epochless._loader.schedule.batching import Batching, IndexBatch
from epochless._loader.schedule.cursor import Cursor, EpochStart, States
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._loader.seeding import derive_seed
from epochless._system import rng

GLOBALS = dict(zip(("torch", "python", "numpy"), rng.GLOBAL, strict=True))
_SHUFFLING = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def own_generators(config: LoaderConfig, chain: SamplerChain) -> dict[str, Any]:
    found = {"generator": config.generator, **chain.generators()}
    return {name: value for name, value in found.items() if value is not None and value is not GLOBALS["torch"]}


def shuffling_generators(config: LoaderConfig, chain: SamplerChain) -> dict[str, Any]:
    """Those that are known to decide the order before any pass has shown it."""
    drawing = [member for member in chain.members if isinstance(member, _SHUFFLING) and member.generator is None]
    return own_generators(config, chain) | ({"torch": GLOBALS["torch"]} if drawing and config.seed is None else {})


def read_states(named: dict[str, Any]) -> States:
    return {name: rng.get_state(generator) for name, generator in named.items()}


def write_states(named: dict[str, Any], states: States) -> None:
    for name in named.keys() & states.keys():
        rng.set_state(named[name], states[name])


class IndexStream:
    """Draws from a sampler, and records what a resume needs to draw the same again."""

    def __init__(
        self,
        config: LoaderConfig,
        chain: SamplerChain,
        cursor: Cursor,
        resumed: bool,
        earlier: Cursor | None,
        originals: sampler_memory.Record,
    ) -> None:
        """Calls `iter` on the sampler. Nothing is drawn from it before the first `next`. `earlier` is the last pass."""
        self._cursor, self._chain, self._resumed = cursor, chain, resumed
        self._own = own_generators(config, chain)
        self._globals = {"torch": GLOBALS["torch"]} if chain.built_in else GLOBALS
        if config.seed is not None:
            self._globals = self._globals | {f"cuda{at}": each for at, each in enumerate(rng.of_cuda())}
        self._isolation = Isolation(chain.members[-1], is_sampler=True, is_torchs=chain.built_in)
        self._private: States | None = None
        self.started = False
        self.unobservable = chain.built_in and not self._own  # nothing can tell when later indices are drawn
        self.drawn = 0
        opening = cursor.opening
        if config.seed is not None:
            with self._isolation.apart():
                for name, generator in self._globals.items():
                    rng.seed(generator, derive_seed(config.seed, "order", cursor.epoch, name))
                self._private = read_states(self._globals)
        elif resumed:
            self._private = read_states(self._globals)
        self._seeded, self._unused = config.seed is not None, self._private
        with self._drawing(opening.at_iter):
            if resumed:
                sampler_memory.restore(chain, opening.attributes)
            known = earlier.opening.attributes if earlier else {}
            self._memory = sampler_memory.SamplerMemory(chain, opening.attributes, known, originals)
            before = self._memory.bindings()
            self.batching = Batching(config, chain, cursor, resumed)
            self._memory.after_draw(before)

    @property
    def stateful(self) -> bool:
        return self.batching.stateful

    def __iter__(self) -> "IndexStream":
        return self

    def __next__(self) -> IndexBatch:
        if not self.started:
            with self._drawing(self._cursor.opening.at_draw):
                batch = self._draw()
        elif self._private is None or self._chain.built_in:
            batch = self._draw()
        else:
            with self._privately():
                batch = self._draw()
        if batch is None:
            raise StopIteration
        self.drawn += 1
        return batch

    @property
    def seed_shuffled(self) -> bool:
        return self._seeded and not rng.same(self._unused, self._private)

    def rewind(self) -> None:
        """Put the sampler's state and its own generators back, for a pass that is dropped before its first batch."""
        self.batching.rewind()
        write_states(self._own, self._cursor.opening.at_iter)

    def generator_states(self) -> States:
        return read_states(self._own)

    def _draw(self) -> IndexBatch | None:
        memory, first = self._memory, not self.started
        if not (first or memory.watches):
            return self.batching.next_batch()
        before = memory.bindings()
        if first:
            self.started, self.drawn = True, self._cursor.position if self._resumed else 0
            self.batching.begin()
        batch = self.batching.next_batch()
        memory.after_draw(before)
        if first:
            memory.after_first_draw()
        elif batch is None:
            memory.after_last_draw()
        return batch

    @contextlib.contextmanager
    def _drawing(self, recorded: States) -> Iterator[None]:
        """Around the two moments at which a sampler decides its order: record the generators, or replay them."""
        if self._resumed:
            write_states(self._own, recorded)
            if self._private is not None and not self._seeded:
                self._private.update({name: recorded[name] for name in recorded.keys() & self._globals.keys()})
            with self._at_saved_epoch(), self._privately():
                yield
            return
        recorded.update(read_states(self._own))
        if self._private is not None:
            with self._privately():
                yield
            return
        before = read_states(self._globals)
        try:
            yield
        finally:
            after = read_states(self._globals)
            recorded.update({name: before[name] for name in before if not rng.same(before[name], after[name])})

    @contextlib.contextmanager
    def _privately(self) -> Iterator[None]:
        with self._isolation.apart():
            write_states(self._globals, self._private or {})
            try:
                yield
            finally:
                self._private = read_states(self._globals)

    @contextlib.contextmanager
    def _at_saved_epoch(self) -> Iterator[None]:
        """The program may already have set the sampler to the epoch that follows."""
        epoch_stamp, saved = self._chain.epoch_stamp(), self._cursor.opening.sampler_epoch
        if epoch_stamp is None or saved is None or epoch_stamp[0] == saved:
            yield
            return
        self._chain.set_epoch(saved)
        try:
            yield
        finally:
            self._chain.set_epoch(epoch_stamp[0])


def globals_used(opening: EpochStart) -> set[str]:
    return GLOBALS.keys() & (opening.at_iter.keys() | opening.at_draw.keys())
