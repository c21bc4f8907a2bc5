"""Dealing one order out to the ranks, a step at a time. Every rank works out every rank's share.

With `batch_size=`, a step is the next `batch_size × world` indices, and a rank takes every `world`-th of them, as
under a DistributedSampler. With a batch sampler of the user's, a step is its next `world` batches, one for each rank.

The last step may be short. Its batches are split until every rank has one, and if it has fewer samples than there are
ranks, the step before it leaves some over. A step depends only on what is left, so dealing can start anywhere.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from epochless._loader.ranks import Part

Drawn = tuple[Any, bytes | None]  # indices, and a stateful sampler's state once they are out


class Rules(NamedTuple):
    """How an order is dealt."""

    part: Part
    batch_size: int | None  # None if the sampler makes the batches
    drop_last: bool
    pads: bool = False  # where the ranks' steps cannot be equal otherwise, as a DistributedSampler promises


class Step(NamedTuple):
    """What all ranks get at once."""

    everyones: list[Any]  # stretches of the order
    mine: Any  # None if there are too few for this rank to get any


class Dealer:
    """Cuts what a sampler draws into steps. It reads ahead only until it knows that every rank can get one more."""

    def __init__(self, draws: Iterator[Drawn], rules: Rules) -> None:
        self._draws, self._rules = draws, rules
        self._pending: collections.deque[Drawn] = collections.deque()
        self._held, self._exhausted = 0, False
        self.state: bytes | None = None  # the sampler's, after the latest draw that has been dealt whole
        self.past_state = 0  # samples that have been dealt since
        self.left_out = 0  # ranks that got nothing in the last step

    @property
    def is_done(self) -> bool:
        """Whether it is known that there is no further step."""
        return self._exhausted and (not self._held or self._rules.drop_last)

    def skip(self, count: int) -> Iterator[Any]:
        """The next samples, in stretches, which are not dealt."""
        while count and self._hold(1):
            (stretch,) = self._take(min(count, len(self._pending[0][0])))
            count -= len(stretch)
            yield stretch

    def deal(self) -> Step | None:
        (rank, world), size = self._rules.part, self._next_size()
        if not size:
            return None
        stretches = self._take(size)
        if self._rules.batch_size is None:
            shares = _split(stretches, world)
            mine = shares[rank] if rank < len(shares) else None
        else:
            samples = stretches[0] if len(stretches) == 1 else list(itertools.chain.from_iterable(stretches))
            mine = samples[rank::world] or ([samples[rank % size]] if self._rules.pads else None)
        self.left_out = 0 if self._rules.pads else max(0, world - size)
        return Step(stretches, mine)

    def _next_size(self) -> int:
        (_, world), batch_size, drop_last, _ = self._rules
        if batch_size is None:
            while len(self._pending) < world and self._hold(self._held + 1):
                pass
            whole, size = len(self._pending) >= world, sum(len(d[0]) for d in itertools.islice(self._pending, world))
        else:
            whole, size = self._hold(batch_size * world), min(self._held, batch_size * world)
        if drop_last or world == 1:
            return size if whole or not drop_last else 0
        if not self._hold(size + world) and self._held > size and self._held >= 2 * world:
            return self._held - world
        return size

    def _hold(self, count: int) -> bool:
        """Draw until that many samples are pending. False if there are not so many."""
        while self._held < count:
            drawn = next(self._draws, None)
            if drawn is None:
                self._exhausted = True
                return False
            if len(drawn[0]):
                self._pending.append(drawn)
                self._held += len(drawn[0])
        return True

    def _take(self, count: int) -> list[Any]:
        stretches = []
        self._held -= count
        while count:
            indices, state = self._pending.popleft()
            if len(indices) > count:
                self._pending.appendleft((indices[count:], state))
                indices, self.past_state = indices[:count], self.past_state + count
            else:
                self.state, self.past_state = state, 0
            stretches.append(indices)
            count -= len(indices)
        return stretches


def _split(batches: list[Any], count: int) -> list[Any]:
    """Halve the largest until there are that many. They are never joined: a batch's samples may belong together."""
    batches = list(batches)
    while len(batches) < count:
        at = max(range(len(batches)), key=lambda place: len(batches[place]))
        if (middle := len(batches[at]) // 2) == 0:
            break
        batches[at : at + 1] = batches[at][:middle], batches[at][middle:]
    return batches


def steps_for(part: Part, batches: int, samples: int | None, drop_last: bool) -> int:
    """How many steps a rank makes of the sampler's batches. `samples` is the number in them, if that is known."""
    whole, tail = divmod(batches, part.world)
    if drop_last or not tail:
        return whole
    cannot_be_split = samples is not None and samples < (whole + 1) * part.world
    return whole + (not cannot_be_split or part.rank < (samples or 0) - whole * part.world)
