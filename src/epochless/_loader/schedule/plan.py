"""Opening a pass: its number, its seeds and its order, and whether that plan still holds at its first batch."""

import dataclasses
import enum

from torch.utils.data import DistributedSampler

from epochless._loader import ranks
from epochless._loader.config import LoaderConfig
from epochless._loader.randomness.across_ranks import rank_in_seeds
from epochless._loader.schedule import notices
from epochless._loader.schedule.cursor import Cursor, EpochStart, States
from epochless._loader.schedule.dispatch import Dispatcher, MapDispatcher, StreamDispatcher
from epochless._loader.schedule.index_stream import IndexStream, read_states, shuffling_generators
from epochless._loader.schedule.remainder import has_more
from epochless._loader.schedule.sampler_chain import SamplerChain, can_draw_again
from epochless._loader.schedule.samplers import HearsEpochs
from epochless._loader.schedule.state import LoaderState
from epochless._loader.seeding import derive_seed, draw_base_seed
from epochless._system import rng
from epochless._watch.bindings import NEAREST, Bindings
from epochless._watch.compare import worker_changes
from epochless._watch.paths import Roots
from epochless._watch.snapshot import Snapshot
from epochless._watch.walk import Graph

_RESUMED, _STEPPED, _SHARDED = "was resumed from a checkpoint", "was opened by steps()", "is sharded"
_COMPARED_PASSES = 2  # each leaves a key in the process group's store


class Phase(enum.Enum):
    """The life of a pass, in order. It may be dropped in any phase. docs/architecture.md has the diagram."""

    PLANNED = enum.auto()  # numbered and seeded; it is planned anew if the program changes what that relied on
    STARTED = enum.auto()  # its first batch has been asked for, and the workers have the dataset as it was then
    DELIVERING = enum.auto()  # it has delivered something, and is now the loader's position


def open_pass(config: LoaderConfig, state: LoaderState, endless: bool, base_seed: int | None) -> "EpochPlan":
    """`base_seed` is that of workers which persist, if there are any."""
    config = dataclasses.replace(config, rank=rank_in_seeds(config))
    return (StreamPlan if config.stream else MapPlan)(config, state, endless, base_seed)


def what_is_given_up(config: LoaderConfig, state: LoaderState) -> str | None:
    """Before a pass is opened: a warning, if that ends one which the program seems to rely on."""
    position = state.position
    cursor, why, position.not_to_be_cut = position.cursor, position.not_to_be_cut, None
    if why is None or cursor is None or cursor.finished or position.chosen_epoch not in (None, cursor.epoch):
        return None
    chain = SamplerChain(config.sampler, config.dataset)
    if why is not _SHARDED:
        return notices.cut_short(cursor, why) if has_more(config, chain, cursor) else None
    counted = position.chosen_epoch is None and chain.epoch_stamp() in (None, position.sampler_stamp)
    return (
        notices.counted_apart(cursor) if cursor.position == 1 and counted and has_more(config, chain, cursor) else None
    )


