"""From a sampler to this rank's batches, with a tally of them, and back to where a cursor stands."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from epochless import _codec as codec
from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.ranks import Part
from epochless._loader.schedule import fingerprint, storable
from epochless._loader.schedule.cursor import Cursor, Tally
from epochless._loader.schedule.dealing import Dealer, Drawn, Rules
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._system.signals import ignoring_failure

_SEQUENCES = list, tuple, range, np.ndarray, torch.Tensor


class IndexBatch(NamedTuple):
    """What a sampler gave for one batch."""

    indices: Any
    state: bytes | None  # a stateful sampler's, once these indices are out
    tally: Tally  # with these indices


class Batching:
    """One pass over a sampler. Its caller sees to the random generators."""

    def __init__(self, config: LoaderConfig, chain: SamplerChain, cursor: Cursor, resumed: bool) -> None:
        self._chain, self._cursor, self._resumed = chain, cursor, resumed
        self._plain = type(config.sampler) is BatchSampler
        self._batched = config.batched or self._plain
        self._sampler = config.sampler.sampler if self._plain else config.sampler
        self._rules = rules_for(config, chain, cursor)
        self._iterator: Any = None
        self._ended = False
        self._tally = Tally()
        self._expected: Tally | None = None  # a state is not replayed, so only the batch after it can be checked
        self._dealer: Dealer | None = None
        self.stateful = any(map(is_stateful, chain.members))
        self.matches = True  # whether the resumed pass gives what the checkpoint says it gave
        self.first_step: Tally | None = None  # of those that are dealt here
        # A state that never moves is no position.
        self._seeks = resumed and cursor.sampler_state not in (None, cursor.opening.sampler_state)
        if not self._plain:  # torch's BatchSampler calls iter() only when its first batch is drawn
            self._open()

    @property
    def left_out(self) -> int:
        """How many ranks get nothing in the last step, once that has been drawn."""
        return self._dealer.left_out if self._dealer else 0

    @property
    def is_dealt(self) -> bool:
        return self._rules is not None

    def is_used_up(self, cursor: Cursor) -> bool:
        """Whether dealing has shown that nothing follows the cursor."""
        return self._dealer is not None and self._dealer.is_done and cursor.tally == self._tally

    def begin(self) -> None:
        """Get to where the cursor stands."""
        cursor, rules = self._cursor, self._rules
        if self._iterator is None:
            self._open()
        if not self._resumed:
            cursor.opening.sampler_state = self._state()
        self._draws = self._draw_all()
        self._dealer = None if rules is None else Dealer(self._draws, rules)
        if self._seeks:
            self._seek(cursor.tally or Tally(0, None))
        elif self._resumed:
            self._replay(cursor.tally)

    def next_batch(self) -> IndexBatch | None:
        if self._dealer is None:
            if (drawn := next(self._draws, None)) is None:
                return None
            self._count(self._as_batch(drawn[0]))
            return IndexBatch(*drawn, self._tally)
        if (step := self._dealer.deal()) is None:
            return None
        for stretch in step.everyones:
            self._count(stretch, self._dealer.past_state)
        self.first_step = self.first_step or self._tally
        if step.mine is None:
            return None
        return IndexBatch(step.mine if self._batched else step.mine[0], self._dealer.state, self._tally)

    def rewind(self) -> None:
        """Put a stateful sampler back to where the pass was opened."""
        opening = self._cursor.opening
        self._load_members(opening.state_before_iter or opening.sampler_state)

    def _seek(self, tally: Tally) -> None:
        assert self._cursor.sampler_state is not None
        self._ended = codec.decode(self._cursor.sampler_state)["ended"]
        if self._ended:  # nothing is drawn, but iter() may have moved the state on by another pass
            self._load_members(self._cursor.sampler_state)
        if self._dealer is not None:
            self._dealer.state = self._cursor.sampler_state
            for _ in self._dealer.skip(tally.past_state):
                pass
        self._tally, self._expected = tally, self._cursor.upcoming

    def _replay(self, saved: Tally | None) -> None:
        if saved is None or (saved.fingerprint is None and not self._cursor.opening.regrouped):
            for _ in range(self._cursor.position):
                if self.next_batch() is None:
                    break
            return
        if self._dealer is not None:
            for stretch in self._dealer.skip(saved.samples):
                self._count(stretch)
        else:
            while (left := saved.samples - self._tally.samples) > 0 and (drawn := next(self._draws, None)) is not None:
                indices = self._as_batch(drawn[0])
                if len(indices) > left and isinstance(indices, _SEQUENCES):  # its batches are not the same size
                    indices, self._draws = indices[:left], itertools.chain([(indices[left:], drawn[1])], self._draws)
                self._count(indices)
        if self.stateful and not self._tally.samples and self._cursor.position == length_of(self._chain.members[0]):
            self._tally = saved  # its state at the end of a pass is also that in which it began
        self.matches = self._tally.samples == saved.samples and saved.fingerprint in (None, self._tally.fingerprint)

    def _count(self, indices: Any, past_state: int = 0) -> None:
        samples, before, _ = self._tally
        self._tally = Tally(
            samples + len(indices), None if before is None else fingerprint.of_indices(indices, before), past_state
        )
        if self._expected is not None and self._expected.samples == self._tally.samples:
            self.matches, self._expected = self._expected.fingerprint == self._tally.fingerprint, None

    def _as_batch(self, drawn: Any) -> Any:
        return drawn if self._batched and hasattr(drawn, "__len__") else [drawn]

    def _draw_all(self) -> Iterator[Drawn]:
        dealt = self._rules is not None
        for indices in self._rebatch() if self._plain else () if self._ended else self._iterator:
            if not self._plain and type(indices) is list:
                indices = indices.copy()  # a sampler may reuse its list, and we may need it again
            elif self._batched and not isinstance(indices, _SEQUENCES) and hasattr(indices, "__iter__"):
                indices = list(indices) if dealt or not hasattr(indices, "__len__") else indices
            yield self._as_batch(indices) if dealt else indices, self._state()

    def _rebatch(self) -> Iterator[list[Any]]:
        """In place of BatchSampler, which hides the iterator whose state we need."""
        outer, rules = self._chain.members[0], self._rules
        size = outer.batch_size * (rules.part.world if rules else 1)
        while not self._ended and (batch := list(itertools.islice(self._iterator, size))):
            self._ended = len(batch) < size
            if not (self._ended and outer.drop_last and rules is None):
                yield batch

    def _open(self) -> None:
        opening = self._cursor.opening
        if not self._resumed:
            with ignoring_failure():  # some have no state before their first iter()
                opening.state_before_iter = self._state()
            self._iterate(None)
            return
        if not self._seeks and opening.state_before_iter is not None:
            # For one whose iter() moves its state on to the next pass. Others have it in the state that iter() left.
            self._load_members(opening.state_before_iter)
            self._iterate(opening.sampler_state)
            if opening.sampler_state is None or _equal(self._state(), opening.sampler_state):
                return
        saved = self._cursor.sampler_state or opening.sampler_state
        self._load_members(saved)
        self._iterate(saved)

    def _iterate(self, saved: bytes | None) -> None:
        sampler, whole = self._sampler, self._cursor.opening.whole_order
        iterator: Any = iter(sampler) if whole is None else itertools.islice(_for_one_rank(sampler), whole)
        if self._chain.built_in and isinstance(sampler, RandomSampler):
            iterator = itertools.chain.from_iterable(_held_to_its_length(sampler, iterator))
        self._iterator = iterator
        if is_stateful(iterator):
            self.stateful = True
            if saved is not None and (state := codec.decode(saved)["iterator"]) is not None:
                iterator.load_state_dict(state)

    def _load_members(self, saved: bytes | None) -> None:
        for member, state in zip(self._chain.members, codec.decode(saved)["members"] if saved else (), strict=False):
            if state is not None:
                member.load_state_dict(state)

    def _state(self) -> bytes | None:
        if not self.stateful:
            return None
        members = [member.state_dict() if is_stateful(member) else None for member in self._chain.members]
        iterator = self._iterator.state_dict() if is_stateful(self._iterator) else None
        return codec.encode({"members": members, "iterator": iterator, "ended": self._ended})


def rules_for(config: LoaderConfig, chain: SamplerChain, cursor: Cursor) -> Rules | None:
    """None if the sampler's batches are used as they come."""
    plain, opening = type(config.sampler) is BatchSampler, cursor.opening
    size = config.sampler.batch_size if plain else None if config.batched else 1
    drop_last = chain.drops_last()
    if opening.whole_order is not None:
        return Rules(chain.part(Part(0, 1)), size, drop_last, pads=True)
    if config.shard is not None and config.shard.world > 1:
        return Rules(config.shard, size, drop_last)
    return Rules(Part(0, 1), size, drop_last) if opening.regrouped else None


def _for_one_rank(sampler: Any) -> Iterator[int]:
    """The order that a DistributedSampler takes its share of."""
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)
    yield from whole


def _equal(this: bytes | None, that: bytes) -> bool:
    return this is not None and (this == that or storable.same(codec.decode(this), codec.decode(that)))


def _held_to_its_length(sampler: RandomSampler, iterator: Iterator[int]) -> Iterator[Iterator[int]]:
    """RandomSampler reads the dataset's length again at its end, and repeats samples if that has changed."""
    yield itertools.islice(iterator, len(sampler))
    for _ in iterator:  # its last draws still happen, as in torch
        pass
