"""Opening a pass: its number, its seeds and its order, and whether that plan still holds at its first batch."""

import dataclasses

from epochless import _rng as rng
from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.cursor import Cursor, EpochStart
from epochless._loader.schedule.dispatch import Dispatcher, MapDispatcher, StreamDispatcher
from epochless._loader.schedule.index_stream import IndexStream, read_states, shuffling_generators
from epochless._loader.schedule.sampler_chain import SamplerChain, holds_an_iterator
from epochless._loader.schedule.state import LoaderState
from epochless._loader.seeding import derive_seed, draw_base_seed


class EpochPlan:
    """A pass, and what was assumed in opening it. Nothing in `progress` is spent before `commit`."""

    def __init__(self, config: LoaderConfig, state: LoaderState, endless: bool, base_seed: int | None) -> None:
        """`base_seed` is that of workers which persist, if there are any."""
        self.config, self.endless, self._state = config, endless, state
        self.chain = SamplerChain(config.sampler, config.dataset)
        self.active = False  # its first batch has been asked for
        self.committed = False
        self.restarts = 0
        self._chosen = state.chosen_epoch
        self.saved = self._saved_cursor()
        epoch = self.saved.epoch if self.saved else state.next_epoch(self.chain)
        announce = endless or self._chosen is not None or bool(self.saved and self.saved.opening.announced)
        if announce:
            if self.saved is None and self.chain.epoch_stamp() not in (None, state.sampler_stamp):
                self._chosen = state.chosen_epoch = epoch  # the sampler was told it, and announcing hides that
            self._announce(epoch)
        self.batches: int | None = None
        lazy = not (endless or config.workers or config.stream or self.saved) and config.seed is None
        self._rng_before_open = read_states(shuffling_generators(config, self.chain)) if lazy else {}
        self.length = None if config.stream else config.dataset_length()
        self._sampler = None if config.stream or (self.chain.built_in and not endless) else self.chain.snapshot()
        self._repeatable = self._sampler is None or not holds_an_iterator(self.chain, self._sampler)
        self._generators: dict[str, object] | None = None
        self.dispatcher = self._resume(self.saved) if self.saved else self._open(epoch, announce, base_seed)

    def _saved_cursor(self) -> Cursor | None:
        state = self._state
        if not state.resume_queue or self._chosen not in (None, state.resume_queue[0].epoch):
            return None
        return state.resume_queue[0]

    def _announce(self, epoch: int) -> None:
        self.chain.set_epoch(epoch)
        self._state.sampler_stamp = self.chain.epoch_stamp()
        if callable(getattr(self.config.dataset, "set_epoch", None)):
            self.config.dataset.set_epoch(epoch)

    def _open(self, epoch: int, announced: bool, base_seed: int | None) -> Dispatcher:
        config, epoch_stamp = self.config, self.chain.epoch_stamp()
        cursor = Cursor(epoch, EpochStart(0, announced=announced, sampler_epoch=epoch_stamp and epoch_stamp[0]))
        order = None
        if config.seed is not None:
            base_seed = derive_seed(config.seed, config.rank, epoch)
        elif base_seed is None:
            # torch calls iter() on the sampler, draws the seed, and with workers calls iter() again.
            if self._state.draws_as(config)[1]:
                iter(config.sampler)
            elif not config.stream:
                order = IndexStream(config, self.chain, cursor, resumed=False)
            base_seed = draw_base_seed(config.generator)
        cursor.opening.base_seed = base_seed
        if config.stream:
            return StreamDispatcher(config, cursor, self._state.passes)
        return MapDispatcher(config, cursor, order or IndexStream(config, self.chain, cursor, resumed=False))

    def _resume(self, cursor: Cursor) -> Dispatcher:
        cursor = cursor._replace(opening=dataclasses.replace(cursor.opening))
        if self.config.stream:
            return StreamDispatcher(self.config, cursor, self._state.passes)
        return MapDispatcher(self.config, cursor, IndexStream(self.config, self.chain, cursor, resumed=True))

    def redraw(self) -> None:
        """Make the order again from the cursor, after a draw was interrupted."""
        cursor = self.dispatcher.cursor
        if cursor.position or cursor.early or self.saved:
            self.dispatcher = self._resume(cursor)
        else:
            self.rewind()
            self.dispatcher = self._open(cursor.epoch, cursor.opening.announced, cursor.opening.base_seed)

    def worker_seed(self) -> int:
        config, cursor = self.config, self.dispatcher.cursor
        if config.seed is not None:
            return derive_seed(config.seed, config.rank)
        if self.saved is None and not self.committed:
            return cursor.opening.base_seed
        # New randomness, unless a stream must be read again just as it was.
        return (
            cursor.opening.worker_seed
            if self.dispatcher.replays
            else derive_seed(cursor.opening.base_seed, self._state.step, config.rank)
        )

    def remember_sampler(self) -> None:
        """Once the first indices are drawn. A sampler may change itself in drawing them."""
        if isinstance(self.dispatcher, MapDispatcher):
            if self.endless:
                self._generators = self.dispatcher.order.generator_states()
            else:
                self._repeatable &= self.dispatcher.order.stateful or self.sampler_unchanged()
                self._sampler = self.chain.snapshot()

    def accept_sampler(self) -> None:
        if self._sampler is not None:
            self._sampler = self.chain.snapshot(self._sampler)

    def record_for_checkpoint(self) -> None:
        """Let a checkpoint that is taken before the first batch come back to this very pass."""
        drawn = not isinstance(self.dispatcher, MapDispatcher) or self.dispatcher.order.started
        self._state.ahead, self._state.rng_before_open = (
            (self.dispatcher.cursor, {}) if drawn else (None, self._rng_before_open)
        )

    def sampler_unchanged(self) -> bool:
        return self._sampler is None or not self.chain.snapshot(self._sampler).changes(self._sampler)

    def may_look_ahead(self) -> bool:
        """Not if opening the next pass early could show, or could not be taken back."""
        if hasattr(self.config.dataset, "set_epoch") or not self._repeatable:
            return False
        return (
            not (isinstance(self.dispatcher, MapDispatcher) and self.dispatcher.order.stateful)
            and self.sampler_unchanged()
        )

    def is_still_valid(self, edited: bool) -> bool:
        """Whether the pass is still the one that would be opened now."""
        state, config, dispatcher = self._state, self.config, self.dispatcher
        if state.chosen_epoch != self._chosen or self._saved_cursor() is not self.saved:
            return False
        if self.saved is None and (epoch := state.next_epoch(self.chain)) != dispatcher.cursor.epoch:
            if config.seed is not None or self.endless:
                return False
            dispatcher.cursor = dispatcher.cursor._replace(epoch=epoch)
        if not isinstance(dispatcher, MapDispatcher):
            return True
        # A sampler of the user's may have read the dataset. One that uses up what it draws keeps its draws.
        outdated = edited and not self.chain.built_in and self._repeatable
        if outdated or self._reseeded() or config.dataset_length() != self.length:
            return False
        return self.sampler_unchanged()

    def _reseeded(self) -> bool:
        if self._generators is None or not isinstance(self.dispatcher, MapDispatcher):
            return False
        return not rng.same(self._generators, self.dispatcher.order.generator_states())

    def rewind(self) -> None:
        if isinstance(self.dispatcher, MapDispatcher) and not self.committed and not self._reseeded():
            self.dispatcher.order.rewind()

    def commit(self) -> None:
        """The pass has delivered something, or was resumed with nothing left."""
        state, cursor = self._state, self.dispatcher.cursor
        epoch_stamp = self.chain.epoch_stamp()
        # A resumed pass with nothing left must not use up the epoch that the program has set for the next one.
        if not (self.dispatcher.over and epoch_stamp is not None and epoch_stamp[0] != cursor.opening.sampler_epoch):
            state.sampler_stamp = epoch_stamp
        state.resume_queue = state.resume_queue[1:] if self.saved else []
        state.chosen_epoch, state.epoch_after_resume = state.epoch_after_resume if self.saved else None, None
        state.ahead, state.rng_before_open, state.cursor = None, {}, cursor
        state.passes += 1
        self.committed = True

    @property
    def explicitly_resumed(self) -> bool:
        return self.saved is not None and self._chosen is not None

    def check_length(self) -> None:
        length = None if self.config.stream else self.config.dataset_length()
        if length != self.length and not self.fully_delivered:
            raise RuntimeError(
                f"The dataset's length changed from {self.length} to {length} in the middle of a pass, whose indices "
                "are already drawn. Call loader.reset() to open a new pass."
            )

    @property
    def fully_delivered(self) -> bool:
        """Whether every batch has been delivered, though the end may not have been asked for."""
        dispatcher = self.dispatcher
        return dispatcher.over or (
            isinstance(dispatcher, MapDispatcher) and not dispatcher.jobs and dispatcher.cursor.position == self.batches
        )

    def count_batches(self) -> None:
        self.batches = None if self.config.stream else self.chain.length()