class EpochPlan:
    """A pass, and what was assumed in opening it. Opening one tells the sampler and the dataset its number."""

    dispatcher: Dispatcher

    def __init__(self, config: LoaderConfig, state: LoaderState, endless: bool) -> None:
        self.config, self.endless, self._state = config, endless, state
        self.chain = SamplerChain(config.sampler, config.dataset)
        self.phase = Phase.PLANNED
        self.restarts = 0
        position = state.position
        self._chosen = position.chosen_epoch
        self.saved = state.resume.next_cursor(self._chosen)
        self._epoch = self.saved.epoch if self.saved else position.next_epoch(self.chain)
        self._announced = endless or self._chosen is not None or bool(self.saved and self.saved.opening.announced)
        if self._announced:
            self._announce()
        elif self.chain.counts_unless_told():  # a pass that is planned anew would be counted twice
            self._announce(to_dataset=False)

    def start(self, worker_seed: int) -> None:
        self.dispatcher.cursor.opening.worker_seed = worker_seed
        self.phase = Phase.STARTED

    def commit(self) -> None:
        """The pass has delivered something, or was resumed with nothing left."""
        position, cursor, stamp = self._state.position, self.dispatcher.cursor, self.chain.epoch_stamp()
        # A resumed pass with nothing left must not use up the epoch that the program has set for the next one.
        if not (self.dispatcher.over and stamp is not None and stamp[0] != cursor.opening.sampler_epoch):
            position.note_sampler(self.chain)
        position.enter(cursor, self._state.resume.advance(resumed=self.saved is not None))
        shuffled_for_all = (
            self.config.shard and self.config.world > 1 and (self.seed_shuffled or self.chain.counts_unless_told())
        )
        position.not_to_be_cut = (
            _RESUMED if self.saved else _STEPPED if self.endless else _SHARDED if shuffled_for_all else None
        )
        self.phase = Phase.DELIVERING

    @property
    def explicitly_resumed(self) -> bool:
        return self.saved is not None and self._chosen is not None

    @property
    def fully_delivered(self) -> bool:
        """Whether every batch has been delivered, though the end may not have been asked for."""
        return self.dispatcher.over

    def worker_seed(self) -> int:
        config, opening = self.config, self.dispatcher.cursor.opening
        if config.seed is not None:
            return derive_seed(config.seed, config.rank)
        if self.saved is None and self.phase is not Phase.DELIVERING:
            return opening.base_seed
        if self.dispatcher.replays:  # a stream must be read again just as it was
            return opening.worker_seed
        return derive_seed(opening.base_seed, self._state.position.step, config.rank)

    def is_still_valid(self) -> bool:
        """Whether the pass is still the one that would be opened now."""
        position, dispatcher = self._state.position, self.dispatcher
        if position.chosen_epoch != self._chosen or self._state.resume.next_cursor(self._chosen) is not self.saved:
            return False
        if self.saved is None and (epoch := position.next_epoch(self.chain)) != dispatcher.cursor.epoch:
            if self.config.seed is not None or self.endless:
                return False
            dispatcher.cursor = dispatcher.cursor._replace(epoch=epoch)
        return True

    def may_look_ahead(self) -> bool:
        """Not if opening the next pass early could show, or could not be taken back."""
        return not hasattr(self.config.dataset, "set_epoch")

    def record_for_checkpoint(self) -> None:
        """Let a checkpoint that is taken before the first batch come back to this very pass."""
        self._state.position.expect(self.dispatcher.cursor)

    # What follows concerns the order, which a stream does not have.

    @property
    def seed_shuffled(self) -> bool:
        """Whether `seed=` has decided the order."""
        return False

    @property
    def sits_out(self) -> bool:
        """Whether other ranks make a last step that this one has no sample for."""
        return False

    def notice(self) -> str | None:
        """Before each delivery, and at the end: a warning about the order."""
        return None

    def draw_first(self, count: int) -> None:
        """Draw the indices that torch draws in `iter(loader)`."""

    def remember_sampler(self) -> None:
        """Record the sampler as drawing the first indices has left it, to tell the program's edits from its own."""

    def sampler_is_at_rest(self) -> bool:
        """Whether the sampler is one of the user's, and as it was recorded."""
        return False

    def accept_sampler(self) -> None:
        """Take the sampler as it is now for unedited."""

    def order_depends_on_edits(self) -> bool:
        """Whether an edit that the scan at the first batch finds may have come after the order was drawn."""
        return False

    def rewind(self) -> None:
        """Undo the draws of a pass that has delivered nothing."""

    def after_error(self, interrupted: bool) -> None:
        """Note whether a draw that was cut short must be made again."""

    def recover(self) -> None:
        """Make it again."""

    def check_length(self) -> None:
        """Raise if the indices that are drawn no longer fit the dataset."""

    def _announce(self, to_dataset: bool = True) -> None:
        position = self._state.position
        was_told = self.chain.epoch_stamp() not in (None, position.sampler_stamp)
        if was_told and self.saved is None:
            # The program chose the epoch through the sampler, which our own call of set_epoch is about to hide.
            self._chosen = self._epoch
            position.choose_epoch(self._epoch)
        if self.endless or self._chosen is not None or not was_told:  # or it is meant for the pass after the saved one
            self.chain.set_epoch(self._epoch)
            position.note_sampler(self.chain)
        if to_dataset and callable(getattr(self.config.dataset, "set_epoch", None)):
            self.config.dataset.set_epoch(self._epoch)

    def _new_cursor(self, epoch: int) -> Cursor:
        stamp = self.chain.epoch_stamp()
        return Cursor(epoch, EpochStart(0, announced=self._announced, sampler_epoch=stamp and stamp[0]))

    def _base_seed(self, epoch: int, lasting: int | None) -> int:
        config = self.config
        if config.seed is not None:
            return derive_seed(config.seed, config.rank, epoch)
        if lasting is not None:
            return lasting
        if self._state.resume.draws_as(config)[1]:  # with workers, torch calls iter() before this draw and after it
            iter(config.sampler)
        return draw_base_seed(config.generator)


