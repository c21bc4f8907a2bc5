"""Where a pass stands: plain data, from which the rest of the pass can be made again."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

States = dict[str, Any]  # of random generators, by name


@dataclass
class EpochStart:
    """How a pass began. It is complete once the first index has been drawn."""

    base_seed: int
    worker_seed: int = 0  # what the workers were last seeded with
    announced: bool = False  # the loader called set_epoch for this pass
    sampler_epoch: int | None = None
    at_iter: States = field(default_factory=dict)  # the generators that the sampler uses, before iter(sampler)
    at_draw: States = field(default_factory=dict)  # and before its first index
    sampler_state: bytes | None = None  # a stateful sampler's, encoded, before its first index
    state_before_iter: bytes | None = None  # and before iter(sampler)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # that drawing changes; see sampler_memory
    regrouped: bool = False  # it was resumed with other batches, so only the tally says where it stands
    whole_order: int | None = (
        None  # a DistributedSampler's, of this many samples, is dealt to other ranks than at first
    )


class Tally(NamedTuple):
    """The indices that a pass has delivered: on all ranks if the loader deals them out, and otherwise on this one."""

    samples: int = 0
    fingerprint: int | None = 0  # None if it is not known
    past_state: int = 0  # how many of them came after the sampler's state was taken


class ShardState(NamedTuple):
    """One worker's share of a stream."""

    taken: int = 0
    ended: bool = False
    state: bytes | None = None  # the dataset's and its iterator's, encoded
    random: list[Any] | None = None  # the generators when the stream was opened, for replaying one without state
    fingerprint: int | None = None  # of what one without state has given, if that is known
    memoryless: bool = False  # it has no place to get back to; see execution/memoryless.py
    restarted_at: int = 0  # `taken` when such a one was last started afresh


class Cursor(NamedTuple):
    """Where a pass stands. A delivery replaces it whole, so a signal handler never sees half an update.

    Pickles of a loader hold the fields of these classes by position, so add new ones at the end.
    """

    epoch: int
    opening: EpochStart
    position: int = 0  # every batch before this has been taken
    early: tuple[int, ...] = ()  # later ones that have been taken too, under in_order=False
    sampler_state: bytes | None = None  # a stateful sampler's, encoded, at `position`
    shards: tuple[ShardState, ...] = ()
    turn: int = 0  # the shard that is next
    finished: bool = False
    tally: Tally | None = None  # at `position`, if it is known
    upcoming: Tally | None = None  # a batch later, if that has been drawn
