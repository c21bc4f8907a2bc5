"""Opening a pass: its number, its seeds and its order, and whether that plan still holds at its first batch."""

import dataclasses

from epochless import _rng as rng
from epochless._loader.config import Settings
from epochless._loader.schedule.cursor import Cursor, Opening
from epochless._loader.schedule.dispatch import MapPass, Pass, StreamPass
from epochless._loader.schedule.index_stream import Order, read_states, shuffling_generators
from epochless._loader.schedule.sampler_chain import Chain, holds_an_iterator
from epochless._loader.schedule.state import Progress
from epochless._loader.seeding import draw_base_seed, mix


class Plan:
    """A pass, and what was assumed in opening it. Nothing in `progress` is spent before `commit`."""

    def __init__(self, settings: Settings, progress: Progress, endless: bool, base_seed: int | None) -> None:
        """`base_seed` is that of workers which persist, if there are any."""
        self.settings, self.endless, self._progress = settings, endless, progress
        self.chain = Chain(settings.sampler, settings.dataset)
        self.active = False  # its first batch has been asked for
        self.committed = False
        self.restarts = 0
        self._chosen = progress.chosen_epoch
        self.saved = self._saved_cursor()
        epoch = self.saved.epoch if self.saved else progress.next_epoch(self.chain)
        announce = endless or self._chosen is not None or bool(self.saved and self.saved.opening.announced)
        if announce:
            if self.saved is None and self.chain.mark() not in (None, progress.sampler_mark):
                self._chosen = progress.chosen_epoch = epoch  # the sampler was told it, and announcing hides that
            self._announce(epoch)
        self.batches: int | None = None
        lazy = not (endless or settings.workers or settings.stream or self.saved) and settings.seed is None
        self._unspent = read_states(shuffling_generators(settings, self.chain)) if lazy else {}
        self.length = None if settings.stream else settings.dataset_length()
        self._sampler = None if settings.stream or (self.chain.built_in and not endless) else self.chain.snapshot()
        self._repeatable = self._sampler is None or not holds_an_iterator(self.chain, self._sampler)
        self._generators: dict[str, object] | None = None
        self.run = self._resume(self.saved) if self.saved else self._open(epoch, announce, base_seed)

    def _saved_cursor(self) -> Cursor | None:
        progress = self._progress
        if not progress.pending or self._chosen not in (None, progress.pending[0].epoch):
            return None
        return progress.pending[0]

    def _announce(self, epoch: int) -> None:
        self.chain.set_epoch(epoch)
        self._progress.sampler_mark = self.chain.mark()
        if callable(getattr(self.settings.dataset, "set_epoch", None)):
            self.settings.dataset.set_epoch(epoch)

    def _open(self, epoch: int, announced: bool, base_seed: int | None) -> Pass:
        settings, mark = self.settings, self.chain.mark()
        cursor = Cursor(epoch, Opening(0, announced=announced, sampler_epoch=mark and mark[0]))
        order = None
        if settings.seed is not None:
            base_seed = mix(settings.seed, settings.rank, epoch)
        elif base_seed is None:
            # torch calls iter() on the sampler, draws the seed, and with workers calls iter() again.
            if self._progress.draws_as(settings)[1]:
                iter(settings.sampler)
            elif not settings.stream:
                order = Order(settings, self.chain, cursor, resumed=False)
            base_seed = draw_base_seed(settings.generator)
        cursor.opening.base_seed = base_seed
        if settings.stream:
            return StreamPass(settings, cursor, self._progress.passes)
        return MapPass(settings, cursor, order or Order(settings, self.chain, cursor, resumed=False))

    def _resume(self, cursor: Cursor) -> Pass:
        cursor = cursor._replace(opening=dataclasses.replace(cursor.opening))
        if self.settings.stream:
            return StreamPass(self.settings, cursor, self._progress.passes)
        return MapPass(self.settings, cursor, Order(self.settings, self.chain, cursor, resumed=True))

    def redraw(self) -> None:
        """Make the order again from the cursor, after a draw was interrupted."""
        cursor = self.run.cursor
        if cursor.position or cursor.early or self.saved:
            self.run = self._resume(cursor)
        else:
            self.rewind()
            self.run = self._open(cursor.epoch, cursor.opening.announced, cursor.opening.base_seed)

    def worker_seed(self) -> int:
        settings, cursor = self.settings, self.run.cursor
        if settings.seed is not None:
            return mix(settings.seed, settings.rank)
        if self.saved is None and not self.committed:
            return cursor.opening.base_seed
        # New randomness, unless a stream must be read again just as it was.
        return (
            cursor.opening.worker_seed
            if self.run.replays
            else mix(cursor.opening.base_seed, self._progress.step, settings.rank)
        )

    def remember_sampler(self) -> None:
        """Once the first indices are drawn. A sampler may change itself in drawing them."""
        if isinstance(self.run, MapPass):
            if self.endless:
                self._generators = self.run.order.generator_states()
            else:
                self._repeatable &= self.run.order.stateful or self.sampler_unchanged()
                self._sampler = self.chain.snapshot()

    def accept_sampler(self) -> None:
        if self._sampler is not None:
            self._sampler = self.chain.snapshot(self._sampler)

    def publish(self) -> None:
        """Let a checkpoint that is taken before the first batch come back to this very pass."""
        drawn = not isinstance(self.run, MapPass) or self.run.order.started
        self._progress.ahead, self._progress.unspent = (self.run.cursor, {}) if drawn else (None, self._unspent)

    def sampler_unchanged(self) -> bool:
        return self._sampler is None or not self.chain.snapshot(self._sampler).changes(self._sampler)

    def may_look_ahead(self) -> bool:
        """Not if opening the next pass early could show, or could not be taken back."""
        if hasattr(self.settings.dataset, "set_epoch") or not self._repeatable:
            return False
        return not (isinstance(self.run, MapPass) and self.run.order.stateful) and self.sampler_unchanged()

    def holds(self, edited: bool) -> bool:
        """Whether the pass is still the one that would be opened now."""
        progress, settings, run = self._progress, self.settings, self.run
        if progress.chosen_epoch != self._chosen or self._saved_cursor() is not self.saved:
            return False
        if self.saved is None and (epoch := progress.next_epoch(self.chain)) != run.cursor.epoch:
            if settings.seed is not None or self.endless:
                return False
            run.cursor = run.cursor._replace(epoch=epoch)
        if not isinstance(run, MapPass):
            return True
        # A sampler of the user's may have read the dataset. One that uses up what it draws keeps its draws.
        outdated = edited and not self.chain.built_in and self._repeatable
        if outdated or self._reseeded() or settings.dataset_length() != self.length:
            return False
        return self.sampler_unchanged()

    def _reseeded(self) -> bool:
        if self._generators is None or not isinstance(self.run, MapPass):
            return False
        return not rng.same(self._generators, self.run.order.generator_states())

    def rewind(self) -> None:
        if isinstance(self.run, MapPass) and not self.committed and not self._reseeded():
            self.run.order.rewind()

    def commit(self) -> None:
        """The pass has delivered something, or was resumed with nothing left."""
        progress, cursor = self._progress, self.run.cursor
        mark = self.chain.mark()
        # A resumed pass with nothing left must not use up the epoch that the program has set for the next one.
        if not (self.run.over and mark is not None and mark[0] != cursor.opening.sampler_epoch):
            progress.sampler_mark = mark
        progress.pending = progress.pending[1:] if self.saved else []
        progress.chosen_epoch, progress.epoch_after_resume = progress.epoch_after_resume if self.saved else None, None
        progress.ahead, progress.unspent, progress.cursor = None, {}, cursor
        progress.passes += 1
        self.committed = True

    @property
    def explicitly_resumed(self) -> bool:
        return self.saved is not None and self._chosen is not None

    def check_length(self) -> None:
        length = None if self.settings.stream else self.settings.dataset_length()
        if length != self.length and not self.spent:
            raise RuntimeError(
                f"The dataset's length changed from {self.length} to {length} in the middle of a pass, whose indices "
                "are already drawn. Call loader.reset() to open a new pass."
            )

    @property
    def spent(self) -> bool:
        """Whether every batch has been delivered, though the end may not have been asked for."""
        run = self.run
        return run.over or (isinstance(run, MapPass) and not run.jobs and run.cursor.position == self.batches)

    def count_batches(self) -> None:
        self.batches = None if self.settings.stream else self.chain.length()