def _copy_of(cursor: Cursor) -> Cursor:
    return cursor._replace(opening=dataclasses.replace(cursor.opening, attributes=dict(cursor.opening.attributes)))


class StreamPlan(EpochPlan):
    """A pass over an IterableDataset."""

    def __init__(self, config: LoaderConfig, state: LoaderState, endless: bool, base_seed: int | None) -> None:
        super().__init__(config, state, endless)
        cursor = _copy_of(self.saved) if self.saved else self._new_cursor(self._epoch)
        if self.saved is None:
            cursor.opening.base_seed = self._base_seed(self._epoch, base_seed)
        self.dispatcher = StreamDispatcher(config, cursor, state.position.passes)


class MapPlan(EpochPlan):
    """A pass over a map-style dataset, in a sampler's order."""

    dispatcher: MapDispatcher

    def __init__(self, config: LoaderConfig, state: LoaderState, endless: bool, base_seed: int | None) -> None:
        super().__init__(config, state, endless)
        draws_later = not (endless or config.workers or self.saved) and config.seed is None
        self._rng_before_open = read_states(shuffling_generators(config, self.chain)) if draws_later else {}
        self._length = config.dataset_length()
        self._batches: int | None = None
        self._unnoticed = {"repeat", "mismatch", "steps", "orders"}
        self._sampler: Snapshot | None = None if self.chain.built_in and not endless else self.chain.snapshot()
        self._repeatable = self._sampler is None or can_draw_again(self._sampler)
        self._generators: States | None = None  # the sampler's own, once a look-ahead has drawn from them
        self._dataset: Bindings | None = None  # as a sampler of the user's may have read it in `iter(loader)`
        self.dispatcher = self._resume(self.saved) if self.saved else self._open(self._epoch, base_seed)

    def start(self, worker_seed: int) -> None:
        self._batches = None if self.dispatcher.order.batching.is_dealt else self.chain.length()
        super().start(worker_seed)

    @property
    def fully_delivered(self) -> bool:
        dispatcher = self.dispatcher
        if dispatcher.over or dispatcher.jobs:
            return dispatcher.over
        return dispatcher.order.batching.is_used_up(dispatcher.cursor) or dispatcher.cursor.position == self._batches

    @property
    def sits_out(self) -> bool:
        return self.dispatcher.order.batching.left_out > 0

    def notice(self) -> str | None:
        batching, config, unnoticed = self.dispatcher.order.batching, self.config, self._unnoticed
        if self.phase is Phase.STARTED and "repeat" in unnoticed:
            unnoticed.remove("repeat")
            if (epoch := self._repeated_epoch()) is not None:
                return notices.repeated(epoch)
        if not batching.matches and "mismatch" in unnoticed:
            unnoticed.remove("mismatch")
            return notices.did_not_match(self.chain, self.dispatcher.cursor)
        if config.shard is None:
            return None
        if batching.left_out and "steps" in unnoticed:
            unnoticed.remove("steps")
            return notices.unequal_steps(config, batching.left_out, self.saved is not None)
        if batching.first_step is not None and "orders" in unnoticed:
            unnoticed.remove("orders")
            names = [type(each).__name__ for each in (config.dataset, *self.chain.members)]
            subject = f"order/{names}/{self._length}/{config.world}/{batching.first_step.samples}"
            if config.world > 1 and self._state.position.passes < _COMPARED_PASSES:
                agreed = ranks.others_agree(
                    f"{subject}/{self.dispatcher.cursor.epoch}", str(batching.first_step.fingerprint)
                )
                return None if agreed else notices.orders_differ(self.chain)
        return None

    def is_still_valid(self) -> bool:
        if not super().is_still_valid() or self._reseeded() or self.config.dataset_length() != self._length:
            return False
        return (self._dataset is None or self._dataset.unchanged()) and self._sampler_unchanged()

    def may_look_ahead(self) -> bool:
        may_draw = super().may_look_ahead() and self._repeatable and not self.dispatcher.order.stateful
        return may_draw and self._sampler_unchanged()

    def record_for_checkpoint(self) -> None:
        if self.dispatcher.order.started:
            super().record_for_checkpoint()
        else:
            self._state.position.expect(None, self._rng_before_open)

    @property
    def seed_shuffled(self) -> bool:
        return self.dispatcher.order.seed_shuffled

    def draw_first(self, count: int) -> None:
        self.dispatcher.draw(count)

    def remember_sampler(self) -> None:
        order = self.dispatcher.order
        if self.endless:
            self._generators = order.generator_states()
            return
        self._repeatable &= order.stateful or self._sampler_unchanged()
        self._sampler = self.chain.snapshot(self._sampler)
        if self.config.workers and self._may_read_the_dataset():
            roots = Roots(dataset=self.config.dataset)
            self._dataset = Bindings(Graph(roots, self.config.unwatched, limit=NEAREST))

    def sampler_is_at_rest(self) -> bool:
        return not self.chain.built_in and self._sampler_unchanged()

    def accept_sampler(self) -> None:
        if self._sampler is not None:
            self._sampler = self.chain.snapshot(self._sampler)

    def order_depends_on_edits(self) -> bool:
        return self._generators is not None and self._may_read_the_dataset()

    def rewind(self) -> None:
        if self.phase is not Phase.DELIVERING and not self._reseeded():
            self.dispatcher.order.rewind()

    def after_error(self, interrupted: bool) -> None:
        self.dispatcher.drawing &= interrupted  # or the sampler raised it, and would again

    def recover(self) -> None:
        cursor = self.dispatcher.cursor
        if not self.dispatcher.drawing:
            return
        if cursor.position or cursor.early or self.saved:
            self.dispatcher = self._resume(cursor)
        else:
            self.rewind()
            self.dispatcher = self._open(cursor.epoch, cursor.opening.base_seed)

    def check_length(self) -> None:
        length = self.config.dataset_length()
        if length != self._length and not self.fully_delivered:
            raise RuntimeError(
                f"The dataset's length changed from {self._length} to {length} in the middle of a pass, whose indices "
                "are already drawn. Call loader.reset() to open a new pass."
            )

    def _open(self, epoch: int, base_seed: int | None) -> MapDispatcher:
        config, cursor, order = self.config, self._new_cursor(epoch), None
        if config.seed is None and base_seed is None and not self._state.resume.draws_as(config)[1]:
            order = self._order(cursor, resumed=False)  # torch calls iter() before it draws the seed
        cursor.opening.base_seed = self._base_seed(epoch, base_seed)
        return MapDispatcher(config, cursor, order or self._order(cursor, resumed=False))

    def _resume(self, cursor: Cursor) -> MapDispatcher:
        cursor = _copy_of(cursor)
        return MapDispatcher(self.config, cursor, self._order(cursor, resumed=True))

    def _order(self, cursor: Cursor, resumed: bool) -> IndexStream:
        position = self._state.position
        return IndexStream(self.config, self.chain, cursor, resumed, position.cursor, position.sampler_originals)

    def _repeated_epoch(self) -> int | None:
        """The epoch of a checkpoint, if nothing was left of it and the program has set the sampler to it again."""
        cursor, members, ended = self.dispatcher.cursor, self.chain.members, self._state.resume.ended
        if self.saved is not None:
            stamp = self.chain.epoch_stamp()
            was_set = stamp is not None and stamp != self._state.position.sampler_stamp and stamp[0] == cursor.epoch
            moves_on = self.dispatcher.over and not (self.endless or self.explicitly_resumed or self.sits_out)
            return cursor.epoch if was_set and moves_on else None
        if ended is None or cursor.epoch == ended:
            return ended
        if cursor.opening.sampler_epoch != ended or any(isinstance(member, HearsEpochs) for member in members):
            return None
        # A sampler at 0 may never have been told an epoch, which only matters if that decides its order.
        shuffles = any(isinstance(member, DistributedSampler) and member.shuffle for member in members)
        return ended if ended or shuffles else None

    def _may_read_the_dataset(self) -> bool:
        """A sampler of the user's, unless drawing uses it up: such a one keeps its draws."""
        return not self.chain.built_in and self._repeatable

    def _sampler_unchanged(self) -> bool:
        return self._sampler is None or not worker_changes(self.chain.snapshot(self._sampler), self._sampler)

    def _reseeded(self) -> bool:
        return self._generators is not None and not rng.same(self._generators, self.dispatcher.order.generator_states())
