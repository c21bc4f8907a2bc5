"""The iterator behind both `for batch in loader` and `steps()`: it opens passes and delivers their batches."""

import contextlib
import os
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from epochless._loader import diagnostics
from epochless._loader.config import Settings
from epochless._loader.execution import updates
from epochless._loader.execution.executor import Crew, Job, Loss
from epochless._loader.execution.inline import InlineCrew
from epochless._loader.execution.multiprocess import ProcessCrew
from epochless._loader.execution.pool import leave_if_exiting
from epochless._loader.schedule.dispatch import MapPass
from epochless._loader.schedule.plan import Plan
from epochless._loader.schedule.state import Progress
from epochless._loader.seeding import mix
from epochless._signals import is_interruption
from epochless._torch_compat import BaseIterator
from epochless._warnings import warn

_DONE: Any = object()


class Feed(BaseIterator):
    """Holds its loader only weakly, so that dropping either one ends the workers at once."""

    def __init__(self, loader: Any, progress: Progress, keeps_workers: bool) -> None:
        self._loader, self._progress, self._keeps_workers = weakref.ref(loader), progress, keeps_workers
        self._settings = Settings.of(loader)
        self._pid = os.getpid()
        self._crew: Crew | None = None
        self._crew_settings = self._settings
        self._lasting_seed: int | None = None  # of persistent workers, drawn once
        self._plan: Plan | None = None
        self._ahead: Plan | None = None
        self._may_look_ahead: bool | None = None
        self._opened_at: float | None = None
        self._looked = False  # for the pass in `_plan`
        self._finished = False
        self._interrupted = False
        self._unsettled: set[int] = set()  # workers whose jobs are void until they have caught up
        progress.feeds.add(self)

    def serves(self, loader: Any) -> bool:
        """A copy of a loader, or a forked one, may have been handed this object."""
        return self._loader() is loader and self._pid == os.getpid()

    def __iter__(self) -> "Feed":
        return self

    def __len__(self) -> int:
        with self.measuring():
            return len(self._settings.sampler)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Around `len(sampler)`: a sampler that remembers its length has not been edited."""
        plan = self._plan
        due = plan is not None and not plan.active and not plan.chain.built_in and plan.sampler_unchanged()
        yield
        if due and plan is not None:
            plan.accept_sampler()

    def __next__(self) -> Any:
        return self.advance(False)

    def begin(self) -> None:
        """Open a pass for a `for` loop, and start prefetching."""
        self.drop()
        self._finished = False
        self._guarded(self._begin)

    def advance(self, endless: bool) -> Any:
        """The next batch. An interruption at any point loses nothing: the cursor moves in the last lines,
        which hold no call at which Python could run a signal handler."""
        progress = self._progress
        delivery = self._guarded(self._next, endless)
        if delivery is _DONE:
            raise StopIteration
        run, cursor, job = delivery
        batch, error = job.batch, job.error
        job.batch, job.error, job.pinned, job.delivered = None, None, None, True
        run.cursor = progress.cursor = cursor
        if error is not None:
            try:
                raise error
            finally:
                del error  # no cycle through the traceback, which would keep the workers alive
        progress.step += 1
        progress.batches += 1
        return batch

    def sync(self) -> None:
        plan = self._plan
        if plan is not None and plan.active and self._pid == os.getpid():
            self._guarded(self._settle)

    def drop(self) -> None:
        """Abandon the pass. The workers stay."""
        self._drop_ahead()
        plan, self._plan = self._plan, None
        if plan is not None and not plan.committed:
            self._progress.ahead, self._progress.unspent = None, {}
        if plan is not None and self._crew is not None and self._pid == os.getpid() and not self._interrupted:
            self._crew.cancel(plan.run.jobs)

    def close(self) -> None:
        """End the workers. If another batch is asked for, new ones carry on with the pass."""
        if isinstance(self._crew, InlineCrew) and self._plan is not None:
            return  # there are none, and its stream could not simply be opened again
        self._drop_ahead()
        crew, self._crew = self._crew, None
        if crew is not None:
            self._unsettled, self._lasting_seed = set(range(crew.size)), None
            if self._pid == os.getpid():
                crew.close()

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        progress, started = self._progress, time.perf_counter()
        progress.first_asked = progress.first_asked or started
        if self._pid != os.getpid():
            raise RuntimeError(
                "A DataLoader's iterator cannot be used across a fork. Call iter(loader) in this process."
            )
        try:
            if self._plan is not None:
                self._plan.run.tidy()
            if self._interrupted:
                self._recover()
            self._interrupted = True
            if progress.continuation:
                progress.settle_continuation()
                with progress.continued():
                    result = action(*arguments)
            else:
                result = action(*arguments)
            self._interrupted = False
        except BaseException as error:
            leave_if_exiting()
            self._interrupted = is_interruption(error) or isinstance(error, OSError | MemoryError)
            if self._plan is not None and isinstance(self._plan.run, MapPass) and not is_interruption(error):
                self._plan.run.drawing = False  # the sampler raised it, and would again
            if self._crew is not None:
                self._unsettled |= self._crew.missing()
            raise
        finally:
            progress.last_delivered = time.perf_counter()
            progress.waited += progress.last_delivered - started
        return result

    def _recover(self) -> None:
        crew, plan = self._crew, self._plan
        if crew is not None and crew.recover():
            self._unsettled = set(range(crew.size))
            self._drop_ahead()
        if plan is not None and isinstance(plan.run, MapPass) and plan.run.drawing:
            plan.redraw()

    def _begin(self) -> None:
        plan = self._open(endless=False)
        crew = self._crew
        assert crew is not None
        if isinstance(plan.run, MapPass):
            plan.run.draw(crew.depth * crew.size)
        if not crew.depth:
            plan.run.fill(crew, 0)  # opens a stream, as torch does here
        # If looks are costly, the one that the first batch needs anyway must do.
        elif not (self._progress.looks.costly and plan.chain.built_in):
            self._catch_up(plan)
            plan.run.fill(crew, crew.depth)
        plan.remember_sampler()
        plan.publish()

    def _open(self, endless: bool) -> Plan:
        settings = self._read_settings()
        settings.check()
        self._end_of_pass()
        if self._crew is not None and not settings.same_workers(self._crew_settings):
            self.close()
        updates.before_drawing(settings)
        plan = self._plan = self._new_plan(endless)
        self._looked, self._may_look_ahead, self._opened_at = False, None, time.perf_counter()
        if plan.saved is None:
            self._progress.abandon_pass()
        self._hire(plan)
        return plan

    def _new_plan(self, endless: bool) -> Plan:
        settings, progress = self._settings, self._progress
        persistent, _ = progress.draws_as(settings)
        if self._lasting_seed is None and progress.resumed_persistent and progress.cursor is not None:
            self._lasting_seed = mix(progress.cursor.opening.base_seed, progress.step, settings.rank)
        plan = Plan(settings, progress, endless, self._lasting_seed if persistent else None)
        self._lasting_seed = plan.run.cursor.opening.base_seed
        return plan

    def _hire(self, plan: Plan) -> Crew:
        if self._crew is None:
            settings = self._crew_settings = plan.settings
            seed = plan.worker_seed()
            self._crew = ProcessCrew(settings, seed, self._progress) if settings.workers else InlineCrew(settings, seed)
        return self._crew

    def _read_settings(self) -> Settings:
        if (loader := self._loader()) is not None:
            self._settings = Settings.of(loader)
        return self._settings

    def _catch_up(self, plan: Plan) -> bool:
        crew = self._hire(plan)
        everyone = set(range(crew.size))
        known = (self._unsettled | crew.missing()) & everyone
        self._unsettled = everyone  # if this fails, no job can be trusted
        keep_seed = plan.settings.seed is not None or plan.run.replays
        edited = crew.catch_up(self._read_settings(), not self._looked, keep_seed)
        self._looked = True
        if void := everyone if edited else known:
            self._drop_ahead()
            plan.run.redo(crew, void)
        self._unsettled = set()
        return edited

    def _settle(self) -> None:
        plan = self._plan
        assert plan is not None
        if not plan.spent:
            plan.check_length()
            self._catch_up(plan)
            assert self._crew is not None
            plan.run.fill(self._crew, self._crew.depth)

    def _activate(self, endless: bool) -> Plan:
        """The pass that the next batch belongs to, made from things as they are now."""
        plan = self._plan
        if plan is None and self._ahead is not None and self._read_settings().same_workers(self._crew_settings):
            self._end_of_pass()
            plan, self._ahead = self._ahead, None
            self._plan, self._looked, self._may_look_ahead, self._opened_at = plan, False, None, time.perf_counter()
        if plan is not None and not plan.holds(self._catch_up(plan)):
            plan.rewind()
            self.drop()
            plan = None
        if plan is None:
            self._drop_ahead()
            plan = self._open(endless)
            self._catch_up(plan)
        assert self._crew is not None
        plan.run.cursor.opening.worker_seed = self._crew.seed
        plan.count_batches()
        plan.active = True
        return plan

    def _next(self, endless: bool) -> Any:
        if endless and self._plan is not None and not self._plan.endless:
            self.drop()
        elif self._finished and not endless:
            return _DONE
        while True:
            plan = self._plan
            if plan is None or not plan.active:
                plan = self._activate(endless)
            job = self._await_job(plan)
            if job is None:
                if self._finish(plan, endless):
                    return _DONE
            elif job.ended:
                plan.run.cursor, job.delivered = plan.run.after(job), True
                plan.run.tidy()
            else:
                return self._prepare(plan, job)

    def _await_job(self, plan: Plan) -> Job | None:
        """None if the pass is over."""
        timeout = plan.settings.timeout
        deadline = time.monotonic() + timeout if timeout else None
        eager = isinstance(self._crew, ProcessCrew) and (self._crew.pins or (plan.endless and plan.settings.stream))
        while True:
            if self._unsettled and not plan.run.over:
                plan.check_length()
                self._catch_up(plan)
            crew, run = self._crew, plan.run
            if run.over:
                return None
            assert crew is not None
            if not eager and (job := run.ready()) is not None:
                return job
            run.fill(crew, crew.depth or 1)
            if run.over:
                return None
            if not plan.committed:
                plan.publish()
            self._look_ahead(plan, crew)
            # Results that are pinned, or that tell of a stream's end, are worth taking in before their turn.
            wait = 0.0 if run.ready() is not None else None if deadline is None else deadline - time.monotonic()
            losses, eager = crew.work(wait), False
            if losses:
                self._replace(plan, losses)
            if losses is not None and timeout:
                deadline = time.monotonic() + timeout
            elif losses is None and run.ready() is None:
                assert isinstance(crew, ProcessCrew)
                stuck = [job.worker for job in run.jobs if not job.done]
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {crew.stacks(stuck)}")

    def _prepare(self, plan: Plan, job: Job) -> tuple[Any, ...]:
        crew, run = self._crew, plan.run
        assert crew is not None
        if isinstance(crew, ProcessCrew):
            crew.give_warnings()
        if job.pinned is not None:
            job.error = job.pinned.exception()
            job.batch = None if job.error else job.pinned.result()
        reported = plan.settings.reported_length
        if reported is not None and run.cursor.position >= reported:
            warnings.warn(diagnostics.longer_than_reported(plan.settings, run.cursor.position + 1), stacklevel=5)
        if not plan.committed:
            plan.commit()
        if crew.depth:
            run.fill(crew, crew.depth, leaving=job)
            self._look_ahead(plan, crew, leaving=1)
        return run, run.after(job), job

    def _look_ahead(self, plan: Plan, crew: Crew, leaving: int = 0) -> None:
        if not (plan.endless and crew.depth and plan.committed and plan.run.all_handed_out):
            return
        if self._ahead is None:
            if self._may_look_ahead is None:
                self._may_look_ahead = plan.may_look_ahead()
            if not self._may_look_ahead or len(plan.run.jobs) - leaving >= crew.depth * crew.size:
                return
        try:
            ahead = self._ahead = self._ahead or self._new_plan(endless=True)
            ahead.run.fill(crew, crew.depth, elsewhere=len(plan.run.jobs) - leaving)
            ahead.remember_sampler()
            ahead.publish()
        except BaseException as error:
            self._may_look_ahead = False
            self._drop_ahead()
            if is_interruption(error):  # any other is the next pass's to raise
                raise

    def _drop_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            self._progress.ahead = None
            ahead.rewind()
            if self._crew is not None and self._pid == os.getpid():
                self._crew.cancel(ahead.run.jobs)

    def _replace(self, plan: Plan, losses: list[Loss]) -> None:
        self._unsettled |= {loss.worker for loss in losses}
        deaths = [loss for loss in losses if loss.cause is not None]
        plan.restarts += len(deaths)
        if deaths and plan.restarts > plan.settings.max_restarts:
            self.close()
            raise RuntimeError(diagnostics.too_many_deaths(deaths[-1], plan.settings))
        self._progress.restarts += len(deaths)
        for loss in deaths:
            warn(diagnostics.replaced(loss, plan.restarts, plan.settings))

    def _finish(self, plan: Plan, endless: bool) -> bool:
        """True if the iteration ends with this pass."""
        progress, empty = self._progress, not plan.committed
        if empty and plan.saved is not None:
            plan.commit()
        elif empty:
            progress.ahead, progress.unspent = None, {}
        if plan.committed and progress.cursor is not None and progress.cursor.opening is plan.run.cursor.opening:
            progress.cursor = plan.run.cursor._replace(finished=True)
        self._plan = None
        if empty and plan.saved is not None and (endless or not plan.explicitly_resumed):
            if not (endless or self._keeps_workers):
                self.close()
            return False
        if endless and empty:
            raise ValueError(diagnostics.empty_pass(plan.settings, progress.cursor is not None))
        if endless:
            return False
        self._finished = True
        if not self._keeps_workers:
            self.close()
        self._end_of_pass()
        return True

    def _end_of_pass(self) -> None:
        opened, self._opened_at = self._opened_at, None
        if opened is not None:
            self._progress.looks.end_pass(time.perf_counter() - opened)
