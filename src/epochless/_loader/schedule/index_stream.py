"""The indices of one pass, batch by batch. No I/O and no processes.

A new pass without `seed=` draws exactly as torch's loader does, and records the state of each generator that
the sampler used. A resumed or seeded pass gives the sampler private states of the global generators, which
are swapped in around its draws.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from epochless import _codec as codec
from epochless import _rng as rng
from epochless._loader.config import LoaderConfig
from epochless._loader.randomness.isolation import Isolation
from epochless._loader.schedule.cursor import Cursor, EpochStart, States
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._loader.seeding import derive_seed

GLOBALS = dict(zip(("torch", "python", "numpy"), rng.GLOBAL, strict=True))
_SHUFFLING = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


class IndexBatch(NamedTuple):
    """What a sampler gave for one batch."""

    indices: Any
    state: bytes | None  # a stateful sampler's, once these indices are out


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

    def __init__(self, config: LoaderConfig, chain: SamplerChain, cursor: Cursor, resumed: bool) -> None:
        """Calls `iter` on the sampler. Nothing is drawn from it before the first `next`."""
        self._cursor, self._chain, self._resumed = cursor, chain, resumed
        self._sampler = config.sampler
        self._own = own_generators(config, chain)
        self._globals = {"torch": GLOBALS["torch"]} if chain.built_in else GLOBALS
        if config.seed is not None:
            self._globals = self._globals | {f"cuda{at}": each for at, each in enumerate(rng.of_cuda())}
        self._isolation = Isolation(chain.members[-1], is_sampler=True, is_torchs=chain.built_in)
        self._private: States | None = None
        self.started = False
        self._ended = False
        self._iterator: Any = None
        self.stateful = any(map(is_stateful, chain.members))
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
        self._saved = self._state_to_resume()
        with self._drawing(opening.at_iter):
            self._load_members(self._saved)
            self._batches = self._rebatch() if type(self._sampler) is BatchSampler else self._iterate(self._sampler)

    def __iter__(self) -> "IndexStream":
        return self

    def __next__(self) -> IndexBatch:
        if not self.started:
            with self._drawing(self._cursor.opening.at_draw):
                self._begin()
                return self._draw()
        if self._private is None or self._chain.built_in:
            return self._draw()
        with self._privately():
            return self._draw()

    @property
    def seed_shuffled(self) -> bool:
        return self._seeded and not rng.same(self._unused, self._private)

    def rewind(self) -> None:
        """Put the sampler's state and its own generators back, for a pass that is dropped before its first batch."""
        opening = self._cursor.opening
        if opening.sampler_state is not None:
            self._load_members(codec.decode(opening.sampler_state))
        write_states(self._own, opening.at_iter)

    def _load_members(self, saved: dict[str, Any] | None) -> None:
        for member, state in zip(self._chain.members, saved["members"] if saved else (), strict=False):
            if state is not None:
                member.load_state_dict(state)

    def generator_states(self) -> States:
        return read_states(self._own)

    def _state_to_resume(self) -> dict[str, Any] | None:
        cursor = self._cursor
        state = cursor.sampler_state or cursor.opening.sampler_state
        return codec.decode(state) if self._resumed and state is not None else None

    def _begin(self) -> None:
        cursor, self.started = self._cursor, True
        if self._iterator is None:
            self._iterate(self._sampler.sampler)
        if not self._resumed:
            cursor.opening.sampler_state = self._state()
        elif cursor.sampler_state in (None, cursor.opening.sampler_state):  # a state that never moves is no position
            for _ in itertools.islice(self._batches, cursor.position):
                pass
        elif self._saved and self._saved["ended"]:
            self._batches = iter(())
        self.drawn = cursor.position if self._resumed else 0

    def _draw(self) -> IndexBatch:
        indices = next(self._batches)
        self.drawn += 1
        # A sampler may reuse its list, and we may need it again.
        return IndexBatch(
            indices.copy() if type(indices) is list else indices, self._state() if self.stateful else None
        )

    def _iterate(self, sampler: Any) -> Any:
        iterator: Any = iter(sampler)
        if self._chain.built_in and isinstance(sampler, RandomSampler):
            iterator = itertools.chain.from_iterable(_held_to_its_length(sampler, iterator))
        self._iterator = iterator
        if is_stateful(iterator):
            self.stateful = True
            if self._saved and self._saved["iterator"] is not None:
                iterator.load_state_dict(self._saved["iterator"])
        return iterator

    def _rebatch(self) -> Iterator[list[Any]]:
        """In place of BatchSampler, which hides the iterator whose state we need."""
        size, drop_last = self._sampler.batch_size, self._sampler.drop_last
        while batch := list(itertools.islice(self._iterator, size)):
            self._ended = len(batch) < size
            if not (self._ended and drop_last):
                yield batch
            if self._ended:
                return

    def _state(self) -> bytes | None:
        if not self.stateful:
            return None
        members = [member.state_dict() if is_stateful(member) else None for member in self._chain.members]
        iterator = self._iterator.state_dict() if is_stateful(self._iterator) else None
        return codec.encode({"members": members, "iterator": iterator, "ended": self._ended})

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


def _held_to_its_length(sampler: RandomSampler, iterator: Iterator[int]) -> Iterator[Iterator[int]]:
    """RandomSampler reads the dataset's length again at its end, and repeats samples if that has changed."""
    yield itertools.islice(iterator, len(sampler))
    for _ in iterator:  # its last draws still happen, as in torch
        pass
